"""Runs a recognizer on image directories and computes all results of `lcsdk evaluate`."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lcsdk import _native
from lcsdk.evaluation import detectors, experiments
from lcsdk.evaluation.attacks import generation
from lcsdk.evaluation.confusion import count_confusions, list_class_outcomes
from lcsdk.evaluation.deployment import Deployment
from lcsdk.evaluation.experiments import ComfortCase, MethodSummary
from lcsdk.evaluation.methods import DETECTOR, PLAIN, Predictions, run_methods
from lcsdk.evaluation.samples import (
    GROUPS,
    Samples,
    evaluate_directory,
    evaluate_images,
    split_for_fitting,
)
from lcsdk.images.dataset import DirectoryListing, read_image_directory
from lcsdk.models.model import Model, Rule, get_calibration_key
from lcsdk.recognizer import Recognizer
from lcsdk.scoring.decision import ALL_SCORES, LOGIT_SCORES
from lcsdk.scoring.roc import ThresholdSweep, check_false_reject
from lcsdk.storage.filesystem import StrPath, expand_path

_OPERATING_POINT_RATES = (0.01, 0.02, 0.05, 0.1, 0.2)


@dataclass(frozen=True, eq=False)
class Study:
    model: Model
    model_options: Mapping[str, str]
    """The command-line options that load the model, with file names in place of paths."""
    device: str
    precision: str
    false_reject: float
    rule: Rule | None
    """None if the model has no threshold."""
    samples: Samples
    """Every known, unknown and generated image."""
    tested: Samples
    """The samples that the methods are compared on: those that no method was fitted on."""
    fitted_on: int
    methods: dict[str, Predictions]
    summaries: dict[str, MethodSummary]
    cases: list[ComfortCase]
    detection: dict[tuple[str, str], dict[str, ThresholdSweep]]
    dataset_notes: list[str]
    method_notes: list[str]
    failures: dict[Path, str]

    @property
    def notes(self) -> list[str]:
        return self.dataset_notes + self.method_notes

    @property
    def model_name(self) -> str:
        """The user's name for the model. A bundle's `model.name` is that of its original."""
        return self.model_options.get("model", self.model.name)

    @cached_property
    def deployment(self) -> Deployment | None:
        """The model's own decisions on every image; None if the model has no threshold."""
        return Deployment.from_samples(self.samples, self.rule) if self.rule else None

    @cached_property
    def decisions(self) -> Deployment:
        """`deployment`, or else the decisions of the best logit score at `false_reject`."""
        if self.deployment:
            return self.deployment
        # Unlike a feature score, a logit score needs no calibration, so a command can set it.
        score = max(LOGIT_SCORES, key=lambda name: self.summaries[name].auroc)
        min_contrast = max(self.model.min_contrast, _native.MIN_CONTRAST)
        lenient = Deployment.from_samples(
            self.samples, Rule(score, -math.inf, None, min_contrast, self.model.background_index)
        )
        threshold = lenient.find_threshold(self.false_reject)
        return lenient if math.isnan(threshold) else lenient.apply_threshold(threshold)

    @cached_property
    def operating_points(self) -> list[Deployment]:
        """`decisions` and its variants at common false-reject rates, by ascending threshold."""
        rates = {*_OPERATING_POINT_RATES, self.false_reject}
        thresholds = set(map(self.decisions.find_threshold, rates)) - {self.decisions.threshold}
        variants = map(self.decisions.apply_threshold, filter(math.isfinite, thresholds))
        return sorted([self.decisions, *variants], key=lambda point: point.threshold)

    @property
    def best_score(self) -> str:
        """The lcsdk score with the highest AUROC."""
        score_names = [name for name in self.summaries if name in ALL_SCORES]
        return max(score_names, key=lambda name: self.summaries[name].auroc)

    @property
    def verdict(self) -> str:
        if self.deployment is not None:
            return self.deployment.format_summary(self.model_name)
        return (
            f"{self.model_name} cannot be deployed until `lcsdk calibrate` gives it a threshold: "
            f"its best score here, {self.best_score}, accepts "
            f"{self.summaries[self.best_score].unknown_accepted:.1%} of the unknown images when "
            f"it rejects at most {self.false_reject * 100:g}% of the known ones."
        )

    def as_json(self) -> dict[str, Any]:
        """Return the results as JSON-serializable values; an undefined value is None."""
        deployed = self.deployment and {
            **_describe_deployment(self.deployment),
            "classes": self._describe_classes(self.deployment),
            "operating_points": list(map(_describe_deployment, self.operating_points)),
        }
        detection: dict[str, Any] = {}
        for (group, against), sweeps in self.detection.items():
            detection.setdefault(group, {})[against] = {
                name: {"pr_auc": sweep.pr_auc, "auroc": sweep.auroc}
                for name, sweep in sweeps.items()
            }
        document: dict[str, Any] = _convert_to_json(
            {
                "model": self.model.name,
                "device": self.device,
                "precision": self.precision,
                "verdict": self.verdict,
                "deployed": deployed,
                "fitted_on": self.fitted_on,
                "tested": {group: int(self.tested.get_group_mask(group).sum()) for group in GROUPS},
                "false_reject": self.false_reject,
                "methods": self.summaries,
                "cases": self.cases,
                "detection": detection,
                "notes": self.notes,
                "failures": [{"source": str(p), "error": e} for p, e in self.failures.items()],
            }
        )
        return document

    def _describe_classes(self, deployment: Deployment) -> list[dict[str, Any]]:
        outcomes = list_class_outcomes(count_confusions(deployment))
        return [
            {"label": self.model.class_labels[row.class_index], **row._asdict()} for row in outcomes
        ]


