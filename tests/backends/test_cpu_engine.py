"""Each graph rewrite, against ONNX Runtime on the original graph."""

from collections import Counter
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcsdk
from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.backends.cpu import program_cache, rewrites
from lcsdk.backends.cpu.compiler import compile_model
from lcsdk.calibration.dataset import CalibrationSample, SampleReader
from lcsdk.calibration.int8 import measure_int8_ranges
from lcsdk.diagnostics.synthetic_models import generate_sample_crops
from lcsdk.graph import quantization
from lcsdk.graph.definition import INPUT, LOGITS
from lcsdk.graph.editing import GraphEditor
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.models.model import Calibration, Model
from tests.support import synthetic

CROPS = generate_sample_crops(12)


def create_model(network):
    graph = prepare_graph(network)
    recipe = lcsdk.Preprocess((graph.signature.height, graph.signature.width), mean=0.45, std=0.25)
    model = Model("synthetic", graph, tuple(map(str, range(graph.signature.class_count))), recipe)
    samples = [CalibrationSample("", crop) for crop in generate_sample_crops(40, seed=1)]
    return replace(model, ranges=measure_int8_ranges(model, samples, SampleReader(1, None, model)))


def compute_reference_logits(model, graph=None, layout="nchw"):
    signature = replace(model.graph.signature, layout=layout)
    images = np.empty(signature.get_input_shape(len(CROPS)), np.float32)
    for crop, image in zip(CROPS, images, strict=True):
        _native.preprocess(*crop, model.preprocess.to_native(layout, "float32"), image, 1)
    return onnx_runtime.open_session(graph or model.graph.read()).run([LOGITS], {INPUT: images})[0]


def count_operators(serialized):
    return Counter(node.op_type for node in onnx.load_from_string(serialized).graph.node)


def compute_relative_error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("int8", 0.08)])
@pytest.mark.parametrize("shape", [{}, {"lrn": True}, {"hidden": 1100}, {"stride": 3, "size": 30}])
def test_compiled_program_matches_graph_logits(shape, precision, tolerance):
    model = create_model(synthetic.build_small_network(**shape))
    expected = compute_reference_logits(model)
    recognizer = lcsdk.Recognizer(model, device="cpu", precision=precision)
    batch_outputs = recognizer.logits(CROPS)
    single_outputs = np.concatenate([recognizer.logits([crop]) for crop in CROPS])
    assert compute_relative_error(batch_outputs, expected) < tolerance
    assert compute_relative_error(single_outputs, batch_outputs) < 1e-5

    compiled = compile_model(model, precision)
    actual = sum(map(count_operators, compiled.segments), Counter())
    assert "LRN" not in actual
    assert actual["QLinearConv"] == (3 if precision == "int8" else 0)
    assert len(compiled.stack) == (3 if "hidden" in shape else 0)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("threads", [2, 3, 5])
def test_workers_preserve_frame_order_and_scores(precision, threads):
    model = create_model(synthetic.build_small_network(size=96, lrn=True))
    model = replace(model, calibrations={precision: Calibration("exp", {"exp": 0})})
    recognizer = lcsdk.Recognizer(model, device="cpu", precision=precision, threads=threads)
    single_outputs = [recognizer(crop).score for crop in CROPS]
    assert len(set(single_outputs)) == len(CROPS)
    assert [result.score for result in recognizer.batch(CROPS)] == pytest.approx(
        single_outputs, rel=1e-6
    )
    assert lcsdk.cognizance(recognizer.logits(CROPS)) == pytest.approx(single_outputs, rel=1e-6)
    assert len(recognizer._get_backend()._worker_engines) == threads


@pytest.mark.parametrize(("kernel", "stride"), [(7, 2), (3, 1), (3, 2), (11, 4), (1, 1), (5, 4)])
def test_folding_the_first_convolution_is_exact(kernel, stride):
    model = create_model(synthetic.build_small_network(kernel=kernel, stride=stride))
    network = quantization.simplify_graph(model.graph)
    rewrites.convert_input_to_nhwc(network, model.graph.signature)
    assert (
        rewrites.fold_first_convolution(network, model.graph.signature, model.ranges)
        != model.ranges
    )
    folded = compute_reference_logits(model, network.SerializeToString(), "nhwc")
    assert compute_relative_error(folded, compute_reference_logits(model)) < 1e-5


def test_int8_weights_cannot_saturate_without_vnni():
    body = onnx.load_from_string(
        compile_model(create_model(synthetic.build_small_network()), "int8").segments[0]
    )
    weights = [t for t in body.graph.initializer if t.data_type == onnx.TensorProto.INT8]
    assert max(np.abs(onnx.numpy_helper.to_array(t)).max() for t in weights) == 64


