"""Detects changes of the camera or the lighting that void a calibration.

The reject rate cannot: a run of unknown objects raises it, and a color cast may not. So recent
image statistics are compared with a baseline, in one of two ways. A frame that shows a scene of the
baseline is compared with that scene, within a small margin. Any other frame is compared with the
baseline's distribution, within a margin that allows for different content.
"""

import weakref
from collections import deque
from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float32Array
from lcsdk.images.statistics import GRID_SIZE, GRID_START
from lcsdk.models.model import Model
from lcsdk.result import DriftCause, DriftReport, Result

# Prime, so that the samples of a repeating sequence of frames differ.
_FRAMES_PER_SAMPLE = 3
_WINDOW_SAMPLE_COUNT, _SAMPLES_PER_CHECK = 80, 5
_BASELINE_SAMPLE_COUNT = 33
# The fractions of the compared samples beyond their margin that raise an alarm, and that end it.
_ALARM_FRACTION, _RECOVERY_FRACTION = 0.8, 0.2
_MIN_SCENE_CORRELATION = 0.8
# With this many samples of baseline scenes in the window, the other samples are ignored.
_MIN_MATCH_COUNT = 30

# Margins for the statistics before `GRID_START`, as natural logarithms.
_SAME_SCENE_MARGINS = np.array([0.25, 0.25, 0.15, 0.12])
# The margin for other scenes: the first term, and the second over the root of the scene count.
_BASE_MARGINS = np.array([0.2, 0.2, 0.08, 0.08])
_SINGLE_SCENE_MARGINS = np.array([0.4, 0.45, 0.65, 0.45])
# Added in proportion to the reject rate, likewise: an unknown object can have any color.
_REJECTED_MARGINS = np.array([0, 0, 0.2, 0.15])
_REJECTED_SINGLE_SCENE_MARGINS = np.array([0.3, 0.2, 1.0, 0.8])

# The cause and description of each alarm, by statistic and direction, in order of priority.
_ALARMS: dict[tuple[int, int], tuple[DriftCause, str]] = {
    (0, -1): ("dimming", "brightness"),
    (1, -1): ("defocus", "sharpness"),
    (2, 1): ("color_cast", "the ratio of red to blue"),
    (2, -1): ("color_cast", "the ratio of red to blue"),
    (3, 1): ("color_cast", "the ratio of green to magenta"),
    (3, -1): ("color_cast", "the ratio of green to magenta"),
}

monitored_graph_ids: list[int] = []
"""`id(model.graph)` for each `DriftMonitor(model)`. Other models compute no image statistics."""


class _Sample(NamedTuple):
    statistics: Float32Array
    is_rejected: bool
    p_value: float | None


class DriftMonitor:
    """Reports defocus, dimming and color casts in the results of one camera.

    While a monitor exists, the model's recognizer adds image statistics to each result.

    Args:
        model: `Recognizer.model`. If it has no image statistics from `calibrate` or `train`, the
            first 100 frames are the baseline.
    """

    _baseline: "_Baseline | None"
    _skip_count: int
    _sample_count: int

    def __init__(self, model: Model) -> None:
        self._reset(model.image_statistics)
        self._graph = model.graph  # keeps its id unique
        monitored_graph_ids.append(id(model.graph))
        weakref.finalize(self, monitored_graph_ids.remove, id(model.graph))

    @classmethod
    def from_baseline(cls, baseline: Float32Array | None) -> "DriftMonitor":
        """Return a monitor for a caller that computes `Result.image_statistics` itself."""
        monitor = cls.__new__(cls)
        monitor._reset(baseline)
        return monitor

    @property
    def causes(self) -> tuple[DriftCause, ...]:
        """The causes that have been reported and still hold."""
        return tuple(self._alarms)

    @property
    def needs_sample(self) -> bool:
        """Whether the next result's `image_statistics` will be read."""
        return self._skip_count == 0

    def add_result(self, result: Result) -> DriftReport | None:
        """Process the result of the camera's next frame.

        Args:
            result: From a stream, or from a recognizer call made while this monitor exists.

        Returns:
            A report when a change is first detected, else None. A cause is reported again only
            after the camera has recovered from it.
        """
        if self._skip_count:
            self._skip_count -= 1
            return None
        if result.image_statistics is None or result.error is not None:
            return None
        self._skip_count = _FRAMES_PER_SAMPLE - 1
        if self._baseline is None:
            if not result.blank:
                self._first_rows.append(result.image_statistics)
            if len(self._first_rows) == _BASELINE_SAMPLE_COUNT:
                self._baseline = _Baseline(np.array(self._first_rows))
            return None
        is_rejected = not (result.known or result.background)
        self._window.append(_Sample(result.image_statistics, is_rejected, result.p_value))
        self._sample_count += 1
        if self._sample_count < _WINDOW_SAMPLE_COUNT or self._sample_count % _SAMPLES_PER_CHECK:
            return None
        return self._check_window(self._baseline)

    def _reset(self, baseline: Float32Array | None) -> None:
        self._baseline = None if baseline is None else _Baseline(baseline)
        self._first_rows: list[Float32Array] = []
        self._window: deque[_Sample] = deque(maxlen=_WINDOW_SAMPLE_COUNT)
        self._skip_count = self._sample_count = 0
        self._alarms: dict[DriftCause, tuple[int, int]] = {}

    def _check_window(self, baseline: "_Baseline") -> DriftReport | None:
        rows, rejected, p_values = zip(*self._window, strict=True)
        reject_rate = sum(rejected) / len(rejected)
        shifts, lower, upper = baseline.compare_rows(np.array(rows), reject_rate)
        fractions = {-1: (shifts < lower).mean(axis=0), 1: (shifts > upper).mean(axis=0)}
        self._alarms = {
            cause: (column, sign)
            for cause, (column, sign) in self._alarms.items()
            if fractions[sign][column] > _RECOVERY_FRACTION
        }
        for (column, sign), (cause, subject) in _ALARMS.items():
            if cause not in self._alarms and fractions[sign][column] >= _ALARM_FRACTION:
                self._alarms[cause] = column, sign
                ratio = float(np.exp(np.median(shifts[:, column])))
                message = f"{cause.replace('_', ' ')}: {subject} is {ratio:.0%} of the baseline's"
                p_value = None if None in p_values else float(np.median(p_values))
                return DriftReport(cause, message, ratio, reject_rate, p_value)
            if "dimming" in self._alarms:
                break  # the other statistics of a dark frame are those of its noise
        return None


