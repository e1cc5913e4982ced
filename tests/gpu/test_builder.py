"""Real engines from the product's builder. TensorRT for RTX builds them with no GPU."""

from dataclasses import replace

import numpy as np
import pytest

import lcsdk
from lcsdk.adapters import onnx_runtime
from lcsdk.calibration.int8 import compute_input_range
from lcsdk.diagnostics import self_test
from lcsdk.diagnostics.synthetic_models import build_seeded_alexnet
from lcsdk.graph.definition import INPUT, LOGITS
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.graph.quantization import measure_ranges
from lcsdk.models.model import Model
from lcsdk.models.onnx_import import import_onnx
from tests.gpu import model_variants
from tests.support import requirements, synthetic
from tests.support.seeded_resnet import build_seeded_resnet18


@pytest.fixture(scope="module")
def builder():
    requirements.require_module("tensorrt_rtx")
    from lcsdk.backends.tensorrt import builder

    return builder


def measure_plan_size(builder, model, precision):
    return len(builder.build_plan(model, precision).plan)


@pytest.mark.parametrize("build_model", [build_seeded_alexnet, build_seeded_resnet18])
def test_plan_size_matches_precision(builder, build_model):
    model = build_model()
    weight_bytes = len(model.graph.read())
    assert measure_plan_size(builder, model, "fp32") == pytest.approx(weight_bytes, rel=0.15)
    assert measure_plan_size(builder, model, "fp16") == pytest.approx(weight_bytes / 2, rel=0.15)


def test_int8_plan_is_smaller(builder):
    model = build_seeded_resnet18()
    inputs = np.random.default_rng(0).standard_normal((2, 1, 3, 224, 224), np.float32)
    model = replace(
        model, ranges=measure_ranges(model.graph, compute_input_range(model.preprocess), inputs, 1)
    )
    assert measure_plan_size(builder, model, "int8") < 0.4 * len(model.graph.read())


def test_third_party_models_build(builder, data_directory):
    paths = sorted((data_directory / "data/models").glob("*/*.onnx"))
    assert len(paths) >= 7
    for path in paths:
        model = import_onnx(path, (48, 192))
        if path.name == "model_int8.onnx":
            with pytest.raises(lcsdk.Error, match=r"cannot parse the model.*zero point"):
                builder.build_plan(model, "fp32")
            continue
        signature = model.graph.signature
        image = np.random.default_rng(0).random(signature.get_input_shape(2)).astype(np.float16)
        logits = []
        for precision, dtype in ("fp32", signature.dtype), ("fp16", "float16"):
            assert measure_plan_size(builder, model, precision) > len(model.graph.read()) / 3
            session = onnx_runtime.open_session(builder.convert_graph(model, precision))
            logits += session.run([LOGITS], {INPUT: image.astype(dtype)})
        np.testing.assert_allclose(*logits, atol=0.01 * max(1, np.abs(logits[0]).max()))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_fixed_batch_uint8_and_self_test_models_build(builder, precision):
    fixed_batch_model, uint8_model = (
        Model("synthetic", prepare_graph(build_model()), synthetic.COLORS)
        for build_model in model_variants.MODEL_BUILDERS
    )
    assert (fixed_batch_model.graph.signature.batch_size, uint8_model.graph.signature.dtype) == (
        3,
        "uint8",
    )
    for model in fixed_batch_model, uint8_model, self_test.build_color_model():
        assert measure_plan_size(builder, model, precision) > 1000


def test_builder_error_includes_tensorrt_message(builder):
    graph = self_test.build_color_model().graph.read()
    with pytest.raises(lcsdk.Error, match=r"cannot build the engine: .*profile"):
        builder.adapter.build_engine(graph, "fp32", profiles=[])
    with pytest.raises(lcsdk.Error, match="cannot parse the model"):
        builder.adapter.build_engine(b"", "fp32", profiles=[])


def test_turing_gpu_is_selected_in_the_builder_config(builder, monkeypatch):
    trt, selected = builder.adapter.trt, []
    build_network = trt.Builder.build_serialized_network

    def record_and_build(builder, network, config):
        count = config.num_compute_capabilities
        selected.append([config.get_compute_capability(index) for index in range(count)])
        return build_network(builder, network, config)

    monkeypatch.setattr(trt.Builder, "build_serialized_network", record_and_build)
    for capability in (7, 5), (8, 6):
        assert builder.build_plan(self_test.build_color_model(), "fp16", capability=capability).plan
    assert selected == [[trt.ComputeCapability.SM75], []]


def test_rtx_rejects_hopper_by_name(builder):
    builder.adapter.check_gpu_support("NVIDIA L4", (8, 9))
    with pytest.raises(lcsdk.Error, match=r"for RTX .* does not support NVIDIA H100 \(sm_90\)"):
        builder.adapter.check_gpu_support("NVIDIA H100", (9, 0))
