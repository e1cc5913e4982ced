"""Thumbnails, and the image statistics that drift detection compares."""

from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.array_types import Float32Array
from lcsdk.images.frame import Frame
from lcsdk.images.preprocess import Preprocess

Item = TypeVar("Item")
Thumbnail = NDArray[np.uint8]
"""RGB, `THUMBNAIL_SIZE` pixels in each dimension."""

# Bundles store these statistics: a change to their definition needs a new member name.
THUMBNAIL_SIZE, GRID_SIZE = 112, 8
BRIGHTNESS, SHARPNESS, RED_BLUE, GREEN_MAGENTA, GRID_START = range(5)
STATISTIC_COUNT = GRID_START + 3 * GRID_SIZE**2
MAX_BASELINE_COUNT = 128

_THUMBNAIL_RECIPE = Preprocess(THUMBNAIL_SIZE, scale=1).to_native("nchw", "uint8")
_HIGHLIGHT_RANK = THUMBNAIL_SIZE**2 * 99 // 100


def create_thumbnail(frame: Frame) -> Thumbnail:
    """Return the frame's box, stretched to (3, `THUMBNAIL_SIZE`, `THUMBNAIL_SIZE`)."""
    thumbnail = np.empty((3, THUMBNAIL_SIZE, THUMBNAIL_SIZE), np.uint8)
    _native.preprocess(*frame.to_host(), _THUMBNAIL_RECIPE, thumbnail, 1)
    return thumbnail


def average_cells(planes: Float32Array, grid_size: int) -> Float32Array:
    """Return the means of (3, N, N) `planes` over `grid_size` x `grid_size` cells."""
    cell_size = planes.shape[1] // grid_size
    weights = np.eye(grid_size, dtype=np.float32).repeat(cell_size, axis=1) / np.float32(cell_size)
    means: Float32Array = weights @ planes @ weights.T
    return means


def compute_statistics(thumbnail: Thumbnail) -> Float32Array:
    """Return `STATISTIC_COUNT` logarithms, so that a change of gain is an offset.

    The first four depend little on the content. Brightness is that of the highlights, sharpness
    is fine detail over coarse detail, and the two color balances are those of the strongest edges
    (the gray-edge estimate of the illuminant). The rest are the channel means of a coarse grid.
    """
    planes = thumbnail.astype(np.float32)
    highlight = np.sort(thumbnail.max(axis=0), axis=None, kind="stable")[_HIGHLIGHT_RANK]
    luma = planes.sum(axis=0) / 3
    sharpness = np.log(_measure_detail(luma, 1) / _measure_detail(luma, 3))
    edges = np.square(planes[:, 2:, :-2] - planes[:, :-2, :-2])
    edges += np.square(planes[:, :-2, 2:] - planes[:, :-2, :-2])
    red, green, blue = np.log(np.square(edges).mean(axis=(1, 2)) + 1) / 4
    summary = np.log1p(float(highlight)), sharpness, red - blue, green - (red + blue) / 2
    grid = np.log1p(average_cells(planes, GRID_SIZE))
    return np.concatenate([summary, grid.ravel()], dtype=np.float32)


def select_baseline_items(items: Sequence[Item]) -> list[Item]:
    """Return at most `MAX_BASELINE_COUNT` of `items`, evenly spaced."""
    indices = np.linspace(0, len(items) - 1, min(len(items), MAX_BASELINE_COUNT))
    return [items[round(index)] for index in indices]


def compute_baseline(frames: Iterable[Frame]) -> Float32Array:
    """Return a row of statistics for each of `frames`."""
    rows = [compute_statistics(create_thumbnail(frame)) for frame in frames]
    return np.array(rows, np.float32).reshape(-1, STATISTIC_COUNT)


def _measure_detail(luma: Float32Array, step: int) -> float:
    """Return the RMS second difference of `luma` at a distance of `step` pixels."""
    squares = [
        np.square(rows[2 * step :] + rows[: -2 * step] - 2 * rows[step:-step]).mean()
        for rows in (luma, luma.T)
    ]
    return float(np.sqrt(sum(squares) + 1e-3))