class _Baseline:
    def __init__(self, rows: Float32Array) -> None:
        self._rows, self._signatures = rows, _compute_signatures(rows)
        self._scene_count = _count_scenes(self._signatures)
        quartiles = np.quantile(rows[:, :GRID_START], [0.25, 0.5, 0.75], axis=0)
        self._median = quartiles[1]
        self._lower_quartile, self._upper_quartile = quartiles[[0, 2]] - self._median

    def compare_rows(
        self, rows: Float32Array, reject_rate: float
    ) -> tuple[Float32Array, Float32Array, Float32Array]:
        """Return the shifts of `rows` from the baseline, and the limits of a normal shift."""
        signatures = _compute_signatures(rows)
        correlations = np.einsum("ik,jk->ij", signatures, self._signatures)
        is_match = correlations.max(axis=1) >= _MIN_SCENE_CORRELATION
        if is_match.sum() >= _MIN_MATCH_COUNT:
            matches = self._rows[correlations[is_match].argmax(axis=1)]
            shifts = _compare_same_scenes(rows[is_match], matches)
            return shifts, -_SAME_SCENE_MARGINS, _SAME_SCENE_MARGINS
        weight = min(self._scene_count, _count_scenes(signatures)) ** -0.5
        margins = _BASE_MARGINS + weight * _SINGLE_SCENE_MARGINS
        margins += reject_rate * (_REJECTED_MARGINS + weight * _REJECTED_SINGLE_SCENE_MARGINS)
        return (
            rows[:, :GRID_START] - self._median,
            np.minimum(-margins, self._lower_quartile),
            np.maximum(margins, self._upper_quartile),
        )


def _get_grids(rows: Float32Array) -> Float32Array:
    return rows[:, GRID_START:].reshape(len(rows), 3, GRID_SIZE**2)


def _compute_signatures(rows: Float32Array) -> Float32Array:
    """Return unit vectors that identify a scene at any gain, color balance or focus."""
    luma = np.exp(_get_grids(rows)).sum(axis=1).reshape(-1, GRID_SIZE, GRID_SIZE)
    # Differences, because unrelated scenes often share a gradient or a bright center.
    differences = np.hstack([np.diff(luma, axis=axis).reshape(len(rows), -1) for axis in (1, 2)])
    return np.asarray(differences / (np.linalg.norm(differences, axis=1, keepdims=True) + 1e-3))


def _count_scenes(signatures: Float32Array) -> int:
    """Count the signatures that match no earlier one. Uniform frames are all one scene."""
    is_match = np.einsum("ik,jk->ij", signatures, signatures) >= _MIN_SCENE_CORRELATION
    return max(1, int((is_match.diagonal() & ~np.tril(is_match, -1).any(axis=1)).sum()))


def _compare_same_scenes(rows: Float32Array, matches: Float32Array) -> Float32Array:
    """Return the shifts of the statistics. An object cannot move a median over the cells."""
    shifts = (rows - matches)[:, :GRID_START]
    grids, matched_grids = _get_grids(rows), _get_grids(matches)
    shifts[:, 0] = np.median(grids.max(axis=1) - matched_grids.max(axis=1), axis=1)
    red, green, blue = np.median(grids - matched_grids, axis=2).T
    # A cast shifts the edges and the cells alike: take the part on which they agree.
    cell_shifts = np.stack([red - blue, green - (red + blue) / 2], axis=1)
    shifts[:, 2:] = shifts[:, 2:].clip(np.minimum(cell_shifts, 0), np.maximum(cell_shifts, 0))
    return shifts
