"""Extracts a trailing stack of dense + ReLU layers from a graph, for the sparse kernel."""

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper

from lcsdk.backends.cpu.program import ACTIVATIONS, DenseLayer
from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES, LOGITS, Signature
from lcsdk.graph.editing import GraphEditor, get_attribute

# Fewer weights stay in cache, where skipping rows saves less than a second call costs.
_MIN_WEIGHT_COUNT = 1 << 21
_PASS_THROUGH_OPERATORS = {"Cast", "Dropout", "Flatten", "Identity", "Reshape"}


def extract_dense_stack(model: ModelProto, signature: Signature) -> list[DenseLayer]:
    """Return the stack's layers and end `model` at their input; without any, change nothing."""
    graph, producers = model.graph, editing.map_producers(model.graph)
    if not signature.feature_count:
        return []

    def find_producer(
        name: str, skipped_operators: set[str] = _PASS_THROUGH_OPERATORS
    ) -> NodeProto | None:
        node = producers.get(name)
        while node is not None and node.op_type in skipped_operators:
            node = producers.get(node.input[0])
        return node

    layers: list[DenseLayer] = []
    node, input_name = find_producer(LOGITS), LOGITS
    while node is not None and (
        layer_and_input := _read_layer(graph, producers, node, relu=bool(layers))
    ):
        layer, name = layer_and_input
        if layers and layer.weight.shape[1] != len(layers[0].weight):
            break
        # Only a ReLU's zeros make the kernel faster; pooling preserves many of them.
        producer = find_producer(
            name, _PASS_THROUGH_OPERATORS | {"MaxPool", "AveragePool", "Transpose"}
        )
        if producer is None or producer.op_type != "Relu":
            break
        layers.insert(0, layer)
        input_name = name
        node = find_producer(producer.input[0]) if find_producer(name) is producer else None
    if sum(layer.weight.size for layer in layers) < _MIN_WEIGHT_COUNT or layers[
        -1
    ].weight.shape != (
        signature.feature_count,
        signature.class_count,
    ):
        return []
    editor, width = GraphEditor(graph), len(layers[0].weight)
    editor.add_node(
        "Reshape", input_name, editor.add_constant([-1, width], np.int64), output=ACTIVATIONS
    )
    shape = signature.batch_size or "N", width
    editing.set_repeated_field(
        graph.output, [editing.make_value_info(ACTIVATIONS, np.float32, shape)]
    )
    editing.sort_and_prune_graph(graph)
    return layers


def _read_layer(
    graph: GraphProto, producers: dict[str, NodeProto], node: NodeProto, relu: bool
) -> tuple[DenseLayer, str] | None:
    """Return the Gemm, or MatMul and Add, that ends in `node`, and the name of its input."""
    biases = list(node.input[2:])
    if node.op_type == "Add" and node.input[0] in producers:
        node, biases = producers[node.input[0]], [node.input[1]]
    if (
        node.op_type not in ("Gemm", "MatMul")
        or (len(node.input) > 2 and biases != node.input[2:])
        or get_attribute(node, "transA", 0)
        or (get_attribute(node, "alpha", 1), get_attribute(node, "beta", 1)) != (1, 1)
    ):
        return None
    weight = editing.get_constant(graph, node.input[1])
    bias = editing.get_constant(graph, biases[0]) if any(biases) else np.zeros(1, np.float32)
    if weight is None or bias is None or weight.ndim != 2 or weight.dtype != np.float32:
        return None
    weight = np.ascontiguousarray(weight.T if get_attribute(node, "transB", 0) else weight)
    if bias.size not in (1, weight.shape[1]) or not np.isfinite(weight).all():
        return None
    return DenseLayer(weight, None, np.resize(bias, weight.shape[1]), relu), node.input[0]


def build_stack_graph(layers: list[DenseLayer]) -> bytes:
    """Return `layers` as an ONNX graph. The weights are inputs, which avoids a second copy."""
    inputs = [editing.make_value_info(ACTIVATIONS, np.float32, ["N", len(layers[0].weight)])]
    outputs = [editing.make_value_info(name, np.float32, None) for name in (LOGITS, FEATURES)]
    body = helper.make_graph([], "dense", inputs, outputs)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    editor, x = GraphEditor(model.graph), ACTIVATIONS
    for index, layer in enumerate(layers):
        model.graph.input.append(
            editing.make_value_info(f"weight{index}", np.float32, layer.weight.shape)
        )
        if layer is layers[-1]:
            editor.add_node("Identity", x, output=FEATURES)
        x = editor.add_node("Gemm", x, f"weight{index}", editor.add_constant(layer.bias))
        x = (
            editor.add_node("Relu", x)
            if layer.relu
            else editor.add_node("Identity", x, output=LOGITS)
        )
    return bytes(model.SerializeToString())
