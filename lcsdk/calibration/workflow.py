"""The calibration workflow: selects a recipe, a score and a threshold from known images."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from lcsdk import _native
from lcsdk.array_types import Float32Array, Int64Array
from lcsdk.backends.base import Outputs, Settings
from lcsdk.backends.reduced_decoding import apply_rule
from lcsdk.calibration import scoring
from lcsdk.calibration.dataset import (
    CalibrationSample,
    Dataset,
    SampleReader,
    create_synthetic_unknowns,
)
from lcsdk.calibration.filtering import FilteredSamples, filter_samples
from lcsdk.calibration.precision_selection import PrecisionSelector
from lcsdk.calibration.recipe_search import RecipeTrial, find_recipe
from lcsdk.calibration.report import Report, describe_unlabeled
from lcsdk.calibration.split import Split, split_samples
from lcsdk.errors import InputError, SettingError
from lcsdk.images.regions import BoxLike
from lcsdk.models.model import CUDA_INT8, Model
from lcsdk.scoring.decision import LOGIT_SCORES, MAX_SCORE
from lcsdk.scoring.threshold import get_min_sample_count

_MIN_UNKNOWN_COUNT = 20  # for score selection; synthetic unknowns supplement fewer
_MAX_SYNTHETIC_COUNT = 150
_BLANK_CONTRAST_FRACTION = 0.5  # of the lowest contrast among the known images


def calibrate_model(
    model: Model,
    settings: Settings,
    known: Any,
    unknown: Any,
    *,
    score: str | None,
    false_reject: float,
    confidence: float,
    pixels: str | None,
    roi: BoxLike | None,
) -> tuple[Model, Report]:
    """Return the calibrated model and its report. An existing recipe and `score` are kept."""
    get_min_sample_count(false_reject, confidence)
    if model.training is not None:
        score = score or MAX_SCORE
    reader = SampleReader(settings.thread_count, pixels, model)
    dataset = reader.collect_samples(known, model.class_labels)
    reader.select_roi(dataset.samples, roi)
    known_samples = filter_samples(dataset, reader, known=True)
    unknown_samples = filter_samples(
        reader.collect_samples([] if unknown is None else unknown, None), reader, known=False
    )
    if unknown is not None and not unknown_samples.samples:
        raise InputError(
            "there is no readable unknown example" + _format_exclusions(unknown_samples)
        )

    tune = score not in (*LOGIT_SCORES, MAX_SCORE) or model.preprocess is None
    try:
        split, trials = _split_and_search(
            model, settings, known_samples, reader, false_reject, confidence, tune
        )
    except (InputError, SettingError) as error:
        unlabeled = (
            [describe_unlabeled(dataset.unlabeled_reason)] if dataset.unlabeled_reason else []
        )
        raise type(error)(
            "\n".join([f"{error}{_format_exclusions(known_samples)}", *unlabeled, *reader.notes])
        ) from None

    tuning_unknowns = unknown_samples.samples
    if len(tuning_unknowns) < _MIN_UNKNOWN_COUNT:
        tuning_unknowns = (
            create_synthetic_unknowns((split.tuning or split.held_out)[:_MAX_SYNTHETIC_COUNT])
            + tuning_unknowns
        )
    recipe = model.preprocess or trials[0].recipe
    reader.model = uncalibrated = replace(
        reader.model, preprocess=recipe, calibrations={}, min_contrast=0, ranges={}
    )
    selector = PrecisionSelector(
        uncalibrated, settings, reader, split, tuning_unknowns, score, false_reject, confidence
    )
    selector.run()

    fp32_measurement = selector.measurements["fp32"]
    contrasts = np.concatenate(
        [fp32_measurement.tuning.contrast, fp32_measurement.held_out.contrast]
    )
    calibrated = replace(
        selector.model,
        calibrations={
            name: measurement.calibration for name, measurement in selector.measurements.items()
        },
        min_contrast=compute_min_contrast(contrasts),
        image_statistics=reader.compute_baseline(known_samples.samples),
    )
    return calibrated, _build_report(
        calibrated, selector, trials, dataset, known_samples, unknown_samples
    )


def compute_min_contrast(known_contrasts: Float32Array) -> float:
    """Return the contrast below which an image is blank, given those of known images."""
    return max(_native.MIN_CONTRAST, _BLANK_CONTRAST_FRACTION * float(known_contrasts.min()))


def _split_and_search(
    model: Model,
    settings: Settings,
    known_samples: FilteredSamples,
    reader: SampleReader,
    false_reject: float,
    confidence: float,
    tune: bool,
) -> tuple[Split[CalibrationSample], list[RecipeTrial]]:
    try:
        split = split_samples(known_samples.samples, false_reject, confidence, tune)
    except InputError as count_error:
        if model.preprocess or not known_samples.samples:
            raise
        # Report a recipe error too, so that one round of data collection fixes both.
        try:
            best = find_recipe(model, settings, known_samples.samples, reader)[0].recipe
        except SettingError as recipe_error:
            raise SettingError(f"{count_error}.\nAlso, {recipe_error}") from None
        raise InputError(f"{count_error}. The recipe seems to be {best}") from None
    return split, [] if model.preprocess else find_recipe(model, settings, split.tuning, reader)


def _format_exclusions(filtered: FilteredSamples) -> str:
    kinds = {"near-duplicates": filtered.duplicates, "blank": filtered.blank}
    counts = [f"{len(names)} {kind}" for kind, names in kinds.items() if names]
    if filtered.unreadable:
        counts.append(f"{len(filtered.unreadable)} unreadable ({filtered.unreadable[0]})")
    return f"\nExcluded: {', '.join(counts)}." if counts else ""


def _build_report(
    model: Model,
    selector: PrecisionSelector,
    trials: list[RecipeTrial],
    dataset: Dataset,
    known_samples: FilteredSamples,
    unknown_samples: FilteredSamples,
) -> Report:
    key, measurement = list(selector.measurements.items())[-1]
    precision = "int8" if key == CUDA_INT8 else key
    calibration, held_out = measurement.calibration, selector.split.held_out
    real_unknown_count = len(unknown_samples.samples)
    unknown = measurement.unknown.select_rows(slice(-real_unknown_count, None))
    predictions = _predict_classes(model, key, measurement.held_out)
    fp32_predictions = _predict_classes(model, "fp32", selector.measurements["fp32"].held_out)
    changed = int(np.count_nonzero(predictions != fp32_predictions))

    scores = scoring.compute_scores(measurement.held_out, calibration.score, calibration.statistics)
    rejected_rows = [n for n in np.argsort(scores).tolist() if predictions[n] < 0]
    top_classes = measurement.held_out.logits.argmax(axis=1).tolist()
    classes = [
        model.labels[top_class if sample.label is None else sample.label]
        for sample, top_class in zip(held_out, top_classes, strict=True)
    ]
    totals, rejected_counts = Counter(classes), Counter(classes[n] for n in rejected_rows)
    present = {sample.label for sample in known_samples.samples}
    missing = [label for index, label in enumerate(model.labels) if index not in present]
    return Report(
        score=calibration.score,
        threshold=calibration.thresholds[calibration.score],
        precision=precision,
        preprocess=model.require_preprocess(),
        false_reject=selector.false_reject,
        confidence=selector.confidence,
        tuning_photos=len(selector.split.tuning),
        threshold_photos=len(held_out),
        caught=float(np.mean(_predict_classes(model, key, unknown) < 0)),
        unknown_examples=real_unknown_count,
        auroc=selector.ranking,
        recipes=trials,
        rejected=[held_out[n].name for n in rejected_rows],
        rejected_classes={
            name: (count, totals[name]) for name, count in rejected_counts.most_common()
        },
        changed_decisions=None if precision == "fp32" else changed,
        unreadable=known_samples.unreadable + unknown_samples.unreadable,
        blank=known_samples.blank,
        duplicates=known_samples.duplicates + unknown_samples.duplicates,
        notes=selector.reader.notes,
        accuracy=selector.accuracy,
        labeled_count=selector.labeled_count,
        unlabeled_reason=dataset.unlabeled_reason,
        missing_classes=missing if selector.labeled_count else [],
        scene_count=selector.scene_count,
        guaranteed=selector.scene_count
        >= get_min_sample_count(selector.false_reject, selector.confidence),
        roi=model.roi,
    )


def _predict_classes(model: Model, calibration_key: str, outputs: Outputs) -> Int64Array:
    """Return the class index of each row, or -1 where the model's rule rejects it."""
    decisions = apply_rule(model.require_rule(calibration_key), outputs)
    return np.array([index if known else -1 for index, _, known, _ in decisions])
