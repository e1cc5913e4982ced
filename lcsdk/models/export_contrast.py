"""The blank check's contrast measure in standard ONNX operators.

It follows csrc/common/contrast.h, which explains the measure; the tests hold the two equal.
"""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from lcsdk.graph.definition import INPUT, Signature
from lcsdk.graph.node_builder import NodeBuilder
from lcsdk.images.preprocess import Preprocess

_MAX_GRID_SIZE, _MIN_GRID_SIZE = 32, 8
_MIN_ROW_DETAIL = 1.2
_OVERLAY_ROW_FRACTION, _OVERLAY_HALO_ROWS = 0.2, 3.2
_LUMA_WEIGHTS = {"rgb": (2 / 8, 5 / 8, 1 / 8), "bgr": (1 / 8, 5 / 8, 2 / 8), "gray": (1,)}
_CELL_INDICES = np.arange(_MAX_GRID_SIZE).reshape(1, 1, -1, 1)


@dataclass(frozen=True)
class _GridAxis:
    """Tensor names for one axis. Each tensor has rank 4, and a batch axis of 1 or N."""

    cell_count: str
    pooling: str
    """A (cells, pixels) matrix that averages each cell."""
    pixel_mask: str
    """A row vector that is 0 on the padding, else 1."""


def add_contrast(ops: NodeBuilder, signature: Signature, recipe: Preprocess) -> str:
    """Add the nodes that compute each image's contrast, in gray levels, as an (N, 1) tensor."""
    pixel_values = _add_denormalization(ops, signature, recipe)
    sizes = signature.height, signature.width
    paddings: tuple[tuple[str, str], ...]
    if recipe.fit == "pad":
        paddings = _add_padding_detection(ops, pixel_values, sizes)
    else:
        zero = ops.editor.add_constant(np.zeros((1, 1, 1, 1)), np.float32)
        paddings = ((zero, zero),) * 2
    y, x = (_add_grid_axis(ops, n, *padding) for n, padding in zip(sizes, paddings, strict=True))

    mask = ops("Mul", _transpose(ops, y.pixel_mask), x.pixel_mask)
    weights = ops("Div", mask, ops.add_reduction("ReduceSum", mask, 2, 3))
    channel_means = ops.add_reduction("ReduceSum", ops("Mul", pixel_values, weights), 2, 3)
    centered = ops("Sub", pixel_values, channel_means)
    squares = ops("Mul", ops("Mul", centered, centered), weights)
    variance = ops.add_reduction("ReduceMean", ops.add_reduction("ReduceSum", squares, 2, 3), 1)

    luma_weights = _LUMA_WEIGHTS["gray" if signature.channels == 1 else recipe.order]
    weighted = ops("Mul", pixel_values, np.reshape(luma_weights, (1, -1, 1, 1)))
    luma = ops.add_reduction("ReduceSum", weighted, 1)
    cell_means = ops("MatMul", ops("MatMul", y.pooling, luma), _transpose(ops, x.pooling))
    has_scene = _compare(ops, "GreaterOrEqual", _add_vote_sum(ops, cell_means, x, y), 0)
    return ops("Flatten", ops("Mul", ops("Sqrt", variance), has_scene))


def _add_denormalization(ops: NodeBuilder, signature: Signature, recipe: Preprocess) -> str:
    """Return the input as NCHW, with values from 0 to 255."""
    image = ops("Cast", INPUT, to=TensorProto.FLOAT)
    if signature.layout == "nhwc":
        image = ops("Transpose", image, perm=(0, 3, 1, 2))
    mean, std = (
        np.asarray(values)[: signature.channels].reshape(1, -1, 1, 1) / recipe.scale
        for values in (recipe.mean, recipe.std)
    )
    return ops("Add", ops("Mul", image, std), mean)


def _add_padding_detection(
    ops: NodeBuilder, pixel_values: str, sizes: tuple[int, int]
) -> tuple[tuple[str, str], ...]:
    """Return the leading and trailing padding of y and of x, which the input tensor does not state.

    Padding is black, centered and on one axis. Black borders on both axes are the frame's own
    background, and then nothing is removed.
    """
    brightest = ops.add_reduction("ReduceMax", pixel_values, 1)
    borders = []
    for size, axis in zip(sizes, (2, 3), strict=True):
        is_lit = _compare(ops, "Greater", ops.add_reduction("ReduceMax", brightest, 5 - axis), 0.5)
        indices = np.arange(size).reshape((1, 1, -1, 1) if axis == 2 else (1, 1, 1, -1))
        leading, trailing = (
            ops("Sub", size, ops.add_reduction("ReduceMax", ops("Mul", is_lit, distances), axis))
            for distances in (size - indices, indices + 1)
        )
        leading = ops("Min", leading, trailing)
        borders.append((leading, ops("Min", trailing, ops("Add", leading, 1))))
    return tuple(
        (ops("Mul", leading, is_padded), ops("Mul", trailing, is_padded))
        for (leading, trailing), (other_leading, _) in zip(borders, borders[::-1], strict=True)
        for is_padded in [_compare(ops, "Less", other_leading, 0.5)]
    )


