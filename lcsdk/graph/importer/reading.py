"""Reads an ONNX file, and upgrades the constructs of old exporters."""

from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, inliner, numpy_helper

from lcsdk.errors import ModelError
from lcsdk.graph import editing
from lcsdk.graph.definition import MAX_GRAPH_BYTES
from lcsdk.graph.importer.weights import (
    SIZE_LIMIT_MESSAGE,
    list_weight_files,
    load_external_weights,
)


def read_onnx(path: Path) -> ModelProto:
    model = _parse_model(path)
    load_external_weights(model, path)
    return model


def find_weight_files(path: Path) -> list[Path]:
    """Return the files that the model at `path` can read weights from; none if it is invalid."""
    try:
        return list_weight_files(_parse_model(path), path)
    except ModelError:
        return []


def _parse_model(path: Path) -> ModelProto:
    try:
        if path.stat().st_size > MAX_GRAPH_BYTES:
            raise ModelError(SIZE_LIMIT_MESSAGE)
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise ModelError(error.strerror) from error
    except ModelError:
        raise
    except Exception as error:  # the exception type depends on the protobuf implementation
        raise ModelError(
            "it is not an ONNX file, or is truncated. Export other formats to ONNX first"
        ) from error
    if not model.graph.node or not model.graph.output:
        raise ModelError("it is empty, or is not an ONNX file")
    return model


def canonicalize_model(model: ModelProto) -> None:
    """Inline functions, convert Constant nodes to initializers, and remove stale shapes."""
    if model.functions:
        model.CopyFrom(inliner.inline_local_functions(model))
    graph = model.graph
    editor = editing.GraphEditor(graph)
    for node in list(graph.node):
        if node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            tensor = graph.initializer.add()
            tensor.CopyFrom(node.attribute[0].t)
            tensor.name = editor.detach_output(node)
        elif node.op_type == "Constant" and (ints := editing.get_attribute(node, "value_ints")):
            graph.initializer.append(
                numpy_helper.from_array(np.array(ints), editor.detach_output(node))
            )
        elif node.op_type == "ImageScaler":
            scale = editor.add_constant(editing.get_attribute(node, "scale", 1), np.float32)
            bias = np.reshape(editing.get_attribute(node, "bias", [0]), (-1, 1, 1))
            scaled = editor.add_node("Mul", node.input[0], scale)
            editor.add_node(
                "Add",
                scaled,
                editor.add_constant(bias, np.float32),
                output=editor.detach_output(node),
            )
    # Weights listed as inputs may be overridden, which stops a runtime from folding them.
    weights = {tensor.name for tensor in graph.initializer}
    editing.set_repeated_field(
        graph.input, [entry for entry in graph.input if entry.name not in weights]
    )
    del graph.value_info[:]
    # The oldest runtime that lcsdk supports reads version 10; later ones add only data types.
    model.ir_version = min(max(model.ir_version, 7), 10)
    editing.sort_and_prune_graph(graph)
    _check_acyclic(graph)


def _check_acyclic(graph: GraphProto) -> None:
    """The nodes must be sorted. Every backward traversal relies on this check."""
    pending = set(editing.map_producers(graph))
    for node in graph.node:
        if cyclic := pending.intersection(editing.iter_inputs(node)):
            raise ModelError(f"its tensor {cyclic.pop()!r} is computed from itself")
        pending.difference_update(node.output)


def rename_reserved_tensors(graph: GraphProto) -> dict[str, str]:
    """Rename the tensors that could collide with lcsdk's own. Return new names, by old name."""
    names = {entry.name for entry in graph.input}
    for scope in editing.walk_graphs(graph):
        names.update(editing.map_producers(scope), (tensor.name for tensor in scope.initializer))
    return editing.rename_tensors(graph, {name for name in names if str(name).startswith("lcsdk_")})