def run_study(
    recognizer: Recognizer,
    known: StrPath,
    unknown: StrPath,
    *,
    train: StrPath | None = None,
    false_reject: float = 0.05,
    openmax_tail: int = 20,
    fooling: int = 0,
    adversarial: int = 0,
    save_images: StrPath | None = None,
    detections: StrPath | None = None,
    seed: int = 0,
    model_options: Mapping[str, str] | None = None,
) -> Study:
    """Evaluate `recognizer` as deployed, and compare every score with OpenMax.

    Args:
        recognizer: The model, on the device and in the precision to evaluate.
        known: Directory of images of the model's classes; one subdirectory per class for Q1.
        unknown: Directory of images of anything else.
        train: Known images to fit OpenMax and the feature scores on; by default half of `known`.
        false_reject: The false-reject rate at which the methods are compared.
        openmax_tail: The number of largest distances per class that OpenMax models.
        fooling: The number of fooling images to generate; requires PyTorch.
        adversarial: The number of adversarial images to generate; requires PyTorch.
        save_images: Output directory for the generated images.
        detections: JSON Lines file of an object detector's output, to compare as another method.
        seed: Seeds the split, the draws and the generated images.
        model_options: The arguments that loaded the model, such as `{"model": "shop.lcsdk"}`, for
            the report's title and commands. Of a path, only the file name is shown.

    Returns:
        The results. Unreadable files are skipped and listed in `failures`.

    Raises:
        lcsdk.Error: An argument is invalid, or a directory has no readable image.
    """
    # Validate every argument before the long inference pass.
    check_false_reject(false_reject)
    model, precision = recognizer.model, recognizer.precision
    directories = [(known, "known"), (unknown, "unknown"), *([(train, "known")] if train else [])]
    listings = [read_image_directory(directory, model.class_labels) for directory, _ in directories]
    detections_by_path = None if detections is None else detectors.read_detections(detections)
    optimizer = generation.create_attack_optimizer(recognizer) if fooling or adversarial else None
    # Separate generators, so that enabling one experiment does not change another's draws.
    split_random, draw_random, *attack_randoms = (
        np.random.default_rng([seed, n]) for n in range(4)
    )

    dataset_notes, notes = _describe_missing_labels(listings[0]), list[str]()
    runs = [
        evaluate_directory(recognizer, directory, listing, group)
        for (directory, group), listing in zip(directories, listings, strict=True)
    ]
    (known_samples, _), (unknown_samples, _) = runs[:2]
    if train:
        fit_samples, tested = runs[2][0], known_samples
    elif known_samples.is_labeled or model.graph.head:
        fit_samples, tested = split_for_fitting(known_samples, split_random)
    else:
        fit_samples, tested = known_samples[np.arange(0)], known_samples
    fit_samples = _remove_duplicates(fit_samples, tested, unknown_samples, dataset_notes, notes)

    if optimizer is not None:
        generated = {
            "fooling": generation.generate_fooling_images(
                optimizer, len(model.class_labels), fooling, attack_randoms[0]
            ),
            "adversarial": generation.generate_adversarial_images(
                optimizer, len(model.class_labels), tested, adversarial, attack_randoms[1]
            ),
        }
        for (group, attack_images), requested_count in zip(
            generated.items(), (fooling, adversarial), strict=True
        ):
            if len(attack_images) < requested_count:
                notes.append(
                    f"{requested_count - len(attack_images)} of the {requested_count} {group} "
                    "images never reached softmax 0.9 on their target, and are omitted."
                )
            if attack_images:
                unknown_samples += evaluate_images(
                    recognizer, [entry.image for entry in attack_images], optimizer.pixels, group
                )
            if save_images is not None:
                generation.save_attack_images(attack_images, Path(save_images, group))

    tested += unknown_samples
    methods = run_methods(tested, fit_samples, model, openmax_tail, notes)
    cases = experiments.run_comfort_cases(tested, methods, draw_random) if tested.is_labeled else []
    if tested.is_labeled and not cases:
        notes.append("The comfort ratios are omitted: they need 4 known and 10 unknown images.")
    detection = experiments.evaluate_attack_detection(tested, methods)
    if detections_by_path is not None:
        # Generated images come last, so these predictions align with the real images.
        paths = tested.paths[tested.get_group_mask("known", "unknown")]
        classes = set(tested.truth.tolist()) - {-1} or set(range(len(model.class_labels)))
        methods[DETECTOR] = detectors.predict_from_detections(
            detections_by_path, paths, model.class_labels, sorted(classes)
        )
    methods[PLAIN] = methods.pop(PLAIN)
    return Study(
        model,
        {
            name: Path(value).name if os.path.exists(expand_path(value)) else value  # noqa: PTH110
            for name, value in (model_options or {}).items()
        },
        recognizer.device,
        precision,
        false_reject,
        model.get_rule(get_calibration_key(precision, recognizer.device)),
        known_samples + unknown_samples,
        tested,
        len(fit_samples),
        methods,
        {
            name: experiments.summarize_method(tested, name, predictions, false_reject)
            for name, predictions in methods.items()
        },
        cases,
        detection,
        dataset_notes,
        notes,
        {path: reason for _, failures in runs for path, reason in failures.items()},
    )


