"""The split of known images into a tuning set and a held-out set for the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from lcsdk.errors import InputError
from lcsdk.scoring.threshold import get_min_sample_count

Item = TypeVar("Item")

MIN_TUNING_COUNT = 30
MIN_INT8_TUNING_COUNT = 96
_MAX_TUNING_COUNT = 300
_TUNING_FRACTION = 0.35
_MAX_RANGE_COUNT = 64


@dataclass(frozen=True)
class Split(Generic[Item]):
    tuning: list[Item]
    """For every choice: recipe, score, statistics and precision."""
    held_out: list[Item]
    """Used only for the threshold, as its guarantee requires."""
    range_sample_count: int
    """The number of leading tuning samples that set the int8 ranges (the rest verify it), or 0."""


def split_samples(
    samples: Sequence[Item], false_reject: float, confidence: float, tune: bool
) -> Split[Item]:
    """Split at random, without stratification: each part must be an unbiased sample.

    If `tune` is False, no tuning set is required, so a small dataset is held out entirely.
    """
    min_count = get_min_sample_count(false_reject, confidence)
    surplus_count = len(samples) - min_count
    if surplus_count < (MIN_TUNING_COUNT if tune else 0):
        tuning_clause = f", and {MIN_TUNING_COUNT} more to choose a score" if tune else ""
        raise InputError(
            f"{len(samples)} distinct known images are too few: rejecting at most "
            f"{false_reject * 100:g}% at {confidence * 100:g}% confidence needs {min_count} for "
            f"the threshold alone{tuning_clause}. {min_count + 41} is enough with a given recipe "
            f"in float, and {max(300, min_count + 100)} for every step. A higher false_reject "
            "(--false-reject) needs fewer, and so does giving the score (--score exp). Images of "
            "one scene count once: add more scenes, not more frames of the same ones"
        )
    count = min(
        surplus_count,
        _MAX_TUNING_COUNT,
        max(MIN_TUNING_COUNT, round(_TUNING_FRACTION * len(samples))),
    )
    if count < (MIN_TUNING_COUNT if tune else MIN_INT8_TUNING_COUNT):
        count = 0
    shuffled = [samples[n] for n in np.random.default_rng(0).permutation(len(samples))]
    range_count = min(count // 3, _MAX_RANGE_COUNT) if count >= MIN_INT8_TUNING_COUNT else 0
    return Split(shuffled[:count], shuffled[count:], range_count)
