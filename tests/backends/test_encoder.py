"""The int8 encoder kernel and its compiler, against ONNX Runtime on the original graph."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import lcsdk
from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.backends.base import Settings
from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.backends.cpu.compiler import compile_model
from lcsdk.backends.cpu.encoder_extraction import find_encoder
from lcsdk.calibration.encoder_int8 import attach_input_range
from lcsdk.diagnostics.synthetic_models import generate_sample_crops
from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT
from lcsdk.graph.embedding import build_vit_backbone
from lcsdk.models.model import Model
from tests.support.training_data import create_vit_weights

CROPS = generate_sample_crops(5, seed=2)


def create_backbone(size=144, **options):
    graph = build_vit_backbone(create_vit_weights(**options), size, [0.5] * 3, [0.5] * 3)
    recipe = lcsdk.Preprocess((size, size), mean=0.5, std=0.5)
    return attach_input_range(Model("seeded", graph, (), recipe))


@pytest.fixture(scope="module")
def backbone():
    return create_backbone()


@pytest.fixture(scope="module")
def encoder(backbone):
    (layer,) = compile_model(backbone, "int8").layers
    return layer


def run_encoder(encoder, tokens, threads=1, variant=""):
    output = np.empty(encoder.tensor_shapes[1], np.float32)
    _native.run_encoder(*encoder[:4], tokens, output, threads, variant)
    return output


def create_tokens(encoder):
    return np.random.default_rng(0).standard_normal(encoder.tensor_shapes[0], np.float32)


@pytest.mark.parametrize("variant", _native.list_encoder_variants())
@pytest.mark.parametrize(("size", "width"), [(48, 64), (144, 128), (224, 192)])
def test_kernel_matches_float_graph(variant, size, width):
    model = create_backbone(size, width=width, layer_scale=True)
    (encoder,) = compile_model(model, "int8").layers
    graph = onnx.load_from_string(model.graph.read())
    blocks = find_encoder(graph).blocks
    names = [blocks[0].tensors["input"], blocks[-1].tensors["output"]]
    graph.graph.output.extend(editing.make_value_info(name, np.float32, None) for name in names)
    image = np.random.default_rng(0).uniform(-1, 1, (1, 3, size, size)).astype(np.float32)
    session = onnx_runtime.open_session(graph.SerializeToString())
    (tokens,), (expected,) = session.run(names, {INPUT: image})
    error = run_encoder(encoder, tokens, variant=variant) - expected
    # Relative to what the blocks add, so that copying the input cannot pass.
    assert np.linalg.norm(error) < 0.04 * np.linalg.norm(expected - tokens[:2])


def test_result_is_independent_of_thread_count(encoder):
    tokens = create_tokens(encoder)
    expected = run_encoder(encoder, tokens)
    for threads in 2, 3, 8:
        assert np.array_equal(run_encoder(encoder, tokens, threads), expected)


@pytest.mark.parametrize("variant", _native.list_encoder_variants())
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_token_reaches_output_and_not_the_next_call(encoder, variant, value):
    tokens = create_tokens(encoder)
    expected, corrupt_tokens = run_encoder(encoder, tokens, variant=variant), tokens.copy()
    corrupt_tokens[-1, 5] = value
    assert np.isnan(run_encoder(encoder, corrupt_tokens, variant=variant)).all()
    assert np.array_equal(run_encoder(encoder, tokens, variant=variant), expected)


def test_mismatched_shape_is_rejected(encoder):
    with pytest.raises(lcsdk.Error, match="mask must have the shape"):
        run_encoder(encoder, create_tokens(encoder)[1:])


def test_embedding_is_independent_of_batch_and_cache(backbone, tmp_path):
    settings = Settings(tmp_path, threads=2)
    expected = CpuBackend(backbone, settings, "fp32").compute_outputs(CROPS).features
    actual = CpuBackend(backbone, settings, "int8").compute_outputs(CROPS).features
    assert 0 < np.linalg.norm(actual - expected, axis=1).max() < 0.03
    cached = CpuBackend(
        replace(backbone, graph=replace(backbone.graph, read=None)), settings, "int8"
    )
    for crop, embedding in zip(CROPS, actual, strict=True):
        np.testing.assert_allclose(cached.compute_outputs([crop]).features[0], embedding, atol=1e-6)


@pytest.mark.parametrize("operator", ["Softmax", "LayerNormalization", "Transpose"])
def test_block_with_another_attribute_is_not_extracted(backbone, operator):
    graph = onnx.load_from_string(backbone.graph.read())
    last_block = editing.find_ancestors(
        graph.graph, [find_encoder(graph).blocks[-1].tensors["output"]]
    )
    *_, node = (n for n in graph.graph.node if n.op_type == operator and n.output[0] in last_block)
    del node.attribute[:]
    assert find_encoder(graph) is None
