"""Detects frames that need no inference, and sources that repeat one frame."""

import zlib

import numpy as np

from lcsdk.images.frame import Frame
from lcsdk.images.statistics import Thumbnail, average_cells
from lcsdk.result import Result

MAX_REUSE_SECONDS, MAX_REUSE_COUNT = 1.0, 30

# The largest change, in 8-bit values, of a thumbnail's pixel and of a cell of its coarse grid.
# The first finds a small object. The second averages out noise, and finds a faint one.
_MAX_PIXEL_CHANGE, _MAX_CELL_CHANGE, _GRID_SIZE = 20, 6, 28
# A reusable score is this many times farther from the threshold than from the previous score.
_MIN_SCORE_MARGIN = 2
# The consecutive equal decisions on a scene that reuse requires. Each further one doubles the
# length of a run of reused results, from 1.
_MIN_AGREEMENT_COUNT, _AGREEMENT_COUNT_AFTER_FLICKER = 3, 30
_CHECKSUM_ROW_STEP = 32


def is_same_scene(first: Thumbnail, second: Thumbnail, tolerance: float = 1) -> bool:
    """Return whether two thumbnails differ by at most `tolerance` times the limits for reuse."""
    difference = np.subtract(first, second, dtype=np.float32)
    return bool(
        np.abs(difference).max() <= tolerance * _MAX_PIXEL_CHANGE
        and np.abs(average_cells(difference, _GRID_SIZE)).max() <= tolerance * _MAX_CELL_CHANGE
    )


class ResultCache:
    """Holds the last computed result of a source, with the thumbnail of its frame.

    Frames are compared with that frame, not with their predecessor, so slow changes accumulate.
    Only a stable decision is reused: repeating one that flickers would turn it into an event.
    """

    def __init__(self) -> None:
        self._result: Result | None = None
        self._thumbnail: Thumbnail | None = None
        self._time, self._reuse_count = 0.0, 0
        self._missing_agreement_count, self._reuse_limit = _MIN_AGREEMENT_COUNT, 0

    def find_result(self, thumbnail: Thumbnail, time: float) -> Result | None:
        """Return the cached result if it holds for the frame of `thumbnail`, else None."""
        if self._thumbnail is None or not is_same_scene(thumbnail, self._thumbnail):
            self._thumbnail = None
            return None
        if (
            self._reuse_count >= self._reuse_limit
            or not 0 <= time - self._time <= MAX_REUSE_SECONDS
        ):
            return None
        self._reuse_count += 1
        return self._result

    def store_result(self, result: Result, thumbnail: Thumbnail | None, time: float) -> None:
        """Store the result of the frame that `find_result` last missed."""
        previous = result if self._result is None else self._result
        if self._thumbnail is None:
            self._missing_agreement_count = _MIN_AGREEMENT_COUNT
        elif (previous.label, previous.outcome) != (result.label, result.outcome):
            self._missing_agreement_count = _AGREEMENT_COUNT_AFTER_FLICKER
        self._missing_agreement_count -= 1
        # False for NaN, and so for an error.
        margin = abs(result.score - result.threshold)
        has_margin = margin >= _MIN_SCORE_MARGIN * abs(result.score - previous.score)
        is_stable = has_margin and self._missing_agreement_count <= 0
        self._reuse_limit = min(2 * self._reuse_limit or 1, MAX_REUSE_COUNT) if is_stable else 0
        self._result, self._thumbnail, self._time, self._reuse_count = result, thumbnail, time, 0


class FreezeDetector:
    """Detects a source whose frames have been bit-identical for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._change_time = timeout, 0.0
        self._partial_checksum: int | None = None
        self._checksum: int | None = None

    def is_frozen(self, frame: Frame, time: float) -> bool:
        # Checksums, because the application may draw on the frame. A few rows usually suffice.
        partial_checksum = _compute_checksum(frame, _CHECKSUM_ROW_STEP)
        is_suspect = partial_checksum == self._partial_checksum
        # Start with the full checksum only after half of `timeout`: it reads the entire frame.
        is_due = is_suspect and time - self._change_time >= self._timeout / 2
        checksum = _compute_checksum(frame, 1) if is_due else None
        if not is_suspect or self._checksum not in (None, checksum):
            self._change_time, checksum = time, None
        is_confirmed = checksum is not None and checksum == self._checksum
        self._partial_checksum, self._checksum = partial_checksum, checksum
        return is_confirmed and time - self._change_time >= self._timeout


def _compute_checksum(frame: Frame, row_step: int) -> int:
    return zlib.crc32(np.ascontiguousarray(frame.first_plane[::row_step]).data)
