"""Splits a graph at its LRN layers, which ONNX Runtime computes with a `pow` for each element."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, shape_inference

from lcsdk import _native
from lcsdk.backends.cpu.program import LrnLayer
from lcsdk.backends.cpu.rewrites import TO_NCHW, TO_NHWC
from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT, Ranges
from lcsdk.graph.editing import get_attribute

_OUTPUT = "lcsdk_lrn_input"


def isolate_lrn_nodes(model: ModelProto, ranges: Ranges) -> tuple[dict[str, LrnLayer], Ranges]:
    """Convert each LRN node that the native kernel supports to NHWC.

    Return the layers by output name, and `ranges` extended with those outputs. The graph is not
    valid until `split_at_lrn_nodes` has run.
    """
    graph, lrns, ranges = model.graph, {}, dict(ranges)
    if not any(node.op_type == "LRN" for node in graph.node):
        return {}, ranges
    types = {
        v.name: v.type.tensor_type for v in shape_inference.infer_shapes(model).graph.value_info
    }
    editor, consumers = editing.GraphEditor(graph), editing.map_consumers(graph)
    for node in [node for node in graph.node if node.op_type == "LRN"]:
        tensor = types.get(node.output[0])
        if tensor is None or tensor.elem_type != TensorProto.FLOAT or len(tensor.shape.dim) != 4:
            continue
        channels, height, width = (dim.dim_value for dim in tensor.shape.dim[1:])
        attributes = (
            get_attribute(node, *default)
            for default in [("size", 0), ("alpha", 1e-4), ("bias", 1.0)]
        )
        lrn = LrnLayer((height, width, channels), *attributes)
        is_supported = height * width and _native.supports_lrn(
            channels, lrn.size, lrn.alpha, lrn.bias
        )
        if not (
            is_supported
            and get_attribute(node, "beta", 0.75) == 0.75
            and _dominates_outputs(model, node)
        ):
            continue
        node.input[0] = editor.add_node("Transpose", node.input[0], perm=TO_NHWC)
        result = editor.detach_output(node)
        editor.add_node("Transpose", node.output[0], perm=TO_NCHW, output=result)
        lrns[node.output[0]] = lrn
        # MaxPool preserves the maximum, so the range of its output also applies to its input.
        pooled = (
            consumer.output[0] for consumer in consumers[result] if consumer.op_type == "MaxPool"
        )
        if measured := [name for name in (result, *pooled) if name in ranges]:
            ranges[node.output[0]] = ranges[measured[0]]
    editing.sort_and_prune_graph(graph)
    return lrns, ranges


def _dominates_outputs(model: ModelProto, lrn: NodeProto) -> bool:
    """Return whether every path from the input to an output passes through `lrn`."""
    reached = {INPUT}
    for node in editing.sort_nodes(model.graph):
        if node.output[0] != lrn.output[0] and not reached.isdisjoint(editing.iter_inputs(node)):
            reached.update(node.output)
    return reached.isdisjoint(output.name for output in model.graph.output)


def split_at_lrn_nodes(model: ModelProto, lrns: Mapping[str, LrnLayer]) -> list[ModelProto]:
    """Return the single-input subgraphs before, between and after `lrns`."""
    segments = []
    for name, lrn in lrns.items():
        segment, shape = ModelProto(), ("N", *lrn.shape)
        segment.CopyFrom(model)
        node = editing.map_producers(model.graph)[name]
        editing.GraphEditor(segment.graph).add_node("Identity", node.input[0], output=_OUTPUT)
        editing.set_repeated_field(
            segment.graph.output, [editing.make_value_info(_OUTPUT, np.float32, shape)]
        )
        editing.sort_and_prune_graph(segment.graph)
        segments.append(segment)
        model.graph.node.remove(node)
        editing.set_repeated_field(
            model.graph.input, [editing.make_value_info(name, np.float32, shape)]
        )
        editing.sort_and_prune_graph(model.graph)
    return [*segments, model]