def test_symmetric_graph_has_zero_zero_points():
    model = create_model(synthetic.build_small_network())
    graph = quantization.build_symmetric_int8_graph(model.graph, model.ranges)
    assert (
        0
        < compute_relative_error(
            compute_reference_logits(model, graph), compute_reference_logits(model)
        )
        < 0.08
    )
    constants = map(onnx.numpy_helper.to_array, onnx.load_from_string(graph).graph.initializer)
    zeros = [array for array in constants if array.itemsize == 1]
    assert zeros
    assert all(array.dtype == np.int8 and not array.any() for array in zeros)


@given(st.lists(st.integers(1, 150), min_size=2, max_size=4), st.floats(0, 1), st.booleans())
def test_sparse_kernel_matches_numpy(variant, widths, density, is_int8):
    random = np.random.default_rng(widths)
    x = (random.normal(size=widths[0]) * (random.random(widths[0]) < density)).astype("f4")
    layers, expected = [], x.astype(np.float64)
    for n, width in enumerate(widths[1:], 2):
        weight = random.integers(-127, 128, (len(expected), width)).astype(
            "i1" if is_int8 else "f4"
        )
        scale = random.random(width, np.float32) if is_int8 else None
        layers.append((weight, scale, random.random(width, np.float32), n < len(widths)))
        expected = expected @ weight * (scale if is_int8 else 1) + layers[-1][2]
        expected = np.maximum(expected, 0) if n < len(widths) else expected
    activations = [x, *(np.empty(width, np.float32) for width in widths[1:])]
    _native.run_dense_stack(layers, activations, 1)
    assert compute_relative_error(activations[-1], expected) < 1e-4


def test_sparse_kernel_propagates_nan_and_is_independent_of_thread_count():
    random = np.random.default_rng(0)
    layers = [(random.normal(size=(2048, 2048)).astype("f4"), None, np.zeros(2048, "f4"), True)] * 2
    single_threaded, multi_threaded = np.ones((2, 3, 2048), np.float32)
    _native.run_dense_stack(layers, list(single_threaded), 1)
    _native.run_dense_stack(layers, list(multi_threaded), 8)
    assert np.array_equal(single_threaded, multi_threaded)
    single_threaded[0, 7] = np.nan
    _native.run_dense_stack(layers, list(single_threaded), 2)
    assert np.isnan(single_threaded[2]).all()
    with pytest.raises(lcsdk.Error, match="does not match"):
        _native.run_dense_stack(
            layers, [single_threaded[0], single_threaded[1], single_threaded[2, :5]], 1
        )


@given(st.integers(16, 99), st.integers(1, 9), st.integers(1, 11), st.floats(1e-3, 1e4))
def test_lrn_kernel_matches_numpy(variant, channels, size, pixels, standard_deviation):
    x = (
        np.random.default_rng(channels)
        .normal(0, standard_deviation, (1, 1, pixels, channels))
        .astype("f4")
    )
    padded = np.pad(x.astype(float) ** 2, [(0, 0)] * 3 + [((size - 1) // 2, size // 2)])
    energy = sum(padded[..., k : k + channels] for k in range(size))
    actual = np.empty_like(x)
    _native.apply_lrn(x, actual, size, 0.25, 2)
    np.testing.assert_allclose(actual, x / (2 + 0.25 / size * energy) ** 0.75, rtol=2e-6)


def test_lrn_with_skip_connection_is_not_extracted():
    network = synthetic.build_small_network(lrn=True)
    node = next(node for node in network.graph.node if node.op_type == "LRN")
    editor = GraphEditor(network.graph)
    result = editor.detach_output(node)
    editor.add_node("Add", node.output[0], node.input[0], output=result)
    model = create_model(network)
    assert compile_model(model, "fp32").layers == []
    assert (
        compute_relative_error(
            lcsdk.Recognizer(model, device="cpu").logits(CROPS), compute_reference_logits(model)
        )
        < 1e-5
    )


def test_program_cache_rebuilds_corrupt_entries_and_evicts_lru(tmp_path, monkeypatch):
    model = create_model(synthetic.build_small_network())
    expected = lcsdk.Recognizer(model, device="cpu", cache_dir=tmp_path).logits(CROPS)
    (path,) = tmp_path.glob("cpu/*.program")
    original_bytes = path.read_bytes()

    def fail_on_read():
        raise AssertionError("a cached program needs no graph")

    lazy = replace(model, graph=replace(model.graph, read=fail_on_read))
    assert np.array_equal(
        lcsdk.Recognizer(lazy, device="cpu", cache_dir=tmp_path).logits(CROPS), expected
    )
    path.write_bytes(original_bytes[:5000] + bytes(500) + original_bytes[5500:])
    assert np.array_equal(
        lcsdk.Recognizer(model, device="cpu", cache_dir=tmp_path).logits(CROPS), expected
    )

    monkeypatch.setattr(program_cache, "_MAX_CACHE_BYTES", 1)
    lcsdk.Recognizer(model, device="cpu", precision="int8", cache_dir=tmp_path)
    assert not path.exists()
    assert len(list(tmp_path.glob("cpu/*.program"))) == 1
