"""A threshold with a distribution-free guarantee on the false-reject rate."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lcsdk.errors import InputError, SettingError


def find_threshold(
    known_scores: ArrayLike,
    false_reject: float = 0.05,
    confidence: float = 0.95,
    *,
    scene_count: int | None = None,
) -> float:
    """Find the highest threshold that rejects at most `false_reject` of future known images.

    That holds with probability `confidence`, if the scores are of images drawn independently from
    the deployment and used for no other choice.

    Args:
        known_scores: The (N,) scores of known images.
        false_reject: The maximum false-reject rate, between 0 and 1.
        confidence: The probability that the bound holds, between 0 and 1.
        scene_count: The number of independent scenes, if fewer than N. It lowers the threshold.

    Returns:
        One of `known_scores`.

    Raises:
        InputError: The scores are too few, not finite or not one-dimensional.
        SettingError: `false_reject` or `confidence` is out of range.
    """
    try:
        scores = np.asarray(known_scores, np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"known_scores must be numbers: {error}") from error
    if scores.ndim != 1:
        raise InputError(f"known_scores must have the shape (N,); got {scores.shape}")
    if non_finite_count := np.count_nonzero(~np.isfinite(scores)):
        raise InputError(
            f"{non_finite_count} of the {len(scores)} known scores are NaN or infinite"
        )
    min_count = get_min_sample_count(false_reject, confidence)
    count = len(scores) if scene_count is None else min(scene_count, len(scores))
    if count < min_count:
        raise InputError(
            f"rejecting at most {false_reject * 100:g}% at {confidence * 100:g}% confidence "
            f"needs the scores of at least {min_count} known images; got {count}"
        )
    rank = _compute_rank(count, false_reject, confidence)
    return float(np.partition(scores, rank - 1)[rank - 1])


def get_min_sample_count(false_reject: float, confidence: float) -> int:
    """Return the sample count at which the lowest score gives the guarantee."""
    for name, fraction in ("false_reject", false_reject), ("confidence", confidence):
        if not 0 < fraction < 1:
            raise SettingError(
                f"{name} must lie between 0 and 1, such as 0.05 for 5%; got {fraction}"
            )
    return math.ceil(math.log1p(-confidence) / math.log1p(-false_reject))


def _compute_rank(count: int, false_reject: float, confidence: float) -> int:
    """Return the largest k with P(Binomial(count, false_reject) >= k) >= confidence."""
    k = np.arange(1, count)
    steps = np.log((count - k + 1) / k) + math.log(false_reject / (1 - false_reject))
    log_mass = count * math.log1p(-false_reject) + np.concatenate([[0], np.cumsum(steps)])
    cumulative_mass = np.cumsum(np.exp(log_mass))
    return max(1, int(np.searchsorted(cumulative_mass, 1 - confidence, side="right")))
