"""Infers a graph's input format, and makes its batch size dynamic."""

import re
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.errors import ModelError
from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT, MAX_BATCH_PIXELS

_DTYPES: dict[int, str] = {
    TensorProto.UINT8: "uint8",
    TensorProto.FLOAT16: "float16",
    TensorProto.FLOAT: "float32",
    TensorProto.DOUBLE: "float32",
}


class ImageInput(NamedTuple):
    dtype: str
    layout: str
    channels: int
    size: tuple[int, int]
    exported_batch_size: int

    def get_shape(self, batch: Any) -> tuple[Any, ...]:
        if self.layout == "nchw":
            return batch, self.channels, *self.size
        return batch, *self.size, self.channels


def replace_input(model: ModelProto, size: tuple[int, int] | None) -> ImageInput:
    """Replace the graph's input with INPUT. `size` fills in a dynamic height and width."""
    graph = model.graph
    if len(graph.input) != 1:
        names = ", ".join(entry.name for entry in graph.input)
        raise ModelError(f"an image classifier has one input; it has {len(graph.input)} ({names})")
    name, tensor = graph.input[0].name, graph.input[0].type.tensor_type
    if tensor.elem_type not in _DTYPES:
        type_name = (
            TensorProto.DataType.Name(tensor.elem_type) if tensor.elem_type < 24 else "unsupported"
        )
        raise ModelError(
            f"its input is {type_name.lower()}; an image classifier's is float or uint8"
        )
    # 0 marks a dynamic axis. An input with no declared shape has four.
    dims = [max(dim.dim_value, 0) for dim in tensor.shape.dim] or [0] * 4
    no_channels = len(dims) == 3 and all(dim == 0 or dim > 4 for dim in dims[1:])
    if no_channels:
        dims.insert(1, 1)
    if len(dims) != 4 or not {dims[1], dims[3]} & {0, 1, 3}:
        shape = ", ".join(str(dim or "?") for dim in dims)
        raise ModelError(
            f"its input has the shape ({shape}); an image classifier's is (N, C, H, W) or "
            "(N, H, W, C), with 1 or 3 channels"
        )
    if {dims[1], dims[3]} & {1, 3}:
        image = _describe_input(dims, size, tensor.elem_type)
    else:
        image = _infer_channels(model, dims, size)

    editor, source = editing.GraphEditor(graph), INPUT
    if tensor.elem_type == TensorProto.DOUBLE:
        source = editor.add_node("Cast", source, to=TensorProto.DOUBLE)
    if no_channels:
        source = editor.add_node(
            "Reshape", source, editor.add_constant([-1, *image.size], np.int64)
        )
    editor.add_node("Identity", source, output=name)
    set_batch_size(graph, image, image.exported_batch_size)
    editing.sort_and_prune_graph(graph)
    return image


def _infer_channels(model: ModelProto, dims: list[int], size: tuple[int, int] | None) -> ImageInput:
    """Resolve a dynamic channel axis by running the graph with each layout and channel count."""
    declared = model.graph.input[0]
    tensor = declared.type.tensor_type
    axes = [axis for axis in (1, 3) if dims[axis] == 0]
    axis_names = {axis: str(dim.dim_param).lower() for axis, dim in enumerate(tensor.shape.dim)}
    axes = [axis for axis in axes if re.search(r"^c$|chan", axis_names.get(axis, ""))] or axes
    # Three channels come first: a graph that subtracts an RGB mean broadcasts one channel too.
    trials = [
        _describe_input([*dims[:axis], count, *dims[axis + 1 :]], size, tensor.elem_type)
        for axis in axes
        for count in (3, 1)
    ]
    session = onnx_runtime.open_session(model.SerializeToString(), optimize=False)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    accepted: dict[str, ImageInput] = {}
    errors = []
    for image in trials:
        if image.layout not in accepted:
            batch = np.zeros(image.get_shape(image.exported_batch_size), dtype)
            try:
                with onnx_runtime.translate_errors():
                    session.run(None, {declared.name: batch})
                accepted[image.layout] = image
            except ModelError as error:
                errors.append(f"with the shape {batch.shape}, {error}")
    if not accepted:
        raise ModelError(f"it accepts neither 3 channels nor 1 at this size: {errors[0]}")
    if len(accepted) > 1:
        raise ModelError(
            "its input's channel axis is dynamic, and it runs as both (N, C, H, W) and "
            "(N, H, W, C): export it with a fixed channel count"
        )
    return next(iter(accepted.values()))


def _describe_input(dims: list[int], size: tuple[int, int] | None, element_type: int) -> ImageInput:
    layout = "nchw" if dims[1] in (1, 3) else "nhwc"
    channels, height, width = dims[1:] if layout == "nchw" else (dims[3], dims[1], dims[2])
    if not (height and width):
        if size is None:
            raise ModelError(
                "its input's height and width are dynamic, so the recipe must give the size of its "
                "training: preprocess='unit,size=224x224' (--preprocess), for example, or "
                "'size=224x224' alone to let `lcsdk calibrate` find the rest"
            )
        height, width = height or size[0], width or size[1]
    if (
        max(height, width) > _native.MAX_INPUT_DIMENSION
        or dims[0] * height * width > MAX_BATCH_PIXELS
    ):
        raise ModelError(
            f"its input is {dims[0] or 1} x {height} x {width}; the limits are "
            f"{_native.MAX_INPUT_DIMENSION} pixels per dimension and 64 megapixels per batch"
        )
    return ImageInput(_DTYPES[element_type], layout, channels, (height, width), dims[0] or 1)


def set_batch_size(graph: GraphProto, image: ImageInput, batch: int | None) -> None:
    declared = editing.make_value_info(INPUT, image.dtype, image.get_shape(batch or "N"))
    editing.set_repeated_field(graph.input, [declared])


def make_reshapes_dynamic(graph: GraphProto, batch: int) -> dict[str, str]:
    """Edit each Reshape that hard-codes `batch`. Return the old shapes' names, by output."""
    editor, input_dependent, replaced = (
        editing.GraphEditor(graph),
        editing.find_descendants(graph, INPUT),
        {},
    )
    for node in graph.node:
        if node.op_type != "Reshape" or len(node.input) < 2 or node.input[0] not in input_dependent:
            continue
        shape = editing.get_constant(graph, node.input[1])
        if shape is not None and shape.ndim == 1 and len(shape) > 1 and shape[0] == batch:
            batch_dimension = 0 if -1 in shape else -1
            replaced[node.output[0]] = node.input[1]
            node.input[1] = editor.add_constant([batch_dimension, *shape[1:]], np.int64)
            if 0 not in shape:
                del node.attribute[:]  # with allowzero, 0 would not copy the input dimension
    return replaced


def restore_reshapes(graph: GraphProto, replaced: dict[str, str]) -> None:
    for node in graph.node:
        if node.output[0] in replaced:
            node.input[1] = replaced[node.output[0]]
