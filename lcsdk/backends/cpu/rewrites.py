"""Graph rewrites that preserve the outputs and that ONNX Runtime runs faster."""

import numpy as np
import onnx
from onnx import ModelProto

from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT, Ranges, Signature
from lcsdk.graph.editing import GraphEditor, get_attribute
from lcsdk.graph.quantization import QuantizationParameters

TO_NCHW, TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]
# ONNX Runtime's fast int8 convolution needs a multiple of four input channels.
_FOLD_FACTOR = 4


def convert_input_to_nhwc(model: ModelProto, signature: Signature) -> None:
    """Make the input NHWC, the layout of the int8 convolutions."""
    if signature.layout == "nchw":
        editor = GraphEditor(model.graph)
        consumers = editing.map_consumers(model.graph)[INPUT]
        planar = editor.add_node("Transpose", INPUT, perm=TO_NCHW)
        for node in consumers:
            editing.set_repeated_field(
                node.input, [planar if n == INPUT else n for n in node.input]
            )
    shape = signature.batch_size or "N", signature.height, signature.width, signature.channels
    editing.set_repeated_field(
        model.graph.input, [editing.make_value_info(INPUT, np.float32, shape)]
    )
    editing.sort_and_prune_graph(model.graph)


def fold_first_convolution(model: ModelProto, signature: Signature, ranges: Ranges) -> Ranges:
    """Treat four adjacent pixels as one with four times the channels, which in NHWC needs no copy.

    Return `ranges` extended with the new tensors.
    """
    graph, consumers = model.graph, editing.map_consumers(model.graph)
    transposes = consumers[INPUT]
    if len(transposes) != 1 or get_attribute(transposes[0], "perm") != TO_NCHW:
        return ranges
    conv, *others = consumers[transposes[0].output[0]]
    is_only_consumer = conv.op_type == "Conv" and not others
    weight = editing.get_constant(graph, conv.input[1]) if is_only_consumer else None
    if (
        weight is None
        or get_attribute(conv, "group", 1) != 1
        or get_attribute(conv, "dilations", [1, 1]) != [1, 1]
        or get_attribute(conv, "auto_pad", b"NOTSET") != b"NOTSET"
    ):
        return ranges
    filters, channels, rows, columns = weight.shape
    stride_y, stride_x = get_attribute(conv, "strides", [1, 1])
    top, left, bottom, right = get_attribute(conv, "pads", [0] * 4)
    out_width = (signature.width + left + right - columns) // stride_x + 1
    conv_consumers = consumers[conv.output[0]]
    last_node = (
        conv_consumers[0]
        if len(conv_consumers) == 1 and conv_consumers[0].op_type in ("Relu", "Clip")
        else conv
    )
    if (
        signature.width % _FOLD_FACTOR
        or _FOLD_FACTOR % stride_x
        or out_width * stride_x % _FOLD_FACTOR
    ):
        return ranges

    phases = _FOLD_FACTOR // stride_x  # outputs per folded pixel
    margin = -left % _FOLD_FACTOR  # zero columns added to the kernel
    span = -(-(margin + (phases - 1) * stride_x + columns) // _FOLD_FACTOR)
    new_left = (left + margin) // _FOLD_FACTOR
    new_right = out_width // phases - 1 + span - new_left - signature.width // _FOLD_FACTOR
    if new_right < 0 or last_node.output[0] not in ranges:
        return ranges
    padded_weight = np.zeros((phases, filters, channels, rows, span * _FOLD_FACTOR), np.float32)
    for phase in range(phases):
        padded_weight[phase, ..., margin + phase * stride_x :][..., :columns] = weight
    folded = padded_weight.reshape(-1, channels, rows, span, _FOLD_FACTOR).transpose(0, 4, 1, 2, 3)

    editor = GraphEditor(graph)
    folded_shape = editor.add_constant(
        [0, 0, signature.width // _FOLD_FACTOR, _FOLD_FACTOR * channels], np.int64
    )
    transposes[0].input[0] = editor.add_node("Reshape", INPUT, folded_shape)
    conv.input[1] = editor.add_constant(folded.reshape(phases * filters, -1, rows, span))
    if len(conv.input) > 2 and (bias := editing.get_constant(graph, conv.input[2])) is not None:
        conv.input[2] = editor.add_constant(np.tile(bias, phases))
    geometry = {"strides": [stride_y, 1], "pads": [top, new_left, bottom, new_right]}
    editing.set_repeated_field(
        conv.attribute, map(onnx.helper.make_attribute, geometry, geometry.values())
    )
    result = editor.detach_output(last_node)
    unfolded_shape = editor.add_constant([0, 0, out_width, filters], np.int64)
    pixels = editor.add_node(
        "Reshape", editor.add_node("Transpose", last_node.output[0], perm=TO_NHWC), unfolded_shape
    )
    editor.add_node("Transpose", pixels, perm=TO_NCHW, output=result)
    editing.sort_and_prune_graph(graph)
    return {**ranges, last_node.output[0]: ranges[result]}


def convert_input_to_uint8(model: ModelProto, quantization: QuantizationParameters) -> None:
    """Make the input uint8, since the preprocessing kernel quantizes as it writes."""
    graph, editor = model.graph, GraphEditor(model.graph)
    consumers = editing.map_consumers(graph)[INPUT]
    parameters = (
        editor.add_constant(quantization.scale, np.float32),
        editor.add_constant(quantization.zero_point, np.uint8),
    )
    values = editor.add_node("DequantizeLinear", INPUT, *parameters)
    for node in consumers:
        if node.op_type == "QuantizeLinear":
            editor.add_node("Identity", INPUT, output=editor.detach_output(node))
        else:
            editing.set_repeated_field(
                node.input, [values if n == INPUT else n for n in node.input]
            )
    graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.UINT8
    editing.sort_and_prune_graph(graph)
