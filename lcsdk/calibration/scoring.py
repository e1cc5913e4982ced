"""Fits, compares and thresholds the scores on an engine's outputs."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from lcsdk.array_types import Float64Array
from lcsdk.backends.base import Outputs
from lcsdk.graph.definition import Head
from lcsdk.models.model import Calibration
from lcsdk.scoring.decision import LOGIT_SCORES, MAX_SCORE, cognizance
from lcsdk.scoring.feature_statistics import Statistics
from lcsdk.scoring.roc import ThresholdSweep
from lcsdk.scoring.threshold import find_threshold, get_min_sample_count

# With more classes, the stored neighbours cannot cover each of them.
_MAX_CLASSES_FOR_NEAREST = 100
# Other runtimes hold a score in float32. It must take at least this many steps from the threshold
# to the median of the known images.
_MIN_FLOAT_STEPS = 1000


def fit_statistics(known: Outputs, head: Head | None, neighbours: bool) -> Statistics | None:
    if head is None or len(known.logits) < 2:
        return None
    statistics = Statistics.fit(known.logits, known.features, *head)
    return statistics if neighbours else replace(statistics, neighbours=None)


def list_available_scores(
    statistics: Statistics | None, requested_score: str | None
) -> tuple[str, ...]:
    scores = LOGIT_SCORES + (statistics.scores if statistics else ())
    return (*scores, MAX_SCORE) if requested_score == MAX_SCORE else scores


def compute_scores(outputs: Outputs, score: str, statistics: Statistics | None) -> Float64Array:
    return cognizance(outputs.logits, score, features=outputs.features, statistics=statistics)


def compute_auroc(known: Float64Array, unknown: Float64Array) -> float:
    scores = np.concatenate([known, unknown])
    return ThresholdSweep.from_scores(
        np.arange(len(scores)) < len(known), scores, np.zeros(len(scores), bool)
    ).auroc


def rank_scores(
    known: Outputs,
    unknown: Outputs,
    head: Head | None,
    false_reject: float,
    requested_score: str | None,
) -> dict[str, float]:
    """Return the AUROC of each usable score, best first.

    Two-fold cross-validation, since an image is its own nearest neighbor. Synthetic unknowns keep
    the order of their originals, and so stay in the same fold.
    """
    has_few_classes = known.logits.shape[1] <= _MAX_CLASSES_FOR_NEAREST
    folds: dict[str, list[float]] = {}
    saturated = set()
    for fold in 0, 1:
        fit_rows, test_rows = slice(fold, None, 2), slice(1 - fold, None, 2)
        statistics = fit_statistics(
            known.select_rows(fit_rows), head, has_few_classes or requested_score == "nearest"
        )
        for score in list_available_scores(statistics, requested_score):
            known_scores, unknown_scores = (
                compute_scores(o.select_rows(test_rows), score, statistics)
                for o in (known, unknown)
            )
            folds.setdefault(score, []).append(compute_auroc(known_scores, unknown_scores))
            if is_saturated(known_scores, false_reject) and score != requested_score:
                saturated.add(score)
    usable = {s: float(np.mean(aurocs)) for s, aurocs in folds.items() if s not in saturated}
    ranked = sorted(usable.items(), key=lambda entry: -entry[1])
    return dict(ranked or [("exp", float(np.mean(folds["exp"])))])


def select_score(ranking: Mapping[str, float], sample_count: int, is_synthetic: bool) -> str:
    """Return the best score of `ranking`, unless its lead is within the sampling error.

    "nearest" must lead by two standard errors: images captured together are more similar than new
    ones will be, which inflates its AUROC. If the unknown images are synthetic, a score must lead
    "blend" by one, since scores that tie on those can differ by several points on real ones.
    """

    def is_tied(score: str, other_score: str, standard_error_count: int) -> bool:
        auroc = ranking[other_score]
        standard_error = math.sqrt(auroc * (1 - auroc) / sample_count)
        return ranking[score] - auroc <= standard_error_count * standard_error

    best, *others = ranking
    if best == "nearest" and others and is_tied(best, others[0], 2):
        best = others[0]
    if is_synthetic and "blend" in ranking and is_tied(best, "blend", 1):
        return "blend"
    return best


def is_saturated(known: Float64Array, false_reject: float) -> bool:
    low, median = np.quantile(known, [min(false_reject, 0.25), 0.5])
    step = np.finfo(np.float32).eps * max(abs(low), abs(median))
    return not median - low > _MIN_FLOAT_STEPS * step


def compute_thresholds(
    score: str,
    other_scores: Iterable[str],
    statistics: Statistics | None,
    held_out: Outputs,
    false_reject: float,
    confidence: float,
    scene_count: int,
) -> Calibration:
    """Compute the threshold of `score` and of each of `other_scores`."""
    # With too few scenes for the guarantee, the lowest score is the best estimate.
    scene_count = max(scene_count, get_min_sample_count(false_reject, confidence))
    thresholds = {
        name: find_threshold(
            compute_scores(held_out, name, statistics),
            false_reject,
            confidence,
            scene_count=scene_count,
        )
        for name in list_available_scores(statistics, score)
        if name == score or name in other_scores
    }
    known_scores = np.sort(compute_scores(held_out, score, statistics))
    return Calibration(score, thresholds, statistics, known_scores=tuple(known_scores.tolist()))
