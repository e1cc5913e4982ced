"""The paper's open-set metrics: Table 2's counts, Q1, F ACC, C ACC and P-R AUC."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lcsdk.array_types import BoolArray, Float64Array, Int64Array
from lcsdk.errors import InputError, SettingError
from lcsdk.scoring.roc import ThresholdSweep, compute_f_score, compute_precision_recall

UNKNOWN = -1

# Sums of F scores in these integer units are exact, so thresholds that tie stay tied.
_FIXED_POINT_SCALE = 2.0**40


class Outcomes(NamedTuple):
    """Sample counts by outcome at one threshold (the paper's Tables 6 and 7)."""

    correct: int
    """Known, accepted, and classified correctly."""
    incorrect: int
    fooling_accepted: int
    unknown_accepted: int
    known_rejected: int
    fooling_rejected: int
    unknown_rejected: int

    @property
    def f_acc(self) -> float:
        """The fraction of samples correctly accepted or rejected, regardless of their class."""
        correct_count = (
            self.correct + self.incorrect + self.fooling_rejected + self.unknown_rejected
        )
        return correct_count / sum(self)

    @property
    def c_acc(self) -> float:
        """The fraction of accepted known samples with the correct class; NaN if there are none."""
        accepted = self.correct + self.incorrect
        return self.correct / accepted if accepted else math.nan


class Counts(NamedTuple):
    """Table 2's counts for each class in `truth`; the last entry pools unknown and fooling."""

    classes: Int64Array
    tp: Int64Array
    fp: Int64Array
    fn: Int64Array

    @property
    def q1(self) -> float:
        f = compute_f_score(*compute_precision_recall(self.tp, self.fp, self.tp + self.fn))
        return float((f[:-1].mean() + f[-1]) / 2)


@dataclass(frozen=True, eq=False)
class Evaluation:
    q1: float
    threshold: float
    """The given threshold, or else the one that maximizes Q1."""
    f_acc: float
    c_acc: float
    auroc: float
    pr_auc: float
    """With unknown as the positive class."""
    unknown_accepted: float
    """The fraction accepted at `false_reject`, not at `threshold`; NaN if that is unreachable."""
    outcomes: Outcomes
    counts: Counts = field(repr=False)
    sweep: ThresholdSweep = field(repr=False)


def evaluate(
    truth: ArrayLike,
    predicted: ArrayLike,
    scores: ArrayLike,
    threshold: float | None = None,
    *,
    false_reject: float = 0.05,
    fooling: ArrayLike | None = None,
) -> Evaluation:
    """Compute the metrics of a method that accepts `predicted` when `score >= threshold`.

    Args:
        truth: (N,) class indices, with -1 for unknown samples.
        predicted: (N,) class indices. -1 is rejected at every threshold. A class that does not
            occur in `truth` is a false negative, but no class's false positive.
        scores: (N,) scores; higher means more known. NaN is rejected at every threshold.
        threshold: If None, the one that maximizes Q1 on these samples, as in the paper. That
            overestimates the Q1 of a threshold fixed in advance.
        false_reject: The false-reject rate at which `unknown_accepted` is measured.
        fooling: (N,) mask of the unknown samples to count separately, as fooling images.

    Returns:
        The metrics at the threshold, and the sweep over all thresholds.

    Raises:
        lcsdk.Error: An array is malformed, `truth` lacks known or unknown samples, or `threshold`
            or `false_reject` is invalid.
    """
    true_classes, predictions, values, is_fooling = _validate_arrays(
        truth, predicted, scores, fooling
    )
    if threshold is not None and (not isinstance(threshold, Real) or math.isnan(threshold)):
        raise SettingError(f"threshold must be a number or None; got {threshold!r}")
    is_known, is_rejected = true_classes != UNKNOWN, predictions == UNKNOWN
    classes, class_sizes = np.unique(true_classes[is_known], return_counts=True)
    # Each prediction's index in `classes`; len(classes) represents any other class.
    class_indices = np.searchsorted(classes, predictions)
    class_indices[np.append(classes, UNKNOWN)[class_indices] != predictions] = len(classes)
    is_correct = is_known & (predictions == true_classes)

    sweep = ThresholdSweep.from_scores(is_known, values, is_rejected)
    if threshold is None:
        threshold = _find_best_threshold(sweep, class_indices, is_correct, class_sizes)
    accepted = (values >= threshold) & ~is_rejected
    is_unknown = ~is_known & ~is_fooling
    accepted_groups = is_correct, is_known & ~is_correct, is_fooling, is_unknown
    outcomes = Outcomes(
        *(int(np.count_nonzero(group & accepted)) for group in accepted_groups),
        *(int(np.count_nonzero(group & ~accepted)) for group in (is_known, is_fooling, is_unknown)),
    )
    tp, fp = (
        np.bincount(class_indices[accepted & k], minlength=len(classes) + 1)
        for k in (is_correct, ~is_correct)
    )
    tp[-1], fp[-1] = outcomes.fooling_rejected + outcomes.unknown_rejected, outcomes.known_rejected
    counts = Counts(
        np.append(classes, UNKNOWN), tp, fp, np.append(class_sizes, sweep.unknown_count) - tp
    )
    return Evaluation(
        counts.q1,
        float(threshold),
        outcomes.f_acc,
        outcomes.c_acc,
        sweep.auroc,
        sweep.pr_auc,
        sweep.find_operating_point(false_reject)[1],
        outcomes,
        counts,
        sweep,
    )


def _find_best_threshold(
    sweep: ThresholdSweep, class_indices: Int64Array, is_correct: BoolArray, class_sizes: Int64Array
) -> float:
    """Accepting one more sample changes one class's F, so Q1 is a running sum of such changes."""
    if not len(sweep.thresholds):
        return math.inf
    class_indices, is_correct = class_indices[sweep.order], is_correct[sweep.order]
    # With 16-bit keys NumPy groups in linear time.
    grouped = class_indices.astype(np.min_scalar_type(len(class_sizes))).argsort(kind="stable")
    class_indices, is_correct = class_indices[grouped], is_correct[grouped]
    prediction_counts = np.bincount(class_indices, minlength=len(class_sizes) + 1)
    start = (prediction_counts.cumsum() - prediction_counts)[class_indices]
    accepted_counts = np.arange(1, len(class_indices) + 1) - start
    correct_totals = np.append(0, is_correct.cumsum())
    tp = correct_totals[1:] - correct_totals[start]
    f = compute_f_score(
        *compute_precision_recall(
            tp, accepted_counts - tp, np.append(class_sizes, 1)[class_indices]
        )
    )

    units = np.rint(f * _FIXED_POINT_SCALE).astype(np.int64)
    changes = np.empty_like(units)
    changes[grouped] = np.where(accepted_counts == 1, units, np.diff(units, prepend=0))
    totals = np.append(0, changes.cumsum())[sweep.known_accepted + sweep.unknown_accepted]
    twice_q1 = totals / _FIXED_POINT_SCALE / len(class_sizes) + compute_f_score(
        *sweep.compute_rejection_curve()
    )
    return float(sweep.thresholds[twice_q1.argmax()])  # a tie gives the largest threshold


def _validate_arrays(
    truth: ArrayLike, predicted: ArrayLike, scores: ArrayLike, fooling: ArrayLike | None
) -> tuple[Int64Array, Int64Array, Float64Array, BoolArray]:
    true_classes, predictions = (
        _convert_class_indices(truth, "truth"),
        _convert_class_indices(predicted, "predicted"),
    )
    values = _convert_vector(scores, "scores").astype(np.float64)
    is_fooling = (
        np.zeros(len(true_classes), bool)
        if fooling is None
        else _convert_vector(fooling, "fooling") != 0
    )
    lengths = {"truth": len(true_classes), "predicted": len(predictions), "scores": len(values)}
    lengths |= {} if fooling is None else {"fooling": len(is_fooling)}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the arrays must have equal lengths; got {lengths}")
    is_unknown = true_classes == UNKNOWN
    if is_unknown.all() or not is_unknown.any():
        raise InputError(
            "truth must hold both known samples (a class index) and unknown ones (-1); "
            f"got {np.count_nonzero(~is_unknown)} known and {np.count_nonzero(is_unknown)} unknown"
        )
    if (is_fooling & ~is_unknown).any():
        raise InputError("fooling must flag only samples whose truth is -1")
    return true_classes, predictions, values, is_fooling


def _convert_vector(values: ArrayLike, name: str) -> NDArray[Any]:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be numbers of shape (N,); got {array.dtype} of shape {array.shape}"
        )
    return array


def _convert_class_indices(values: ArrayLike, name: str) -> Int64Array:
    array = _convert_vector(values, name)
    with np.errstate(invalid="ignore"):
        indices = array.astype(np.int64)
    if len(invalid_values := array[(indices != array) | (indices < UNKNOWN)]):
        raise InputError(
            f"{name} must hold class indices, or -1 for unknown; got {invalid_values[0]}"
        )
    return indices
