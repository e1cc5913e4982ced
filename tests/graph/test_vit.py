"""The ViT builder against PyTorch's own transformer layers, and the embedding built on it."""

import numpy as np
import pytest

from lcsdk.adapters.onnx_runtime import open_session
from lcsdk.graph import vit
from lcsdk.graph.definition import INPUT
from lcsdk.graph.embedding import build_vit_backbone
from tests.support.requirements import require_module
from tests.support.training_data import create_vit_weights

_TORCH_NAMES = {
    "self_attn.in_proj_": "attn.qkv.",
    "self_attn.out_proj.": "attn.proj.",
    "linear1.": "mlp.fc1.",
    "linear2.": "mlp.fc2.",
    "norm1.": "norm1.",
    "norm2.": "norm2.",
}


def compute_expected_tokens(arrays, images, is_central):
    """Return the class token of the plain network, and the token that sees only `is_central`."""
    torch = require_module("torch")
    functional = torch.nn.functional
    weights = {name: torch.from_numpy(value) for name, value in arrays.items()}
    kernel, width = weights["patch_embed.proj.weight"], arrays["cls_token"].shape[-1]
    patches = functional.conv2d(
        torch.from_numpy(images), kernel, weights["patch_embed.proj.bias"], kernel.shape[-1]
    )
    positions = weights["pos_embed"][0, 1:].T.reshape(1, width, 4, 4)
    patches += functional.interpolate(positions, patches.shape[2:], mode="bicubic", antialias=True)
    center = (weights["cls_token"] + weights["pos_embed"][:, :1]).expand(len(images), 1, width)
    x = torch.cat([center, patches.flatten(2).transpose(1, 2)], 1)
    for block in (f"blocks.{index}." for index in range(3)):
        layer = torch.nn.TransformerEncoderLayer(
            width, width // 64, 2 * width, 0, "gelu", 1e-6, batch_first=True, norm_first=True
        )
        layer.load_state_dict(
            {
                name + part: weights[block + timm_name + part]
                for name, timm_name in _TORCH_NAMES.items()
                for part in ("weight", "bias")
            }
        )
        for module, name in (layer.self_attn.out_proj, "ls1"), (layer.linear2, "ls2"):
            gain = weights.get(f"{block}{name}.gamma", torch.ones(width))
            module.weight.data *= gain[:, None]
            module.bias.data *= gain
        center = layer(torch.cat([center, x[:, 1:][:, is_central.ravel()]], 1))[:, :1]
        x = layer(x)
    tokens = torch.cat([x[:, :1], center], 1)
    tokens = functional.layer_norm(tokens, [width], weights["norm.weight"], weights["norm.bias"])
    return tokens.detach().numpy()


@pytest.mark.parametrize(
    ("patch_size", "grid_size", "layer_scale"), [(16, 4, False), (14, 3, True), (14, 6, True)]
)
def test_tokens_match_pytorch(patch_size, grid_size, layer_scale):
    weights = create_vit_weights(patch_size=patch_size, layer_scale=layer_scale)
    size = patch_size * grid_size
    images = np.random.default_rng(1).normal(size=(3, 3, size, size)).astype(np.float32)
    session = open_session(vit.build_vit(weights, size).SerializeToString())
    is_central = np.pad(np.ones((grid_size - 2,) * 2, bool), 1)
    expected = compute_expected_tokens(weights, images, is_central)
    np.testing.assert_allclose(session.run(None, {vit.IMAGE: images})[0], expected, atol=3e-4)


def test_embedding_has_unit_length_and_a_brightness_invariant_color_histogram():
    graph = build_vit_backbone(create_vit_weights(), 64, [0.5] * 3, [0.5] * 3)
    colors = np.array([[0.9, 0.9, 0.1], [0.6, 0.6, 0.07], [0.3, 0.8, 0.1], [1, 0, 0], [0, 0, 0]])
    images = np.broadcast_to(2 * colors[:, :, None, None] - 1, (5, 3, 64, 64)).astype(np.float32)
    (embeddings,) = open_session(graph.read()).run(None, {INPUT: images})
    assert embeddings.shape == (5, graph.signature.feature_count)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), 1, atol=1e-5)
    histograms = embeddings[:, 128:] / np.linalg.norm(embeddings[:, 128:], axis=1, keepdims=True)
    _, dim_yellow, green, red, black = histograms @ histograms[0]
    assert dim_yellow > 0.95
    assert max(green, red, black) < 0.1
