"""Static int8 quantization: range measurement and insertion of Q/DQ node pairs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto

from lcsdk.adapters import onnx_runtime
from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS, Graph, Ranges

# Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits. Up to 64 they cannot saturate,
# so all CPUs compute the same outputs and share one threshold.
_MAX_UNSATURATED_WEIGHT = 64
# A range covers the extrema of this fraction of the images; covering outliers costs resolution.
_RANGE_COVERAGE = 0.9

_WEIGHTED_OPS = {"Conv", "Gemm", "MatMul"}
_MERGE_OPS = {"Add", "Concat"}
# Their output inherits the quantization parameters of their input.
_DATA_MOVEMENT_OPS = {"Flatten", "MaxPool", "Reshape", "Transpose"}


class QuantizationParameters(NamedTuple):
    """value = (integer - zero_point) * scale"""

    scale: float
    zero_point: int

    @classmethod
    def from_range(
        cls, low: float, high: float, symmetric: bool = False
    ) -> "QuantizationParameters":
        low, high = min(low, 0), max(high, 1e-6)
        if symmetric:
            return cls(max(-low, high) / 127, 0)
        return cls((high - low) / 255, round(-low * 255 / (high - low)))


def simplify_graph(graph: Graph) -> ModelProto:
    """Fold constants and batch normalizations. `Ranges` use the tensor names of the result."""
    model = editing.upgrade_opset(onnx.load_from_string(graph.read()), 13)
    result = onnx.load_from_string(
        onnx_runtime.optimize_graph(model.SerializeToString(), portable=True)
    )
    editing.set_repeated_field(result.opset_import, model.opset_import)
    del result.graph.value_info[:]
    editing.sort_and_prune_graph(result.graph)
    return result


def measure_ranges(
    graph: Graph,
    input_range: tuple[float, float],
    inputs: Iterable[NDArray[Any]],
    threads: int | None,
) -> Ranges:
    """Return the tensor ranges over the batches in `inputs`; empty if nothing is quantizable."""
    probe = simplify_graph(graph)
    names = list(dict.fromkeys(_iter_measured_tensors(probe.graph)))
    if graph.signature.dtype != "float32" or not names:
        return {}
    editor = editing.GraphEditor(probe.graph)
    extremum_names = [
        editor.add_node(op, name, keepdims=0) for name in names for op in ("ReduceMin", "ReduceMax")
    ]
    editing.set_repeated_field(
        probe.graph.output, [editing.make_value_info(e, np.float32, []) for e in extremum_names]
    )
    editing.sort_and_prune_graph(probe.graph)
    session = onnx_runtime.open_session(probe.SerializeToString(), threads)
    with onnx_runtime.translate_errors():
        extrema = np.array([session.run(None, {INPUT: batch}) for batch in inputs])
    if not np.isfinite(extrema).all():
        return {}
    minima = np.quantile(extrema[:, 0::2], 1 - _RANGE_COVERAGE, axis=0).tolist()
    maxima = np.quantile(extrema[:, 1::2], _RANGE_COVERAGE, axis=0).tolist()
    ranges = dict(zip(names, zip(minima, maxima, strict=True), strict=True))
    return ranges | {INPUT: input_range}


def build_symmetric_int8_graph(graph: Graph, ranges: Ranges) -> bytes:
    """Return `graph` with TensorRT's Q/DQ pairs, and its input and outputs still in float."""
    model = simplify_graph(graph)
    quantize_graph(model.graph, ranges, symmetric=True)
    return bytes(model.SerializeToString())


def quantize_graph(graph: GraphProto, ranges: Ranges, symmetric: bool) -> None:
    """Insert Q/DQ pairs in place. The last layer stays in float.

    `symmetric` selects TensorRT's scheme: int8 with zero point 0, on layer inputs. Otherwise it is
    ONNX Runtime's: uint8, on layer inputs and outputs.
    """
    editor, layers = editing.GraphEditor(graph), _find_quantizable_layers(graph)
    tensor_parameters: dict[str, QuantizationParameters] = {}
    for node in graph.node:
        if node.op_type in _DATA_MOVEMENT_OPS and not symmetric:
            if (source := node.input[0]) in ranges:
                tensor_parameters.setdefault(
                    source, QuantizationParameters.from_range(*ranges[source])
                )
            if source in tensor_parameters:
                tensor_parameters[node.output[0]] = tensor_parameters[source]
        elif node.output[0] in layers:
            input_names, result = layers[node.output[0]]
            required = input_names if symmetric else [*input_names, result]
            if all(name in ranges or name in tensor_parameters for name in required):
                if symmetric and node.op_type in _MERGE_OPS:
                    continue
                tensor_parameters |= {
                    n: QuantizationParameters.from_range(*ranges[n], symmetric)
                    for n in required
                    if n not in tensor_parameters
                }
                if node.op_type in _WEIGHTED_OPS:
                    _quantize_weights(editor, node, tensor_parameters[node.input[0]], symmetric)

    nodes, dtype = list(graph.node), np.int8 if symmetric else np.uint8
    dequantized_names = {}
    for name, quantization in tensor_parameters.items():
        parameters = (
            editor.add_constant(quantization.scale, np.float32),
            editor.add_constant(quantization.zero_point, dtype),
        )
        integers = editor.add_node("QuantizeLinear", name, *parameters)
        dequantized_names[name] = editor.add_node("DequantizeLinear", integers, *parameters)
    for node in nodes:
        if FEATURES not in node.output:
            editing.set_repeated_field(
                node.input, [dequantized_names.get(name, name) for name in node.input]
            )
    editing.sort_and_prune_graph(graph)


