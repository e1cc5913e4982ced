"""Builds a vision transformer's ONNX graph from timm's weights, without PyTorch."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, helper
from PIL import Image

from lcsdk.graph.editing import make_value_info
from lcsdk.graph.node_builder import NodeBuilder

IMAGE, TOKENS = "image", "tokens"

_HEAD_WIDTH = 64
_LAYER_NORM_EPSILON = 1e-6
# The fraction of the patch grid, on each side, that the center token does not attend to.
_CENTER_MARGIN = 3 / 14
_MASKED = -1e4  # finite in float16

Weights = Mapping[str, NDArray[Any]]


def build_vit(weights: Weights, size: int) -> ModelProto:
    """Return the graph from `IMAGE`, (N, 3, `size`, `size`), to `TOKENS`, (N, 2, width).

    Token 0 is timm's class token after the final normalization. Token 1, the center token, is a
    copy of the class token that attends only to the central patches and that no other token
    attends to. It gives a second view of the image for the cost of one token.

    `weights` is the state dictionary of a timm `VisionTransformer` with one class token. Its
    position embedding is resampled if it was trained at another `size`.
    """
    width, _, patch_size, _ = weights["patch_embed.proj.weight"].shape
    grid_size = size // patch_size
    model = helper.make_model(
        helper.make_graph(
            [],
            "vit",
            [make_value_info(IMAGE, np.float32, ["N", 3, size, size])],
            [make_value_info(TOKENS, np.float32, ["N", 2, width])],
        ),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    layers = _Layers(model, weights)
    x = layers.add_patch_embedding(patch_size, _build_token_offsets(weights, grid_size))
    mask = build_attention_mask(grid_size)
    names = (f"blocks.{index}" for index in count())
    *blocks, last_block = takewhile(lambda name: f"{name}.norm1.weight" in weights, names)
    shared_mask = layers.editor.add_constant(mask)
    for block in blocks:
        x = layers.add_block(x, block, shared_mask)
    # Nothing reads the last block's patch tokens, so they are only its keys and values.
    x = layers.add_block(x, last_block, layers.editor.add_constant(mask[:2]), query_count=2)
    layers.editor.add_node("Identity", layers.add_norm(x, "norm"), output=TOKENS)
    return model


def build_attention_mask(grid_size: int) -> NDArray[np.float32]:
    """Return the additive (query, key) mask for the class token, center token and patches."""
    margin = round(_CENTER_MARGIN * grid_size)
    is_central = np.pad(np.ones((grid_size - 2 * margin,) * 2, bool), margin)
    is_visible = np.ones((2 + grid_size**2,) * 2, bool)
    is_visible[:, 1] = False
    is_visible[1] = [False, True, *is_central.ravel()]
    return np.where(is_visible, 0, _MASKED).astype(np.float32)


def _build_token_offsets(weights: Weights, grid_size: int) -> NDArray[np.float32]:
    """Return the two initial class tokens, followed by the position embedding of each patch."""
    positions = weights["pos_embed"][0]
    class_token = weights["cls_token"][0] + positions[:1]
    trained_size = round((len(positions) - 1) ** 0.5)
    # Pillow's bicubic filter equals PyTorch's with antialias=True, which timm uses.
    planes = [
        np.asarray(Image.fromarray(plane).resize((grid_size,) * 2, Image.Resampling.BICUBIC))
        for plane in positions[1:].T.reshape(-1, trained_size, trained_size)
    ]
    return np.concatenate([class_token, class_token, np.reshape(planes, (len(planes), -1)).T])


class _Layers(NodeBuilder):
    def __init__(self, model: ModelProto, weights: Weights) -> None:
        super().__init__(model)
        self._weights = weights
        self._width = weights["cls_token"].shape[-1]

    def add_patch_embedding(self, patch_size: int, offsets: NDArray[np.float32]) -> str:
        parameters = self._get_parameters("patch_embed.proj")
        x = self("Conv", IMAGE, *parameters, strides=[patch_size] * 2)
        x = self("Reshape", x, self.add_int64_constant(-1, self._width, len(offsets) - 2))
        x = self("Transpose", x, perm=[0, 2, 1])
        # Padding makes room for the class tokens without a dependence on the batch size.
        return self("Add", self("Pad", x, self.add_int64_constant(0, 2, 0, 0, 0, 0)), offsets)

    def add_block(self, x: str, name: str, mask: str, query_count: int | None = None) -> str:
        queries = keys = self.add_norm(x, f"{name}.norm1")
        if query_count is not None:
            bounds = [self.add_int64_constant(value) for value in (0, query_count, 1)]
            x, queries = self("Slice", x, *bounds), self("Slice", keys, *bounds)
        attended = self._add_attention(queries, keys, name, mask)
        x = self("Add", x, self._add_projection(attended, name, "attn.proj", "ls1"))
        hidden = self.add_norm(x, f"{name}.norm2")
        hidden = self._add_linear(hidden, *self._get_parameters(f"{name}.mlp.fc1"))
        # GELU, in the form that ONNX Runtime and TensorRT fuse.
        gate = self("Add", self("Erf", self("Div", hidden, 2**0.5)), 1)
        hidden = self("Mul", self("Mul", hidden, gate), 0.5)
        return self("Add", x, self._add_projection(hidden, name, "mlp.fc2", "ls2"))

    def add_norm(self, x: str, name: str) -> str:
        parameters = self._get_parameters(name)
        return self("LayerNormalization", x, *parameters, axis=-1, epsilon=_LAYER_NORM_EPSILON)

    def _add_attention(self, queries: str, keys: str, name: str, mask: str) -> str:
        weights, biases = (np.split(p, 3) for p in self._get_parameters(f"{name}.attn.qkv"))
        shape = self.add_int64_constant(0, 0, self._width // _HEAD_WIDTH, _HEAD_WIDTH)

        def add_heads(x: str, part: int, permutation: list[int], gain: float = 1) -> str:
            x = self._add_linear(x, gain * weights[part], gain * biases[part])
            return self("Transpose", self("Reshape", x, shape), perm=permutation)

        query = add_heads(queries, 0, [0, 2, 1, 3], _HEAD_WIDTH**-0.5)
        scores = self("Add", self("MatMul", query, add_heads(keys, 1, [0, 2, 3, 1])), mask)
        x = self("MatMul", self("Softmax", scores, axis=-1), add_heads(keys, 2, [0, 2, 1, 3]))
        x = self("Transpose", x, perm=[0, 2, 1, 3])
        return self("Reshape", x, self.add_int64_constant(0, 0, self._width))

    def _add_projection(self, x: str, block: str, layer: str, layer_scale: str) -> str:
        """Add a linear layer with the block's LayerScale, if it has one, folded in."""
        gain = self._weights.get(f"{block}.{layer_scale}.gamma", np.ones(1, np.float32))
        weight, bias = self._get_parameters(f"{block}.{layer}")
        return self._add_linear(x, gain[:, None] * weight, gain * bias)

    def _add_linear(self, x: str, weight: NDArray[Any], bias: NDArray[Any]) -> str:
        return self("Add", self("MatMul", x, weight.T), bias)

    def _get_parameters(self, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
        return self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
