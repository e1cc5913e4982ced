"""Compiles a model into a `Program` optimized for this CPU."""

import numpy as np
import onnx

from lcsdk.adapters import onnx_runtime
from lcsdk.backends.cpu import dense_extraction, encoder_extraction, lrn_extraction, rewrites
from lcsdk.backends.cpu.encoder_quantization import quantize_encoder
from lcsdk.backends.cpu.program import DenseLayer, Program
from lcsdk.graph import editing, quantization
from lcsdk.graph.definition import FEATURES, INPUT, Graph
from lcsdk.graph.embedding import HEAD_OPSET
from lcsdk.models.model import Model


def compile_model(model: Model, precision: str, *, portable: bool = False) -> Program:
    """Return the program of `model`. Unless `portable`, it suits only this CPU and ONNX Runtime."""
    program = _compile_portable_program(model, precision)
    if portable:
        return program
    segments = [onnx_runtime.optimize_graph(graph, portable=False) for graph in program.segments]
    return program._replace(segments=segments)


def _compile_portable_program(model: Model, precision: str) -> Program:
    signature, input_quantization, batched_stack = model.graph.signature, None, b""
    graph = onnx.load_from_string(model.graph.read())
    if precision == "int8" and (encoder := encoder_extraction.find_encoder(graph)):
        segments = _serialize_segments(encoder_extraction.split_at_encoder(graph, encoder))
        return Program(segments, [quantize_encoder(model, graph, encoder)], None, [], b"")
    if precision == "int8":
        graph = quantization.simplify_graph(model.graph)
        stack = [
            _quantize_dense_layer(layer)
            for layer in dense_extraction.extract_dense_stack(graph, signature)
        ]
        lrns, ranges = lrn_extraction.isolate_lrn_nodes(graph, model.require_ranges())
        input_quantization = quantization.QuantizationParameters.from_range(*ranges[INPUT])
        rewrites.convert_input_to_nhwc(graph, signature)
        ranges = rewrites.fold_first_convolution(graph, signature, ranges)
        quantization.quantize_graph(graph.graph, ranges, symmetric=False)
        rewrites.convert_input_to_uint8(graph, input_quantization)
    else:
        stack = dense_extraction.extract_dense_stack(graph, signature)
        batched_stack = dense_extraction.build_stack_graph(stack) if stack else b""
        lrns, _ = lrn_extraction.isolate_lrn_nodes(graph, {})
    segments = _serialize_segments(lrn_extraction.split_at_lrn_nodes(graph, lrns))
    return Program(segments, list(lrns.values()), input_quantization, stack, batched_stack)


def extract_head(graph: Graph) -> bytes:
    """Return the trained head of `graph` as a graph of its own, from `FEATURES` to the logits."""
    head = onnx.load_from_string(graph.read()[graph.backbone_size :])
    shape = graph.signature.batch_size or "N", graph.signature.feature_count
    head.graph.input.append(editing.make_value_info(FEATURES, np.float32, shape))
    opsets = [onnx.helper.make_opsetid("", HEAD_OPSET)]
    model = onnx.helper.make_model(head.graph, opset_imports=opsets, ir_version=8)
    return bytes(model.SerializeToString())


def _serialize_segments(segments: list[onnx.ModelProto]) -> list[bytes]:
    return [segment.SerializeToString() for segment in segments]


def _quantize_dense_layer(layer: DenseLayer) -> DenseLayer:
    """Quantize only the weights: the layer is memory-bound, so activations stay in float32."""
    weight, scales = quantization.quantize_per_channel(layer.weight, 1, 127)
    return layer._replace(weight=weight, scale=scales)
