"""ROC and precision-recall curves from one sort, and the metrics that need no class labels."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from lcsdk.array_types import BoolArray, Float64Array, Int64Array
from lcsdk.errors import SettingError

EPSILON = 1e-4  # the paper's, in every precision and F score


@dataclass(frozen=True, eq=False)
class ThresholdSweep:
    """Lowers the threshold through each distinct score, accepting samples as it goes."""

    thresholds: Float64Array
    """In descending order."""
    order: Int64Array
    """The samples that some threshold accepts, in the order in which that happens."""
    known_accepted: Int64Array
    unknown_accepted: Int64Array
    """Both for each threshold."""
    known_count: int
    unknown_count: int

    @classmethod
    def from_scores(
        cls, is_known: BoolArray, scores: Float64Array, rejected: BoolArray
    ) -> "ThresholdSweep":
        """`rejected` samples, and those that score NaN, are unknown at every threshold."""
        order = np.argsort(-scores)[: np.count_nonzero(~np.isnan(scores))]
        sorted_scores = scores[order]
        last_indices = np.flatnonzero(
            np.append(sorted_scores[1:] != sorted_scores[:-1], len(sorted_scores) > 0)
        )
        eligible, sorted_is_known = ~rejected[order], is_known[order]
        known = int(np.count_nonzero(is_known))
        return cls(
            sorted_scores[last_indices],
            order[eligible],
            np.cumsum(eligible & sorted_is_known, dtype=np.int64)[last_indices],
            np.cumsum(eligible & ~sorted_is_known, dtype=np.int64)[last_indices],
            known,
            len(scores) - known,
        )

    @property
    def auroc(self) -> float:
        """The probability that a known sample outranks an unknown one; a tie counts half."""
        known = np.concatenate([[0], self.known_accepted, [self.known_count]]) / self.known_count
        unknown = (
            np.concatenate([[0], self.unknown_accepted, [self.unknown_count]]) / self.unknown_count
        )
        return float(np.diff(unknown) @ (known[1:] + known[:-1]) / 2)

    @property
    def pr_curve(self) -> tuple[Float64Array, Float64Array]:
        """Ascending recall of unknown samples, and the precision at its largest threshold."""
        first_indices = np.flatnonzero(np.diff(self.unknown_accepted, prepend=-1))[::-1]
        precision, recall = self.compute_rejection_curve()
        return recall[first_indices], precision[first_indices]

    @property
    def pr_auc(self) -> float:
        recall, precision = self.pr_curve
        return float(np.diff(recall, prepend=0) @ precision)

    def compute_rejection_curve(self) -> tuple[Float64Array, Float64Array]:
        """Precision and recall of the unknown class at each threshold."""
        true_positives = self.unknown_count - self.unknown_accepted
        return compute_precision_recall(
            true_positives, self.known_count - self.known_accepted, self.unknown_count
        )

    def find_operating_point(self, false_reject: float) -> tuple[float, float]:
        """Return the highest threshold that rejects at most `false_reject` of the known samples,
        and the fraction of unknown samples that it accepts. Both are NaN if no threshold does.
        """
        check_false_reject(false_reject)
        max_rejected_count = math.floor(
            false_reject * self.known_count + 1e-9
        )  # 0.29 * 100 falls short of 29
        index = np.searchsorted(self.known_accepted, self.known_count - max_rejected_count)
        if index == len(self.thresholds):
            return math.nan, math.nan
        return float(self.thresholds[index]), float(
            self.unknown_accepted[index] / self.unknown_count
        )


def check_false_reject(false_reject: float) -> None:
    if not 0 <= false_reject < 1:
        raise SettingError(
            f"false_reject must be from 0 to below 1, such as 0.05; got {false_reject}"
        )


def compute_precision_recall(
    true_positives: Any, false_positives: Any, positive_count: Any
) -> tuple[Float64Array, Float64Array]:
    return true_positives / (
        true_positives + false_positives + EPSILON
    ), true_positives / positive_count


def compute_f_score(precision: Float64Array, recall: Float64Array) -> Float64Array:
    return 2 * precision * recall / (precision + recall + EPSILON)