def _describe_deployment(deployment: Deployment) -> dict[str, Any]:
    rates = {
        name: {"count": p.event_count, "of": p.total_count, "rate": p.rate, "interval": p.interval}
        for name, p in deployment.rates.items()
    }
    rule = {"score": deployment.score, "threshold": deployment.threshold}
    return {**rule, "q1": deployment.q1, **rates}


def _describe_missing_labels(listing: DirectoryListing) -> list[str]:
    if listing.classes is not None:
        return []
    unmatched_names = ", ".join(repr(name) for name in listing.unmatched[:5])
    return [
        "The known images have no labels, so Q1 and the accuracies are omitted. "
        + (f"These subdirectories name no class: {unmatched_names}. " if unmatched_names else "")
        + "To get them, put each image in a subdirectory named by its label or class index."
    ]


def _remove_duplicates(
    fit_samples: Samples,
    known: Samples,
    unknown: Samples,
    dataset_notes: list[str],
    notes: list[str],
) -> Samples:
    """Remove from `fit_samples` every file whose content is also among the test samples."""
    fit_digests, known_digests, unknown_digests = (
        fit_samples.compute_digests(),
        known.compute_digests(),
        unknown.compute_digests(),
    )
    if overlap_count := np.count_nonzero(
        np.isin(unknown_digests, np.concatenate([known_digests, fit_digests]))
    ):
        dataset_notes.append(
            f"{overlap_count} of the unknown images are also among the known ones."
        )
    is_duplicate = np.isin(fit_digests, np.concatenate([known_digests, unknown_digests]))
    if is_duplicate.any():
        notes.append(
            f"{is_duplicate.sum()} images are not fitted on, as copies of them are tested."
        )
    return fit_samples[~is_duplicate]


def _convert_to_json(value: Any) -> Any:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
