"""Builds backbones: graphs whose only output is `FEATURES`, an embedding at unit length."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import ModelProto

from lcsdk.graph import editing, vit
from lcsdk.graph.definition import FEATURES, INPUT, LOGITS, Graph, Signature
from lcsdk.graph.node_builder import NodeBuilder

HEAD_OPSET = 13
"""The oldest opset in which a trained head can be written."""

_CLASSIFIER_WHITENING = 0.8
_COLOR_WEIGHT = 0.5
_CELL_SIZE = 16
# The histogram's Gaussian bins, on each of two opponent color axes.
_BIN_COUNT, _BIN_WIDTH, _MAX_CHROMA = 12, 0.12, 1.5
_DARK_LEVEL = 0.05  # added to the brightness, so that noise in the dark is not a color
_CENTER_WIDTH = 0.5  # of the Gaussian that weights the cells, as a fraction of half the image


def build_vit_backbone(
    weights: vit.Weights, size: int, mean: Sequence[float], std: Sequence[float]
) -> Graph:
    """Return the backbone that embeds an image by a ViT's two tokens and a color histogram.

    `weights` and `size` are as for `build_vit`. `mean` and `std` are the RGB normalization of the
    graph's input, for pixel values from 0 to 1.
    """
    model = vit.build_vit(weights, size)
    ops = NodeBuilder(model)
    width = weights["cls_token"].shape[-1]
    tokens = ops.add_reduction("ReduceSum", ops.add_unit_length(vit.TOKENS, axis=2), 1)
    tokens = ops("Flatten", tokens)
    if "head.weight" in weights:
        tokens = ops("MatMul", tokens, _compute_classifier_whitening(weights["head.weight"]))
    colors = ops("Mul", _add_color_histogram(ops, size, mean, std), _COLOR_WEIGHT)
    embedding = ops("Concat", ops.add_unit_length(tokens), colors, axis=1)
    ops.editor.add_node("Identity", INPUT, output=vit.IMAGE)
    model.graph.input[0].name = INPUT
    signature = Signature("float32", "nchw", 3, size, size, 1, width + _BIN_COUNT**2, None)
    return _export_embedding(model, embedding, signature)


def convert_to_backbone(graph: Graph, use_logits: bool) -> Graph:
    """Return the backbone that gives the features of `graph`, or its logits if `use_logits`.

    Raises `ModelError` if the graph cannot be upgraded to `HEAD_OPSET`.
    """
    model = editing.upgrade_opset(onnx.load_from_string(graph.read()), HEAD_OPSET)
    renamed = editing.rename_tensors(model.graph, {LOGITS, FEATURES})
    width = graph.signature.class_count if use_logits else graph.signature.feature_count
    signature = replace(graph.signature, class_count=1, feature_count=width)
    return _export_embedding(model, renamed[LOGITS if use_logits else FEATURES], signature)


def _export_embedding(model: ModelProto, embedding: str, signature: Signature) -> Graph:
    ops = NodeBuilder(model)
    ops.editor.add_node("Identity", ops.add_unit_length(embedding), output=FEATURES)
    shape = [signature.batch_size or "N", signature.feature_count]
    output = editing.make_value_info(FEATURES, np.float32, shape)
    editing.set_repeated_field(model.graph.output, [output])
    editing.sort_and_prune_graph(model.graph)
    return Graph.from_bytes(model.SerializeToString(), signature, None)


def _compute_classifier_whitening(weight: np.ndarray) -> np.ndarray:
    """Return the transform that damps the directions on which the pretraining classes differ most.

    Those directions say "flower" or "vehicle", and so make different flowers look alike.
    """
    variances, directions = np.linalg.eigh(weight.T.astype(np.float64) @ weight)
    variances = _CLASSIFIER_WHITENING * variances / variances.mean() + 1 - _CLASSIFIER_WHITENING
    # Symmetric, so that it does not depend on the signs that LAPACK gives the eigenvectors.
    return np.asarray((directions * variances**-0.5) @ directions.T)


def _add_color_histogram(
    ops: NodeBuilder, size: int, mean: Sequence[float], std: Sequence[float]
) -> str:
    """Add the square root of a center-weighted histogram of chromaticity, which has unit length.

    A ViT is trained to ignore color, which is often all that separates two products.
    """
    grid_size = size // _CELL_SIZE
    cells = ops("AveragePool", vit.IMAGE, kernel_shape=[_CELL_SIZE] * 2, strides=[_CELL_SIZE] * 2)
    cells = ops("Reshape", cells, ops.add_int64_constant(-1, 3, grid_size**2))
    rgb = ops("Add", ops("Mul", ops("Transpose", cells, perm=[0, 2, 1]), std), mean)
    brightness = ops("Add", ops.add_reduction("ReduceMean", rgb, 2), _DARK_LEVEL)

    def add_memberships(axis: list[float]) -> str:
        chroma = ops("Div", ops("MatMul", rgb, np.reshape(axis, (3, 1))), brightness)
        chroma = ops("Clip", chroma, -_MAX_CHROMA, _MAX_CHROMA)
        offsets = ops("Sub", chroma, np.linspace(-_MAX_CHROMA, _MAX_CHROMA, _BIN_COUNT))
        return ops("Exp", ops("Mul", ops("Mul", offsets, offsets), -0.5 / _BIN_WIDTH**2))

    profile = np.exp(-0.5 * (np.linspace(-1, 1, grid_size) / _CENTER_WIDTH) ** 2)
    red_green = ops("Mul", add_memberships([1, -1, 0]), np.outer(profile, profile).reshape(-1, 1))
    yellow_blue = add_memberships([0.5, 0.5, -1])
    counts = ops("MatMul", ops("Transpose", red_green, perm=[0, 2, 1]), yellow_blue)
    return ops.add_unit_length(ops("Sqrt", ops("Flatten", counts)))