def _add_grid_axis(ops: NodeBuilder, size: int, leading: str, trailing: str) -> _GridAxis:
    pixel_count = ops("Sub", size, ops("Add", leading, trailing))
    cell_count = ops("Min", pixel_count, _MAX_GRID_SIZE)
    offsets = ops("Sub", np.arange(size).reshape(1, 1, 1, -1), leading)
    # Adding 0.5 keeps an approximate division from rounding down at a cell's first pixel.
    cells = ops("Floor", ops("Div", ops("Add", ops("Mul", offsets, cell_count), 0.5), pixel_count))
    membership = ops(
        "Mul",
        _compare(ops, "Equal", cells, _CELL_INDICES),
        _compare(ops, "Less", cells, cell_count),
    )
    pooling = ops("Div", membership, ops("Max", ops.add_reduction("ReduceSum", membership, 3), 1))
    return _GridAxis(cell_count, pooling, ops.add_reduction("ReduceSum", membership, 2))


def _add_vote_sum(ops: NodeBuilder, cell_means: str, x: _GridAxis, y: _GridAxis) -> str:
    """Return the sum of `get_row_vote` over the rows."""
    identity = np.eye(_MAX_GRID_SIZE)
    difference = (np.roll(identity, 1, 0) + np.roll(identity, -1, 0) - 2 * identity)[None, None]
    cell_details = ops(
        "Max",
        ops("Abs", ops("MatMul", difference, cell_means)),
        ops("Abs", ops("MatMul", cell_means, difference)),
    )
    margin = ops("Floor", ops("Mul", x.cell_count, 1 / 8))
    column_mask = _add_inner_mask(ops, x.cell_count, margin)
    row_details = ops("MatMul", cell_details, column_mask)
    cell_area = ops("Min", ops("Div", _MAX_GRID_SIZE**2, ops("Mul", x.cell_count, y.cell_count)), 4)
    column_count = ops.add_reduction("ReduceSum", column_mask, 2)
    min_detail = ops("Mul", ops("Mul", cell_area, _MIN_ROW_DETAIL), column_count)
    is_detailed = _compare(ops, "GreaterOrEqual", row_details, min_detail)

    center_distances = ops("Abs", ops("Sub", 4 * _CELL_INDICES + 2, ops("Mul", y.cell_count, 2)))
    is_central = _compare(ops, "LessOrEqual", center_distances, y.cell_count)
    row_weights = ops("Mul", _add_inner_mask(ops, y.cell_count, 1), ops("Add", is_central, 1))
    halo_fraction = ops("Div", _OVERLAY_HALO_ROWS, y.cell_count)
    min_fraction = ops("Add", halo_fraction, _OVERLAY_ROW_FRACTION - 1e-4)
    votes = ops("Mul", row_weights, ops("Sub", is_detailed, min_fraction))
    has_grid = _compare(
        ops, "GreaterOrEqual", ops("Min", x.cell_count, y.cell_count), _MIN_GRID_SIZE
    )
    return ops("Mul", ops.add_reduction("ReduceSum", votes, 2), has_grid)


def _add_inner_mask(ops: NodeBuilder, cell_count: str, margin: str | int) -> str:
    """Return a column vector that is 1 for the cells from `margin` to `cell_count - margin`."""
    return ops(
        "Mul",
        _compare(ops, "GreaterOrEqual", _CELL_INDICES, margin),
        _compare(ops, "Less", _CELL_INDICES, ops("Sub", cell_count, margin)),
    )


def _compare(ops: NodeBuilder, operator: str, left: object, right: object) -> str:
    """Return the comparison's result as 0.0 or 1.0."""
    return ops("Cast", ops(operator, left, right), to=TensorProto.FLOAT)


def _transpose(ops: NodeBuilder, matrix: str) -> str:
    return ops("Transpose", matrix, perm=(0, 1, 3, 2))
