"""Traversal and in-place editing of ONNX graphs.

Not onnx-ir, whose conversion to and from protobuf copies every weight on each edit.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper, version_converter

from lcsdk.errors import ModelError


class GraphEditor:
    """Adds nodes and constants to a graph, under unique names."""

    def __init__(self, graph: GraphProto, namespace: str = "") -> None:
        """`namespace` starts each name, for a graph that will be merged into another."""
        self.graph, self._namespace = graph, namespace
        self._used_names: set[str] = set()
        for scope in walk_graphs(graph):
            self._used_names.update(
                name for node in scope.node for name in (*node.input, *node.output)
            )
            self._used_names.update(tensor.name for tensor in scope.initializer)

    def create_name(self, prefix: str) -> str:
        number = len(self._used_names)
        while (name := f"{self._namespace}{prefix}_{number}") in self._used_names:
            number += 1
        self._used_names.add(name)
        return name

    def add_constant(self, value: Any, dtype: Any = None) -> str:
        name = self.create_name("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def detach_output(self, node: NodeProto) -> str:
        """Rename the output of `node`. Return the old name, for another node to produce."""
        name, node.output[0] = node.output[0], self.create_name(node.op_type.lower())
        return str(name)

    def add_node(self, op: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        output = output or self.create_name(op.lower())
        self.graph.node.append(helper.make_node(op, inputs, [output], **attributes))
        return output


def walk_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield `graph` and the branches and loop bodies nested in it."""
    yield graph
    for node in graph.node:
        for entry in node.attribute:
            if entry.HasField("g"):
                yield from walk_graphs(entry.g)


def rename_tensors(graph: GraphProto, names: Iterable[str]) -> dict[str, str]:
    """Rename every tensor that has one of `names`. Return the new names, by old name."""
    editor = GraphEditor(graph)
    renamed = {name: editor.create_name(name) for name in sorted(names)}
    for scope in walk_graphs(graph):
        sparse_values = (sparse.values for sparse in scope.sparse_initializer)
        for entries in (
            scope.input,
            scope.output,
            scope.value_info,
            scope.initializer,
            sparse_values,
        ):
            for entry in entries:
                if entry.name in renamed:
                    entry.name = renamed[entry.name]
        for node in scope.node:
            for field in node.input, node.output:
                if not renamed.keys().isdisjoint(field):
                    set_repeated_field(field, [renamed.get(name, name) for name in field])
    return renamed


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    values = (helper.get_attribute_value(entry) for entry in node.attribute if entry.name == name)
    return next(values, default)


def map_producers(graph: GraphProto) -> dict[str, NodeProto]:
    return {name: node for node in graph.node for name in node.output if name}


def map_consumers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    consumers = defaultdict(list)
    for node in graph.node:
        for name in iter_inputs(node):
            consumers[name].append(node)
    return consumers


def get_constant(graph: GraphProto, name: str) -> NDArray[Any] | None:
    arrays = (numpy_helper.to_array(tensor) for tensor in graph.initializer if tensor.name == name)
    return next(arrays, None)


def iter_inputs(node: NodeProto) -> Iterator[str]:
    """Yield the input names of `node`, including those that its subgraphs read."""
    yield from filter(None, node.input)
    for entry in node.attribute:
        for inner in entry.g.node:
            yield from iter_inputs(inner)


def find_ancestors(graph: GraphProto, names: Iterable[str]) -> set[str]:
    """Return the tensors that `names` are computed from, and `names` themselves."""
    producers, pending, visited = map_producers(graph), list(names), set()
    while pending:
        if (name := pending.pop()) not in visited:
            visited.add(name)
            pending.extend(iter_inputs(producers[name]) if name in producers else ())
    return visited


def find_descendants(graph: GraphProto, name: str) -> set[str]:
    """Return `name` and the tensors that depend on it. The nodes must be sorted."""
    visited = {name}
    for node in graph.node:
        if not visited.isdisjoint(iter_inputs(node)):
            visited.update(node.output)
    return visited


def set_repeated_field(field: Any, items: Iterable[Any]) -> None:
    """Set a repeated protobuf field, which cannot be assigned."""
    items = list(items)
    del field[:]
    field.extend(items)


def sort_nodes(graph: GraphProto) -> list[NodeProto]:
    """Return the nodes that the outputs depend on, in topological order."""
    producers = map_producers(graph)
    ordered: list[NodeProto] = []
    seen: set[str] = set()
    pending = [(output.name, False) for output in graph.output]
    while pending:
        name, is_expanded = pending.pop()
        if is_expanded:
            ordered.append(producers[name])
        elif name not in seen:
            seen.add(name)
            if name in producers:
                seen.update(producers[name].output)
                pending.append((name, True))
                pending.extend((source, False) for source in iter_inputs(producers[name]))
    return ordered


def sort_and_prune_graph(graph: GraphProto) -> None:
    """Sort the nodes topologically, and remove unused nodes and initializers."""
    set_repeated_field(graph.node, sort_nodes(graph))
    needed = find_ancestors(graph, (output.name for output in graph.output))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]


def make_value_info(name: str, dtype: Any, shape: Sequence[Any] | None) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)


def get_opset(model: ModelProto) -> int:
    versions = (entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    return int(next(versions, 1))


def upgrade_opset(model: ModelProto, min_opset: int) -> ModelProto:
    """Return `model` if its opset is at least `min_opset`, else an upgraded copy."""
    if get_opset(model) >= min_opset:
        return model
    try:
        upgraded = version_converter.convert_version(model, min_opset)
    except Exception as error:  # the converter raises several unrelated exception types
        raise ModelError(
            f"its opset {get_opset(model)} cannot be upgraded to {min_opset}; export it with a "
            f"newer one ({error})"
        ) from error
    del upgraded.graph.value_info[:]
    return upgraded