def _find_quantizable_layers(graph: GraphProto) -> dict[str, tuple[list[str], str]]:
    """Map each quantizable node's output to its non-constant inputs and its activated output."""
    weights = {t.name for t in graph.initializer if t.data_type == onnx.TensorProto.FLOAT}
    consumers, outputs = editing.map_consumers(graph), {output.name for output in graph.output}
    if any("Quantize" in node.op_type for node in graph.node):
        return {}
    weighted = [n for n in graph.node if n.op_type in _WEIGHTED_OPS and n.input[1] in weights]
    # Nodes that feed no later weighted layer form the head, whose precision the scores need.
    sources = [node.input[0] for node in weighted] if LOGITS in outputs else outputs
    body = editing.find_ancestors(graph, sources)

    layers, results = {}, set()
    for node in graph.node:
        if node.op_type in _DATA_MOVEMENT_OPS and node.input[0] in results:
            results.add(node.output[0])
        input_names = list(node.input) if node.op_type in _MERGE_OPS else list(node.input[:1])
        is_quantized_merge = node.op_type in _MERGE_OPS and results.issuperset(input_names)
        if node.output[0] in body and (
            is_quantized_merge or any(node is other for other in weighted)
        ):
            result, successors = node.output[0], consumers[node.output[0]]
            if len(successors) == 1 and successors[0].op_type in ("Relu", "Clip"):
                result = successors[0].output[0]
            layers[node.output[0]] = input_names, result
            results.add(result)
    return layers


def _iter_measured_tensors(graph: GraphProto) -> Iterable[str]:
    for input_names, result in _find_quantizable_layers(graph).values():
        yield from (*input_names, result)


def quantize_per_channel(
    weight: NDArray[Any], axis: int, max_value: int
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return int8 weights up to `max_value`, and the scale for each index along `axis`."""
    other_axes = tuple(n for n in range(weight.ndim) if n != axis)
    peaks = np.abs(weight).max(axis=other_axes, keepdims=True)
    # A dead channel's tiny scale would overflow its int32 bias.
    scales = np.maximum(peaks, max(1e-3 * peaks.mean(), 1e-12)).astype(np.float32) / max_value
    scaled = weight / scales
    rounded = _round_preserving_sums(scaled) if weight.ndim == 4 else np.rint(scaled)
    return rounded.clip(-max_value, max_value).astype(np.int8), scales.ravel()


def _round_preserving_sums(filters: NDArray[Any]) -> NDArray[Any]:
    """Round so that the errors sum to zero over each kernel.

    Adjacent inputs are correlated, so such errors mostly cancel. On ResNet-18 this makes 7 bits as
    accurate as 8 bits rounded independently.
    """
    area = filters.shape[2] * filters.shape[3]
    kernels = filters.reshape(-1, area if area > 1 else filters.shape[1])
    floors = np.floor(kernels)
    fractions = kernels - floors
    ranks = np.argsort(np.argsort(-fractions, axis=1, kind="stable"), axis=1)
    rounded: NDArray[Any] = floors + (ranks < np.rint(fractions.sum(axis=1, keepdims=True)))
    return rounded.reshape(filters.shape)


def _quantize_weights(
    editor: editing.GraphEditor,
    node: NodeProto,
    quantization: QuantizationParameters,
    symmetric: bool,
) -> None:
    def add_dequantized_constant(integers: NDArray[Any], scales: NDArray[Any], axis: int) -> str:
        parameters = map(
            editor.add_constant, (integers, scales, np.zeros(len(scales), integers.dtype))
        )
        return editor.add_node("DequantizeLinear", *parameters, axis=axis)

    weight = editing.get_constant(editor.graph, node.input[1])
    assert weight is not None
    classes_first = node.op_type == "Conv" or editing.get_attribute(node, "transB", 0)
    axis = 0 if classes_first else weight.ndim - 1
    integers, scales = quantize_per_channel(
        weight, axis, 127 if symmetric else _MAX_UNSATURATED_WEIGHT
    )
    if symmetric:  # TensorRT requires float weights followed by their own Q/DQ pair
        parameters = (
            editor.add_constant(scales),
            editor.add_constant(np.zeros(len(scales), np.int8)),
        )
        rounded = editor.add_node("QuantizeLinear", node.input[1], *parameters, axis=axis)
        node.input[1] = editor.add_node("DequantizeLinear", rounded, *parameters, axis=axis)
        return
    node.input[1] = add_dequantized_constant(integers, scales, axis)
    bias = editing.get_constant(editor.graph, node.input[2]) if len(node.input) > 2 else None
    if bias is not None and bias.shape == scales.shape:
        bias_scales = scales * np.float32(quantization.scale)
        rounded_bias = np.rint(bias / bias_scales).clip(-(2**30), 2**30).astype(np.int32)
        node.input[2] = add_dequantized_constant(rounded_bias, bias_scales, 0)
