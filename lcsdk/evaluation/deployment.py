"""The recognizer's decisions and error rates as deployed, with its own score and threshold."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lcsdk.array_types import BoolArray, Float64Array, Int64Array
from lcsdk.backends.reduced_decoding import apply_rule
from lcsdk.evaluation.metrics import UNKNOWN, evaluate
from lcsdk.evaluation.samples import GROUPS, Samples
from lcsdk.models.model import Rule
from lcsdk.scoring.roc import ThresholdSweep

_Z_95 = 1.959964  # the 97.5% quantile of the standard normal distribution


class Proportion(NamedTuple):
    event_count: int
    total_count: int

    @classmethod
    def from_mask(cls, mask: BoolArray) -> "Proportion":
        return cls(int(np.count_nonzero(mask)), len(mask))

    @property
    def rate(self) -> float:
        return self.event_count / self.total_count

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson score interval."""
        center = self.event_count + _Z_95**2 / 2
        radius = _Z_95 * math.sqrt(self.event_count * (1 - self.rate) + _Z_95**2 / 4)
        total = self.total_count + _Z_95**2
        return max(0, (center - radius) / total), min(1, (center + radius) / total)


@dataclass(frozen=True, eq=False)
class Deployment:
    samples: Samples
    rule: Rule
    indices: Int64Array
    """Each sample's closest class, whether or not it is accepted."""
    scores: Float64Array
    accepted: BoolArray
    blank: BoolArray

    @classmethod
    def from_samples(cls, samples: Samples, rule: Rule) -> "Deployment":
        columns = map(np.array, zip(*apply_rule(rule, samples.outputs), strict=True))
        return cls(samples, rule, *columns)

    @property
    def score(self) -> str:
        return self.rule.score

    @property
    def threshold(self) -> float:
        return self.rule.threshold

    @property
    def predicted(self) -> Int64Array:
        """Each sample's class; -1 if it is rejected."""
        return np.where(self.accepted, self.indices, UNKNOWN)

    @cached_property
    def rates(self) -> dict[str, Proportion]:
        """The rate of each outcome whose group has at least one sample."""
        is_known = self.samples.get_group_mask("known")
        is_misclassified = self.accepted & (self.indices != self.samples.truth)
        masks = {}
        if self.samples.is_labeled:
            masks["known_correct"] = (self.accepted & ~is_misclassified)[is_known]
            masks["known_misclassified"] = is_misclassified[is_known]
        masks["known_rejected"] = ~self.accepted[is_known]
        for group in GROUPS[1:]:
            masks[f"{group}_accepted"] = self.accepted[self.samples.get_group_mask(group)]
        if self.samples.is_labeled:
            masks["accepted_known_misnamed"] = is_misclassified[is_known & self.accepted]
        return {name: Proportion.from_mask(mask) for name, mask in masks.items() if len(mask)}

    @cached_property
    def q1(self) -> float:
        if not self.samples.is_labeled:
            return math.nan
        is_real = self.samples.get_group_mask("known", "unknown")
        columns = self.samples.truth[is_real], self.predicted[is_real], self.scores[is_real]
        return evaluate(*columns, -math.inf).q1

    def apply_threshold(self, threshold: float) -> "Deployment":
        return self.from_samples(self.samples, replace(self.rule, threshold=threshold))

    def find_threshold(self, false_reject: float) -> float:
        """Return a threshold that rejects at most `false_reject` of the known samples.

        It has few digits, and decides every sample as the highest such threshold does. NaN if
        more than that fraction is rejected at every threshold, as blank images are.
        """
        is_known = self.samples.get_group_mask("known")
        sweep = ThresholdSweep.from_scores(is_known, self.scores, self._is_never_accepted)
        highest, _ = sweep.find_operating_point(false_reject)
        lower_scores = sweep.thresholds[sweep.thresholds < highest]
        gap = highest - lower_scores[0] if len(lower_scores) else 0.02 * (abs(highest) or 1)
        if not math.isfinite(gap):
            return highest
        # The middle of the gap, so that rounding errors in another run change no decision.
        return round(float(highest - gap / 2), -math.floor(math.log10(gap / 2)))

    def format_summary(self, model_name: str) -> str:
        known, unknown = self.rates["known_rejected"], self.rates["unknown_accepted"]
        finding = (
            "rejects most of the images that it should know"
            if known.rate > 0.5
            else "accepts most unknown images"
            if unknown.rate > 0.5
            else "rejects every unknown image here"
            if unknown.event_count == 0
            else "rejects most unknown images, but not all"
            if unknown.rate < 0.5
            else "rejects half of the unknown images"
        )
        summary = (
            f"As it would be deployed, {model_name} {finding}: it accepts {unknown.rate:.1%} of "
            f"the {unknown.total_count:,} unknown images and rejects {known.rate:.1%} of the "
            f"{known.total_count:,} known ones."
        )
        if misclassified := self.rates.get("known_misclassified"):
            summary += f" It gives {misclassified.rate:.1%} of the known images the wrong class."
        return summary

    @cached_property
    def _is_never_accepted(self) -> BoolArray:
        return ~self.apply_threshold(-math.inf).accepted
