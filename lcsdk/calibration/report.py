"""The calibration report, as text and JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lcsdk.calibration.recipe_search import RecipeTrial, format_trials
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import Roi
from lcsdk.models.class_names import format_names
from lcsdk.terminal import escape_control_characters

_MAX_LISTED_ITEMS = 8


@dataclass(frozen=True)
class Report:
    """A printable summary. The figures are for `precision`, which is what runs on this device."""

    score: str
    threshold: float
    precision: str
    preprocess: Preprocess
    false_reject: float
    confidence: float
    tuning_photos: int
    threshold_photos: int
    caught: float
    """The fraction of the real unknown images, or else of the synthetic ones, that is rejected."""
    unknown_examples: int
    """0 if only synthetic unknowns (patch-shuffled known images) were used."""
    auroc: Mapping[str, float]
    """For each usable score, best first."""
    recipes: Sequence[RecipeTrial]
    """The best candidates of the recipe search; empty if the recipe was given."""
    rejected: Sequence[str]
    """The held-out images that score below the threshold, lowest first."""
    rejected_classes: Mapping[str, tuple[int, int]]
    """(rejected count, total count) for each class that has a rejected image."""
    changed_decisions: int | None
    """On the held-out images, compared with fp32; None in fp32."""
    unreadable: Sequence[str]
    blank: Sequence[str]
    duplicates: Sequence[str]
    notes: Sequence[str]
    accuracy: float | None
    """Top-1 in fp32, on `labeled_count` known images; None without labels."""
    labeled_count: int
    unlabeled_reason: str | None
    """Why the images of the `known` directory have no classes."""
    missing_classes: Sequence[str]
    """The labels that no usable image has; empty if no image is labeled."""
    scene_count: int
    """The independent scenes among the `threshold_photos`, estimated from their features."""
    guaranteed: bool
    """False if `scene_count` is too low for the bound, so that the threshold is an estimate."""
    roi: Roi | None

    def as_json(self) -> dict[str, Any]:
        """Return the fields as a JSON-serializable dictionary."""
        recipes = [
            {"recipe": str(recipe), "merit": objective_value, "accuracy": accuracy}
            for recipe, objective_value, accuracy in self.recipes
        ]
        return {**asdict(self), "preprocess": str(self.preprocess), "recipes": recipes}

    def __str__(self) -> str:
        paragraphs = (
            self._format_warnings(),
            self._format_choices(),
            self._format_findings(),
            self._format_exclusions(),
        )
        texts = ("\n".join(map(escape_control_characters, lines)) for lines in paragraphs)
        return "\n\n".join(filter(None, texts))

    @property
    def _unknown_set(self) -> str:
        if self.unknown_examples:
            return f"your {self.unknown_examples} unknown examples"
        return "the synthetic unknown images (your images with their patches shuffled)"

    def _format_warnings(self) -> Iterator[str]:
        if self.unlabeled_reason:
            yield describe_unlabeled(self.unlabeled_reason)
        # A random score still rejects unknown images at the false-reject rate.
        if self.caught < max(0.1, min(2 * self.false_reject, self.false_reject + 0.1)):
            yield (
                f"WARNING: this rejects almost none ({self.caught:.0%}) of {self._unknown_set}. "
                "The model cannot separate them from known images, so do not rely on it to."
            )

    def _format_choices(self) -> Iterator[str]:
        yield f"Recipe     {self.preprocess}"
        if len(self.recipes) > 1:
            yield from format_trials(self.recipes).split("\n")
        if self.roi is not None:
            yield f"ROI        {self.roi}"
        if self.accuracy is None:
            yield "Accuracy   not measured: the images are unlabeled"
        else:
            yield f"Accuracy   {self.accuracy:.1%} of {self.labeled_count} labeled images"
        ranking = ", ".join(f"{name} {value:.1%}" for name, value in self.auroc.items())
        yield f"Score      {self.score}" + (f" (AUROC: {ranking})" if ranking else "")
        best = next(iter(self.auroc), self.score)
        prefers_blend = self.score == "blend" and not self.unknown_examples
        if best != self.score and (best == "nearest" or prefers_blend):
            yield f"           {best} is chosen only when its lead exceeds the sampling error"
        yield f"Threshold  {self.threshold:.6g}"
        changes = (
            f" ({self.changed_decisions} of {self.threshold_photos} decisions differ from fp32's)"
        )
        yield f"Precision  {self.precision}" + changes * (self.changed_decisions is not None)

    def _format_findings(self) -> Iterator[str]:
        rate = f"at most {self.false_reject * 100:g}% of new images like these are called unknown"
        confidence = f"{self.confidence * 100:g}% confidence"
        claim = (
            f"With {confidence}, {rate}."
            if self.guaranteed
            else f"It is an estimate that {rate}: the scenes are too few for {confidence}, so the "
            "threshold is the lowest score."
        )
        yield (
            f"{claim} That is an average over the classes: one class can fare worse. It rests on "
            f"{self.threshold_photos} images of about {self.scene_count} scenes that were used for "
            f"nothing else; {self.tuning_photos} other images made the choices. It assumes that "
            "the model was not trained on these images."
        )
        if self.missing_classes:
            yield (
                f"Classes with no image, which the threshold does not cover "
                f"({len(self.missing_classes)}): {format_names(self.missing_classes)}"
            )
        yield f"It rejects {self.caught:.0%} of {self._unknown_set}. Real ones may be harder."
        if self.rejected:
            yield f"Known images below the threshold ({len(self.rejected)}):"
            yield from _format_list(self.rejected)
            yield "Their classes:"
            yield from _format_list(
                [f"{c}: {n} of {m}" for c, (n, m) in self.rejected_classes.items()]
            )

    def _format_exclusions(self) -> Iterator[str]:
        if self.duplicates:
            yield f"Near-duplicates of one scene count once: {len(self.duplicates)} were excluded."
        for title, names in ("Blank", self.blank), ("Unreadable", self.unreadable):
            if names:
                yield f"{title}, and excluded ({len(names)}):"
                yield from _format_list(names)
        yield from self.notes


def describe_unlabeled(reason: str) -> str:
    return f"The known images count as unlabeled, because {reason}."


def _format_list(items: Sequence[str]) -> Iterator[str]:
    yield from (f"  {item}" for item in items[:_MAX_LISTED_ITEMS])
    if len(items) > _MAX_LISTED_ITEMS:
        yield f"  and {len(items) - _MAX_LISTED_ITEMS} more"
