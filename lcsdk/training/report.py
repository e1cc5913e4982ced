"""What cross-validation measured, for the user."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from lcsdk.array_types import BoolArray
from lcsdk.models.class_names import format_names
from lcsdk.models.training_set import BACKGROUND, UNKNOWN, TrainingSet
from lcsdk.scoring.threshold import get_min_sample_count
from lcsdk.terminal import escape_control_characters
from lcsdk.training.cross_validation import FOLD_COUNT
from lcsdk.training.threshold import CalibratedHead

_MAX_LISTED_ITEMS, _MAX_LISTED_CLASSES = 8, 30
# In logits. An unusual image of the right class loses by less when its cluster is held out.
_MISLABEL_MARGIN = 3


@dataclass(frozen=True)
class ClassReport:
    label: str
    image_count: int
    scene_count: int
    accuracy: float
    """The fraction of its held-out images whose closest class is this one."""
    rejected: float
    """The fraction of its held-out images that are not known."""


@dataclass(frozen=True)
class Confusion:
    label: str
    predicted: str
    image_count: int


@dataclass(frozen=True)
class SuspectImage:
    """An image that the head clearly takes for another class when it is held out."""

    name: str
    label: str
    predicted: str
    score: float


@dataclass(frozen=True)
class TrainingReport:
    """`print` it. Every figure is measured on images that were held out of the fit."""

    backbone: str
    threshold: float
    false_reject: float
    confidence: float
    accuracy: float
    classes: Sequence[ClassReport]
    confusions: Sequence[Confusion]
    """The most frequent first."""
    mislabeled: Sequence[SuspectImage]
    """The highest score first."""
    unknown_count: int
    unknown_accepted: float | None
    """The fraction of the unknown examples that are known; None without any."""
    background_count: int
    background_recognized: float | None
    """The fraction of the background images that are background; None without any."""
    skipped: Sequence[str]
    """Why each file that was left out cannot be used."""
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as values that `json.dumps` accepts."""
        return asdict(self)

    def __str__(self) -> str:
        paragraphs = (
            self._format_classes(),
            self._format_errors(),
            self._format_threshold(),
            self._format_warnings(),
        )
        texts = ("\n".join(map(escape_control_characters, lines)) for lines in paragraphs)
        return "\n\n".join(filter(None, texts))

    def _format_classes(self) -> Iterator[str]:
        image_count = sum(entry.image_count for entry in self.classes)
        yield f"Backbone   {self.backbone}"
        yield f"Accuracy   {self.accuracy:.1%} of {image_count} images, cross-validated"
        yield ""
        shown = self.classes
        if len(shown) > _MAX_LISTED_CLASSES:
            shown = sorted(shown, key=lambda entry: entry.accuracy)[:_MAX_LISTED_CLASSES]
            yield f"The {len(shown)} least accurate of {len(self.classes)} classes:"
        width = max(len("class"), *(len(entry.label) for entry in shown))
        yield f"{'class':<{width}}  images  scenes  accuracy  rejected"
        for entry in shown:
            yield (
                f"{entry.label:<{width}}  {entry.image_count:>6}  {entry.scene_count:>6}  "
                f"{entry.accuracy:>8.0%}  {entry.rejected:>8.0%}"
            )

    def _format_errors(self) -> Iterator[str]:
        yield from _format_list(
            "Most confused",
            [f"{c.label} as {c.predicted}: {c.image_count}" for c in self.confusions],
        )
        yield from _format_list(
            "Possibly mislabeled",
            [f"{image.name} looks like {image.predicted}" for image in self.mislabeled],
        )

    def _format_threshold(self) -> Iterator[str]:
        yield (
            f"The threshold, {self.threshold:.4g}, should reject at most "
            f"{self.false_reject * 100:g}% of new images like these, averaged over the classes. "
            "That is an estimate, not a guarantee: each fold held out a cluster of similar images, "
            "which is usually harder than new images are, but another camera, place or light can "
            "be harder still. For a guarantee, run `lcsdk calibrate` on new images."
        )
        if self.unknown_accepted is None:
            yield (
                "It says nothing of how many unknown things are accepted: those that resemble a "
                "class can be. Examples of them (--unknown) help most."
            )
        else:
            yield (
                f"Of the {self.unknown_count} unknown examples, {self.unknown_accepted:.0%} are "
                "accepted when they and similar ones are held out of the fit."
            )
        if self.background_recognized is not None:
            yield (
                f"Of the {self.background_count} background images, "
                f"{self.background_recognized:.0%} are recognized as the background."
            )

    def _format_warnings(self) -> Iterator[str]:
        scene_count = sum(entry.scene_count for entry in self.classes)
        if scene_count < (min_count := get_min_sample_count(self.false_reject, self.confidence)):
            yield (
                f"WARNING: {self.confidence * 100:g}% confidence needs {min_count} distinct scenes "
                f"and there are {scene_count}, so the threshold is the lowest held-out score."
            )
        if repetitive := [c.label for c in self.classes if c.scene_count < FOLD_COUNT]:
            yield (
                f"WARNING: these classes have nearly identical images, so expect more rejections: "
                f"{format_names(repetitive)}. Vary the object, its position and the light."
            )
        yield from _format_list("Skipped", self.skipped)
        yield from self.notes


