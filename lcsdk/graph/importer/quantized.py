"""Prepares a quantized graph for ONNX Runtime's conversion of its weights from int8 to uint8.

That conversion prevents saturation on x86 processors without VNNI; see `adapters.onnx_runtime`.
"""

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, numpy_helper

from lcsdk.graph import editing

# Inputs of QLinearMatMul.
_INPUT_ZERO_POINT, _WEIGHT, _WEIGHT_ZERO_POINT = 2, 3, 5


def prepare_int8_constants(model: ModelProto) -> None:
    """Modifies `model`, without changing its outputs."""
    _copy_shared_constants(model.graph)
    if editing.get_opset(model) >= 21:
        _convert_matmul_weights(model.graph)


def _copy_shared_constants(graph: GraphProto) -> None:
    """The conversion fails on an int8 constant that is used twice."""
    tensors = {t.name: t for t in graph.initializer if t.data_type == TensorProto.INT8}
    editor, used_names = editing.GraphEditor(graph), set()
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in used_names:
                node.input[index] = editor.add_constant(numpy_helper.to_array(tensors[name]))
            elif name in tensors:
                used_names.add(name)


def _convert_matmul_weights(graph: GraphProto) -> None:
    """The conversion skips QLinearMatMul from opset 21."""
    tensors, editor = {t.name: t for t in graph.initializer}, editing.GraphEditor(graph)
    indices = _INPUT_ZERO_POINT, _WEIGHT, _WEIGHT_ZERO_POINT
    for node in graph.node:
        if node.op_type != "QLinearMatMul":
            continue
        types = [tensors.get(node.input[index], TensorProto()).data_type for index in indices]
        if types == [TensorProto.UINT8, TensorProto.INT8, TensorProto.INT8]:
            for index in _WEIGHT, _WEIGHT_ZERO_POINT:
                values = numpy_helper.to_array(tensors[node.input[index]]).astype(np.int16)
                node.input[index] = editor.add_constant(values + 128, np.uint8)
