"""The paper's experiments, computed from each method's predictions for one set of samples."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk.array_types import BoolArray
from lcsdk.evaluation.methods import PLAIN, Predictions
from lcsdk.evaluation.metrics import UNKNOWN, Evaluation, Outcomes, evaluate
from lcsdk.evaluation.samples import Samples
from lcsdk.scoring.roc import ThresholdSweep

COMFORT_RATIOS = {"I": 0.625, "II": 0.5, "III": 0.333, "IV": 0.288}
FOOLING_FRACTION = 0.3  # of the known images, as in the paper

_MIN_KNOWN_COUNT = 4
_MAX_DRAW_COUNT = 20
# Draws are repeated until about this many known samples have been drawn in all.
_TARGET_SAMPLE_COUNT = 20_000


class MethodSummary(NamedTuple):
    """One method's metrics on all known and unknown images. The last four need labels, else NaN."""

    auroc: float
    pr_auc: float
    unknown_accepted: float
    """The fraction of unknown images accepted at the false-reject rate."""
    q1: float = math.nan
    threshold: float = math.nan
    f_acc: float = math.nan
    c_acc: float = math.nan


class CaseMetrics(NamedTuple):
    """One method's metrics in one case, at the threshold that maximizes Q1; means over draws."""

    q1: float
    q1_correct_only: float
    """Q1 without the known images that the plain classifier misclassifies (Table 9)."""
    f_acc: float
    c_acc: float
    outcomes: dict[str, float]


class ComfortCase(NamedTuple):
    name: str
    comfort: float
    known: int
    unknown: int
    fooling: int
    draws: int
    methods: dict[str, CaseMetrics]


def compute_sweep(
    predictions: Predictions, negative: BoolArray, positive: BoolArray
) -> ThresholdSweep:
    """Sweep the threshold: `negative` samples should be accepted, `positive` ones rejected."""
    rows = np.flatnonzero(negative | positive)
    return ThresholdSweep.from_scores(
        negative[rows], predictions.scores[rows], predictions.predicted[rows] == UNKNOWN
    )


def summarize_method(
    samples: Samples, name: str, predictions: Predictions, false_reject: float
) -> MethodSummary:
    sweep = compute_sweep(
        predictions, samples.get_group_mask("known"), samples.get_group_mask("unknown")
    )
    pr_auc = math.nan if name == PLAIN else sweep.pr_auc  # it has no curve
    summary = MethodSummary(sweep.auroc, pr_auc, sweep.find_operating_point(false_reject)[1])
    if not samples.is_labeled:
        return summary
    metrics = _evaluate_rows(
        samples, predictions, np.flatnonzero(samples.get_group_mask("known", "unknown"))
    )
    threshold = math.nan if name == PLAIN else metrics.threshold
    return summary._replace(
        q1=metrics.q1, threshold=threshold, f_acc=metrics.f_acc, c_acc=metrics.c_acc
    )


def run_comfort_cases(
    samples: Samples, methods: Mapping[str, Predictions], random: np.random.Generator
) -> list[ComfortCase]:
    """Compute Tables 4 and 6 to 9: fixed known and fooling images, with increasing unknown ones.

    The known count is the largest that the lowest ratio allows. All methods use the same draws.
    """
    pools = [
        np.flatnonzero(samples.get_group_mask(group)) for group in ("known", "unknown", "fooling")
    ]
    max_known, max_unknown, max_fooling = map(len, pools)
    others_per_known = 1 / min(COMFORT_RATIOS.values()) - 1
    limits = (
        max_unknown / (others_per_known - FOOLING_FRACTION),
        (max_unknown + max_fooling) / others_per_known,
    )
    known_count = int(min(max_known, *limits))
    if known_count < _MIN_KNOWN_COUNT:
        return []
    fooling_count = min(max_fooling, round(known_count * FOOLING_FRACTION))
    draw_count = min(_MAX_DRAW_COUNT, math.ceil(_TARGET_SAMPLE_COUNT / known_count))
    permutations = [[random.permutation(pool) for pool in pools] for _ in range(draw_count)]
    correct = samples.correct

    cases = []
    for name, ratio in COMFORT_RATIOS.items():
        unknown_count = min(max_unknown, round(known_count / ratio) - known_count - fooling_count)
        draws = [
            np.concatenate([k[:known_count], u[:unknown_count], f[:fooling_count]])
            for k, u, f in permutations
        ]
        means = {
            m: _compute_mean_metrics(samples, predictions, draws, correct)
            for m, predictions in methods.items()
        }
        comfort = known_count / (known_count + unknown_count + fooling_count)
        cases.append(
            ComfortCase(name, comfort, known_count, unknown_count, fooling_count, draw_count, means)
        )
    return cases


def evaluate_attack_detection(
    samples: Samples, methods: Mapping[str, Predictions]
) -> dict[tuple[str, str], dict[str, ThresholdSweep]]:
    """Compute Table 10, keyed by attack group and by known subset ("all" or "correct")."""
    known_masks = {"all": samples.get_group_mask("known"), "correct": samples.correct}
    return {
        (group, kind): {
            name: compute_sweep(predictions, known, samples.get_group_mask(group))
            for name, predictions in methods.items()
            if name != PLAIN
        }
        for group in ("adversarial", "fooling")
        for kind, known in known_masks.items()
        if known.any() and samples.get_group_mask(group).any()
    }


def _evaluate_rows(samples: Samples, predictions: Predictions, rows: NDArray[Any]) -> Evaluation:
    predicted, scores = (column[rows] for column in predictions)
    return evaluate(
        samples.truth[rows], predicted, scores, fooling=samples.group[rows] == "fooling"
    )


def _compute_mean_metrics(
    samples: Samples, predictions: Predictions, draws: list[NDArray[Any]], correct: BoolArray
) -> CaseMetrics:
    evaluations = [_evaluate_rows(samples, predictions, rows) for rows in draws]
    correct_only_q1s = [
        _evaluate_rows(
            samples, predictions, rows[correct[rows] | (samples.truth[rows] == UNKNOWN)]
        ).q1
        for rows in draws
        if correct[rows].any()
    ]
    q1, f_acc, c_acc, *outcomes = np.mean(
        [(metrics.q1, metrics.f_acc, metrics.c_acc, *metrics.outcomes) for metrics in evaluations],
        axis=0,
    ).tolist()
    q1_correct_only = float(np.mean(correct_only_q1s)) if correct_only_q1s else math.nan
    return CaseMetrics(
        q1, q1_correct_only, f_acc, c_acc, dict(zip(Outcomes._fields, outcomes, strict=True))
    )
