"""The prediction for one image."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NoReturn

from lcsdk.array_types import Float32Array

Outcome = Literal["known", "unknown", "background", "error"]
DriftCause = Literal["dimming", "defocus", "color_cast"]

_NON_FINITE_ERROR = "the model gave non-finite logits (NaN or infinity)"


@dataclass(frozen=True)
class DriftReport:
    """A change of the camera or the lighting, found by `DriftMonitor`."""

    cause: DriftCause
    message: str
    ratio: float
    """The changed statistic, as a multiple of the baseline's."""
    reject_rate: float
    """The fraction of the recent frames that were unknown."""
    p_value: float | None
    """Their median `Result.p_value`, which is about 0.5 for frames like the calibration's."""


@dataclass(frozen=True)
class Result:
    """One prediction. If `error` is set, `known` is False and `score` is NaN."""

    known: bool
    closest: str | None
    """The label with the highest logit, known or not. None only with an error."""
    index: int | None
    score: float
    threshold: float
    error: str | None = None
    blank: bool = False
    """The image is almost uniform, as with a covered lens, and is unknown at any score."""
    frame: int | None = None
    """In a stream, the frame index from 0. Dropped frames are counted."""
    time: float | None = None
    """In a stream, seconds into a recording; for any other source, the Unix time of arrival."""
    background: bool = False
    """The image shows a trained model's empty scene. Then `known` and `blank` are False."""
    p_value: float | None = None
    """The fraction of the known calibration images that scored no higher. None with an error, or
    if the model does not store their scores."""
    top_k: tuple[tuple[str, float], ...] | None = None
    """If requested, the labels with the highest logits and those logits, in descending order."""
    source: str | None = field(default=None, compare=False)
    """In a stream, the name of the source."""
    reused: bool = False
    """In a stream, the scene was static, so the previous result was repeated without inference."""
    drift: DriftReport | None = None
    """In a stream, the report of a drift alarm that began with this frame."""
    image_statistics: Float32Array | None = field(default=None, repr=False, compare=False)
    """The input of `DriftMonitor`, if one needs it."""

    @classmethod
    def from_error(cls, reason: str, threshold: float = math.nan) -> "Result":
        return cls(False, None, None, math.nan, threshold, reason)

    @property
    def label(self) -> str | None:
        """The class's name, or None when the image is not known."""
        return self.closest if self.known else None

    @property
    def outcome(self) -> Outcome:
        if self.error is not None:
            return "error"
        return "known" if self.known else "background" if self.background else "unknown"

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and `label` as strict JSON values: a non-finite number becomes None."""
        record = {"label": self.label, **asdict(self)}
        del record["image_statistics"]
        for key in "score", "threshold":
            record[key] = record[key] if math.isfinite(record[key]) else None
        return record

    def __bool__(self) -> NoReturn:
        raise TypeError("a Result is neither true nor false: test result.known")


def create_results(
    decisions: Iterable[tuple[int, float, bool, bool]],
    labels: Sequence[str],
    threshold: float,
    background_index: int,
    known_scores: Sequence[float],
) -> list[Result]:
    """Convert rows of (index, score, known, blank). `known_scores` is ascending, or empty."""
    results = []
    # A frozen `__init__` makes a call per field, which is slow beside a GPU's time per image.
    # Fields that are not set here read their defaults from the class.
    for index, score, known, blank in decisions:
        if math.isnan(score):
            results.append(Result.from_error(_NON_FINITE_ERROR, threshold))
            continue
        result = object.__new__(Result)
        fields = result.__dict__
        fields["known"], fields["closest"], fields["index"] = known, labels[index], index
        fields["score"], fields["threshold"] = score, threshold
        if blank:
            fields["blank"] = True
        if index == background_index and score >= threshold:
            fields["background"] = True
        if known_scores:
            fields["p_value"] = bisect_right(known_scores, score) / len(known_scores)
        results.append(result)
    return results