def create_report(
    labels: Sequence[str],
    training: TrainingSet,
    head: CalibratedHead,
    skipped: Sequence[str],
    notes: Sequence[str],
) -> TrainingReport:
    """Return the report of `head`, which was fitted on `training`, with one logit per label."""
    names, targets = training.images.names, training.images.targets
    predicted, scores = head.held_out_logits.argmax(axis=1), head.held_out_logits.max(axis=1)
    class_count = len(head.scene_counts)
    is_accepted = scores >= head.threshold
    is_known = is_accepted & (predicted < class_count)
    is_labeled, is_correct = targets > UNKNOWN, predicted == targets

    def compute_fraction(mask: BoolArray, target: int) -> float | None:
        return float(mask[targets == target].mean()) if target in targets else None

    classes = [
        ClassReport(
            labels[index],
            int(np.count_nonzero(targets == index)),
            scene_count,
            float(is_correct[targets == index].mean()),
            float((~is_known)[targets == index].mean()),
        )
        for index, scene_count in enumerate(head.scene_counts)
    ]
    pairs = Counter(
        (labels[targets[row]], labels[predicted[row]])
        for row in np.flatnonzero(is_labeled & ~is_correct)
    )
    own_logits = head.held_out_logits[np.arange(len(targets)), np.maximum(targets, 0)]
    suspects = np.flatnonzero(is_labeled & is_accepted & (scores - own_logits > _MISLABEL_MARGIN))
    return TrainingReport(
        backbone=training.backbone_name,
        threshold=head.threshold,
        false_reject=training.false_reject,
        confidence=training.confidence,
        accuracy=float(is_correct[is_labeled].mean()),
        classes=classes,
        confusions=[Confusion(*pair, count) for pair, count in pairs.most_common()],
        mislabeled=[
            SuspectImage(
                names[row], labels[targets[row]], labels[predicted[row]], float(scores[row])
            )
            for row in suspects[np.argsort(-scores[suspects])]
        ],
        unknown_count=int(np.count_nonzero(targets == UNKNOWN)),
        unknown_accepted=compute_fraction(is_known, UNKNOWN),
        background_count=int(np.count_nonzero(targets == BACKGROUND)),
        background_recognized=compute_fraction(is_accepted & ~is_known, BACKGROUND),
        skipped=list(skipped),
        notes=list(notes),
    )


def _format_list(title: str, items: Sequence[str]) -> Iterator[str]:
    if items:
        yield f"{title} ({len(items)}):"
    yield from (f"  {item}" for item in items[:_MAX_LISTED_ITEMS])
    if len(items) > _MAX_LISTED_ITEMS:
        yield f"  and {len(items) - _MAX_LISTED_ITEMS} more"
