"""The graph and label file that DeepStream and Triton share: RGB pixels in, a one-hot class out."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT
from lcsdk.graph.node_builder import NodeBuilder
from lcsdk.models.export import export_onnx
from lcsdk.models.model import Model

log = logging.getLogger("lcsdk")

IMAGE, CLASSES = "image", "classes"
LABEL_FILE_NAME = "labels.txt"

_GRAY_WEIGHTS = (0.299, 0.587, 0.114)  # as in csrc/common/color.h
# Line breaks, other control characters, and surrogates, which UTF-8 cannot encode.
_UNWRITABLE_CHARACTERS = r"\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff"


def build_pixel_graph(model: Model, dtype: Any, layout: str, classes_only: bool) -> ModelProto:
    """Return `export_onnx(model)` with the normalization inside, and the output `CLASSES`.

    The input is RGB from 0 to 255, in `dtype` and `layout`, at the model's input size. `CLASSES` is
    float32 (N, K + 1): 1 for the class or the background, or else in the last column; 0 elsewhere.
    Unless `classes_only`, the outputs of `export_onnx` remain, with the shape (N, 1).
    """
    exported, signature = export_onnx(model), model.graph.signature
    graph, batch_size = exported.graph, signature.batch_size or "N"
    dtypes = {
        output.name: helper.tensor_dtype_to_np_dtype(output.type.tensor_type.elem_type)
        for output in graph.output
    }
    sources = editing.rename_tensors(graph, {*dtypes, CLASSES})
    ops = NodeBuilder(exported)

    editing.map_producers(graph)[INPUT].input[0] = _add_normalization(ops, model, layout)
    size = signature.height, signature.width
    shape = (batch_size, 3, *size) if layout == "nchw" else (batch_size, *size, 3)
    editing.set_repeated_field(graph.input, [editing.make_value_info(IMAGE, dtype, shape)])

    for name in dtypes:
        ops.editor.add_node("Reshape", sources[name], ops.add_int64_constant(-1, 1), output=name)
    label_count = len(model.labels)
    has_label = ops("Or", "known", "background") if model.has_background else "known"
    column = ops("Where", has_label, ops("Cast", "index", to=TensorProto.FLOAT), label_count)
    is_selected = ops("Equal", column, np.arange(label_count + 1)[None])
    ops.editor.add_node("Cast", is_selected, output=CLASSES, to=TensorProto.FLOAT)

    outputs = [editing.make_value_info(CLASSES, np.float32, [batch_size, label_count + 1])]
    if not classes_only:
        outputs += [editing.make_value_info(name, dtypes[name], [batch_size, 1]) for name in dtypes]
    editing.set_repeated_field(graph.output, outputs)
    editing.sort_and_prune_graph(graph)
    return exported


def format_label_file(labels: Sequence[str], separator: str) -> bytes:
    """Return the names of the columns of `CLASSES`, joined by `separator`.

    Neither runtime has a quoting syntax, so a character that would split a label and shift all
    later ones is written as a visible escape sequence.
    """
    pattern = re.compile(f"[{_UNWRITABLE_CHARACTERS}{separator}]")
    names = [pattern.sub(lambda match: f"\\u{ord(match[0]):04x}", label) for label in labels]
    if escaped := [name for name, label in zip(names, labels, strict=True) if name != label]:
        log.warning(
            "%s cannot hold a separator or control character; labels escaped: %d, such as %s",
            *(LABEL_FILE_NAME, len(escaped), escaped[0]),
        )
    unknown_label, used_labels = "unknown", {name.casefold() for name in names}
    while unknown_label in used_labels:
        unknown_label += " (rejected)"
    return f"{separator.join([*names, unknown_label])}\n".encode()


def _add_normalization(ops: NodeBuilder, model: Model, layout: str) -> str:
    recipe, signature = model.require_preprocess(), model.graph.signature
    pixels = ops("Cast", IMAGE, to=TensorProto.FLOAT)
    if layout == "nhwc":
        pixels = ops("Transpose", pixels, perm=(0, 3, 1, 2))
    if recipe.order == "bgr":
        pixels = ops("Gather", pixels, ops.add_int64_constant(2, 1, 0), axis=1)
    elif recipe.order == "gray":
        weighted = ops("Mul", pixels, np.reshape(_GRAY_WEIGHTS, (1, 3, 1, 1)))
        pixels = ops("Floor", ops("Add", ops.add_reduction("ReduceSum", weighted, 1), 0.5))
    mean, std = (
        np.asarray(values)[: signature.channels].reshape(1, -1, 1, 1)
        for values in (recipe.mean, recipe.std)
    )
    tensor = ops("Add", ops("Mul", pixels, recipe.scale / std), -mean / std)
    return ops("Transpose", tensor, perm=(0, 2, 3, 1)) if signature.layout == "nhwc" else tensor
