"""Decisions counted by true and predicted class. Sparse, since a model may have 20,000 classes."""

from collections import Counter, defaultdict
from typing import NamedTuple

from lcsdk.evaluation.deployment import Deployment
from lcsdk.evaluation.metrics import UNKNOWN

Confusion = dict[int, Counter[int]]
"""Counts by true class, then by predicted class. -1 is unknown, in both."""


class ClassOutcomes(NamedTuple):
    class_index: int
    correct: int
    misclassified: int
    rejected: int
    unknown_accepted: int
    """The number of unknown images that are accepted as this class."""
    confused_with: int | None
    """The class that its images are most often misclassified as."""

    @property
    def image_count(self) -> int:
        return self.correct + self.misclassified + self.rejected

    @property
    def error_count(self) -> int:
        return self.misclassified + self.rejected + self.unknown_accepted


def count_confusions(deployment: Deployment) -> Confusion:
    """Count the labeled known images and the unknown ones."""
    samples = deployment.samples
    is_counted = (samples.truth != UNKNOWN) | samples.get_group_mask("unknown")
    confusion: Confusion = defaultdict(Counter)
    pairs = samples.truth[is_counted].tolist(), deployment.predicted[is_counted].tolist()
    for truth, predicted in zip(*pairs, strict=True):
        confusion[truth][predicted] += 1
    return dict(confusion)


def list_class_outcomes(confusion: Confusion) -> list[ClassOutcomes]:
    """Return each class that has images or accepts unknown ones, with the most errors first."""
    outcomes = []
    for index in sorted({*confusion, *confusion[UNKNOWN]} - {UNKNOWN}):
        others = Counter(confusion.get(index))
        correct, rejected = others.pop(index, 0), others.pop(UNKNOWN, 0)
        confused_with = max(sorted(others), key=others.__getitem__, default=None)
        outcomes.append(
            ClassOutcomes(
                index, correct, others.total(), rejected, confusion[UNKNOWN][index], confused_with
            )
        )
    return sorted(outcomes, key=lambda entry: -entry.error_count)
