"""From directories of images, and an earlier model if there is one, to a trained model."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np

from lcsdk import _native
from lcsdk.backends.base import Settings
from lcsdk.backends.selection import has_int8_encoder
from lcsdk.calibration.workflow import compute_min_contrast
from lcsdk.errors import ImageError, InputError, ModelError, SettingError
from lcsdk.images.decoding import load_frame
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import BoxLike, Roi
from lcsdk.images.samples import generate_synthetic_images
from lcsdk.models.backbones import DEFAULT_BACKBONE, get_backbone_name, load_backbone
from lcsdk.models.load import load_model
from lcsdk.models.model import BACKGROUND_LABEL, Calibration, Model, ReferenceScores
from lcsdk.models.training_set import BACKGROUND, UNKNOWN, EmbeddedImages, TrainingSet
from lcsdk.scoring.decision import MAX_SCORE
from lcsdk.scoring.threshold import get_min_sample_count
from lcsdk.storage.filesystem import StrPath
from lcsdk.training import dataset
from lcsdk.training.drift_baseline import update_baseline
from lcsdk.training.embedding import Embedder
from lcsdk.training.head_graph import attach_head
from lcsdk.training.int8 import enable_int8
from lcsdk.training.report import TrainingReport, create_report
from lcsdk.training.threshold import CalibratedHead, fit_calibrated_head

DEFAULT_FALSE_REJECT, DEFAULT_CONFIDENCE = 0.05, 0.95
_REFERENCE_IMAGE_COUNT, _REFERENCE_IMAGE_SIZE = 4, 128
# Keeps the reference check's tolerance above float16's rounding if the known scores hardly vary.
_MIN_SCORE_DEVIATION = 1.0


def train_model(
    settings: Settings,
    images: StrPath | None = None,
    unknown: StrPath | None = None,
    background: StrPath | None = None,
    backbone: StrPath | None = None,
    model: StrPath | Model | None = None,
    false_reject: float | None = None,
    confidence: float | None = None,
    remove_classes: Sequence[str] = (),
    roi: BoxLike | None = None,
    preprocess: str | Preprocess | None = None,
    output_name: str | None = None,
) -> tuple[Model, TrainingReport]:
    """Return the trained model and its report. `lcsdk.train` documents the rest.

    `settings` gives the cache directory and the thread count.
    """
    labels: list[str] = []
    removed_labels: tuple[str, ...] = ()
    if model is None:
        if images is None or remove_classes:
            raise SettingError(
                "give a directory of images, or a trained model= (--model) to update"
            )
        previous, parts = None, []
    else:
        previous = load_model(model, settings.cache_directory)
        stored = _require_training_set(previous, model)
        labels, kept = dataset.remove_classes(previous.class_labels, stored.images, remove_classes)
        parts, removed_labels = [kept], (*stored.removed_labels, *remove_classes)
        false_reject = stored.false_reject if false_reject is None else false_reject
        confidence = stored.confidence if confidence is None else confidence
    false_reject = DEFAULT_FALSE_REJECT if false_reject is None else false_reject
    confidence = DEFAULT_CONFIDENCE if confidence is None else confidence
    get_min_sample_count(false_reject, confidence)  # validates both before the slow steps

    listing = dataset.list_files(labels, images, unknown, background)
    targets = [target for part in parts for target in part.targets.tolist()]
    dataset.check_counts(listing.labels, targets + [file.target for file in listing.files])

    extractor = _select_backbone(previous, backbone, settings, preprocess, output_name)
    if roi is not None:
        if previous is not None:
            raise SettingError("an update keeps the model's ROI: leave out roi= (--roi)")
        extractor = replace(extractor, roi=_create_roi(listing.files, roi))
    reference_images = generate_synthetic_images(_REFERENCE_IMAGE_COUNT, _REFERENCE_IMAGE_SIZE)
    with closing(Embedder(extractor, settings)) as embedder:
        added, errors = embedder.embed_files(listing.files)
        reference_embeddings = embedder.embed_arrays(reference_images)
    listing.skipped += errors
    merged = _merge_images(listing, parts, added)

    head = fit_calibrated_head(merged, false_reject, confidence)
    reference_logits = head.weights.compute_logits(reference_embeddings.astype(np.float32))
    training = TrainingSet(extractor.name, merged, false_reject, confidence, removed_labels)
    has_background = BACKGROUND in merged.targets
    trained = replace(
        extractor,
        name=f"{len(listing.labels)}-class {extractor.name}",
        graph=attach_head(extractor.graph, head.weights),
        labels=(*listing.labels, *[BACKGROUND_LABEL] * has_background),
        calibrations={
            "fp32": _create_calibration(head, merged, reference_images, reference_logits)
        },
        min_contrast=compute_min_contrast(merged.contrasts[merged.targets > UNKNOWN]),
        has_background=has_background,
        training=training,
        image_statistics=update_baseline(
            [file.path for file in listing.files if file.target != UNKNOWN], extractor.roi, previous
        ),
    )
    if has_int8_encoder(extractor.name, "cpu"):
        trained, rejection_reason = enable_int8(trained, head.weights, listing.files, settings)
        if rejection_reason:
            listing.notes.append(f"int8 is not used: {rejection_reason}.")
    return trained, create_report(trained.labels, training, head, listing.skipped, listing.notes)


def _require_training_set(model: Model, source: StrPath | Model) -> TrainingSet:
    if model.training is None:
        name = model.name if isinstance(source, Model) else source
        raise ModelError(
            f"{name} was not made by `lcsdk train`, so it cannot be updated. To train on its "
            "features, give it as backbone= (--backbone)"
        )
    return model.training


def _select_backbone(
    previous: Model | None,
    source: StrPath | None,
    settings: Settings,
    preprocess: str | Preprocess | None,
    output_name: str | None,
) -> Model:
    cache_directory = settings.cache_directory
    if previous is None:
        return load_backbone(source or DEFAULT_BACKBONE, cache_directory, preprocess, output_name)
    stored = previous.get_backbone()
    # A built-in backbone is compared by name: a later release may build its graph differently.
    if source is not None and (name := get_backbone_name(source)) != stored.name:
        is_same = name is None and (
            load_backbone(source, cache_directory, stored.preprocess, output_name).graph.digest
            == stored.graph.digest
        )
        if not is_same:
            raise SettingError(
                f"the model's embeddings come from the backbone {stored.name}, not {source}. "
                "Leave out backbone= (--backbone), or train a new model from all the images"
            )
    if preprocess is not None:
        raise SettingError(
            f"an update keeps the model's recipe, {stored.preprocess}: leave out preprocess= "
            "(--preprocess)"
        )
    return stored


def _create_roi(files: Sequence[dataset.ImageFile], box: BoxLike) -> Roi | None:
    """Return `box` at the size of the first readable file."""
    for file in files:
        with suppress(ImageError):  # it is reported when all files are read
            return Roi.from_frame(load_frame(file.path), box)
    return None


def _merge_images(
    listing: dataset.Listing, parts: list[EmbeddedImages], added: EmbeddedImages
) -> EmbeddedImages:
    """Append the usable `added` images to `parts`, and record the others in `listing`."""
    is_blank = (added.contrasts < _native.MIN_CONTRAST) & (added.targets > UNKNOWN)
    listing.skipped += [f"{name} is blank" for name in added.names[is_blank]]
    for target, role in dataset.ROLE_NAMES.items():
        if target not in added.targets and any(file.target == target for file in listing.files):
            raise InputError(f"no {role} image can be used: {listing.skipped[0]}")
    combined = EmbeddedImages.concatenate([*parts, added.select_rows(~is_blank)])
    merged = dataset.remove_duplicates(listing.labels, combined)
    if duplicate_count := len(combined.names) - len(merged.names):
        listing.notes.append(f"Copies of other images, counted once: {duplicate_count}.")
    detail = "\n".join(["", *listing.skipped[:3], *listing.notes])
    dataset.check_counts(listing.labels, merged.targets.tolist(), detail)
    return merged


def _create_calibration(
    head: CalibratedHead,
    images: EmbeddedImages,
    reference_images: np.ndarray,
    reference_logits: np.ndarray,
) -> Calibration:
    known_scores = head.held_out_logits[images.targets > UNKNOWN].max(axis=1)
    deviation = max(float(known_scores.std()), _MIN_SCORE_DEVIATION)
    expected = tuple(reference_logits.max(axis=1).tolist())
    return Calibration(
        MAX_SCORE,
        {MAX_SCORE: head.threshold},
        reference_scores=ReferenceScores(reference_images, MAX_SCORE, expected, deviation),
        known_scores=tuple(np.sort(known_scores).tolist()),
    )
