"""Runs the engine of each precision on the calibration samples and computes its thresholds."""

from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lcsdk.backends.base import Backend, Outputs, Settings
from lcsdk.backends.selection import has_int8_encoder, open_backend, select_calibration_precision
from lcsdk.backends.verification import attach_reference_scores
from lcsdk.calibration import encoder_int8, int8, scoring
from lcsdk.calibration.dataset import CalibrationSample, NonFiniteOutputError, SampleReader
from lcsdk.calibration.label_check import check_labels
from lcsdk.calibration.scenes import count_scenes
from lcsdk.calibration.split import MIN_INT8_TUNING_COUNT, Split
from lcsdk.errors import InputError, ModelError, SettingError
from lcsdk.models.model import Calibration, Model
from lcsdk.scoring.decision import FEATURE_SCORES

_SAME_IMAGE_COSINE, _BLOCK_ROWS = 0.9995, 256


class PrecisionMeasurement(NamedTuple):
    """One precision's calibration, and the outputs behind it."""

    calibration: Calibration
    tuning: Outputs
    unknown: Outputs
    held_out: Outputs


@dataclass
class PrecisionSelector:
    model: Model
    """With its recipe, and no calibration."""
    settings: Settings
    reader: SampleReader
    split: Split[CalibrationSample]
    unknown: list[CalibrationSample]
    """Real or synthetic unknown images."""
    requested_score: str | None
    false_reject: float
    confidence: float

    def __post_init__(self) -> None:
        self.measurements: dict[str, PrecisionMeasurement] = {}
        self.ranking: dict[str, float] = {}
        self.score = self.requested_score or ""
        self.scene_count = 0
        """Of the held-out images."""
        self.labeled_count = 0
        self.accuracy: float | None = None

    def run(self) -> None:
        """Calibrate fp32, then the device's faster precision if it passes its checks."""
        with closing(self._open_backend("fp32")) as reference:
            tuning, unknown = self._compute_tuning_outputs(reference)
            self._select_score(tuning, unknown)
            self._set_thresholds(reference, tuning, unknown)
            self._check_labels(self.measurements["fp32"])
            faster = select_calibration_precision(reference.device, self.settings.precision)
            try:
                rejection_reason = self._try_int8(reference) if faster == "int8" else None
                rejection_reason = self._try_fp16() if faster == "fp16" else rejection_reason
            except (NonFiniteOutputError, ModelError) as error:
                rejection_reason = str(error)
        if rejection_reason:
            self.model = replace(self.model, ranges={})
            self.reader.notes.append(f"{faster} is not used: {rejection_reason}.")

    def _open_backend(self, precision: str) -> Backend:
        return open_backend(self.model, replace(self.settings, precision=precision))

    def _compute_tuning_outputs(self, backend: Backend) -> tuple[Outputs, Outputs]:
        count, description = len(self.split.tuning), f"comparing scores in {backend.precision}"
        outputs = self.reader.compute_outputs(
            backend, self.split.tuning + self.unknown, description
        )
        return outputs.select_rows(slice(count)), outputs.select_rows(slice(count, None))

    def _select_score(self, tuning: Outputs, unknown: Outputs) -> None:
        if not self.split.tuning:
            return
        head = self.model.graph.head
        self.ranking = scoring.rank_scores(
            tuning, unknown, head, self.false_reject, self.requested_score
        )
        if self.score in FEATURE_SCORES and self.score not in self.ranking:
            raise SettingError(
                f"{self.model.name} has too many classes for the score {self.score!r}"
            )
        is_synthetic = any(sample.shuffle_seed is not None for sample in self.unknown)
        self.score = self.score or scoring.select_score(
            self.ranking, len(self.split.tuning), is_synthetic
        )

    def _set_thresholds(self, backend: Backend, tuning: Outputs, unknown: Outputs) -> None:
        # Neighbors derive from individual images, so they are stored only if they are used.
        statistics = scoring.fit_statistics(tuning, self.model.graph.head, self.score == "nearest")
        description = f"setting the threshold in {backend.precision}"
        held_out = self.reader.compute_outputs(backend, self.split.held_out, description)
        self._reject_training_images(held_out)
        self.scene_count = self.scene_count or count_scenes(held_out)
        calibration = scoring.compute_thresholds(
            self.score,
            self.ranking,
            statistics,
            held_out,
            self.false_reject,
            self.confidence,
            self.scene_count,
        )
        standard_deviation = float(scoring.compute_scores(held_out, self.score, statistics).std())
        calibration = attach_reference_scores(calibration, backend, standard_deviation)
        self.measurements[backend.calibration_key] = PrecisionMeasurement(
            calibration, tuning, unknown, held_out
        )

    def _reject_training_images(self, held_out: Outputs) -> None:
        """A head scores its own training images too high for a threshold to be set on them."""
        if self.model.training is None:
            return
        embeddings = self.model.training.images.embeddings.astype(np.float32)
        embeddings /= np.maximum(np.linalg.norm(embeddings, axis=1, keepdims=True), 1e-12)
        for start in range(0, len(held_out.features), _BLOCK_ROWS):
            cosines = (held_out.features[start : start + _BLOCK_ROWS] @ embeddings.T).max(axis=1)
            if cosines.max() > _SAME_IMAGE_COSINE:
                name = self.split.held_out[start + int(cosines.argmax())].name
                raise InputError(f"the model was trained on {name}: calibrate it on new images")

    def _check_labels(self, measured: PrecisionMeasurement) -> None:
        samples = self.split.tuning + self.split.held_out
        rows = [row for row, sample in enumerate(samples) if sample.label is not None]
        if rows:
            logits = np.concatenate([measured.tuning.logits, measured.held_out.logits])
            predicted = logits.argmax(axis=1)[rows]
            expected = np.array([samples[row].label for row in rows])
            check_labels(predicted, expected, self.model.labels)
            self.labeled_count, self.accuracy = len(rows), float(np.mean(predicted == expected))

    def _try_fp16(self) -> str | None:
        with closing(self._open_backend("fp16")) as backend:
            if backend.precision != "fp16":
                return "its outputs differ from fp32's"
            self._set_thresholds(backend, *self._compute_tuning_outputs(backend))
        return None

    def _try_int8(self, reference: Backend) -> str | None:
        """Calibrate int8 against `reference`. Return the rejection reason, or None if accepted."""
        if self.model.training is not None:
            return self._try_int8_encoder(self.model.training.backbone_name, reference.device)
        if not self.split.range_sample_count:
            return (
                f"it requires at least {MIN_INT8_TUNING_COUNT} tuning images; got "
                f"{len(self.split.tuning)}. Provide 300 images in `known`"
            )
        range_samples = self.split.tuning[: self.split.range_sample_count]
        ranges = int8.measure_int8_ranges(self.model, range_samples, self.reader)
        if not ranges:
            return "the graph has no float32 layers to quantize"
        self.model = replace(self.model, ranges=ranges)
        with closing(self._open_backend("int8")) as backend:
            if self.settings.precision is None:
                (frame,), *_ = self.reader.load_valid_frames(range_samples[:1], "timing")
                if rejection_reason := int8.check_speedup(reference, backend, frame):
                    return rejection_reason
            tuning, unknown = self._compute_tuning_outputs(backend)
            validation_rows, fp32_measurement = (
                slice(len(range_samples), None),
                self.measurements["fp32"],
            )
            before, after = (
                fp32_measurement.tuning.select_rows(validation_rows),
                tuning.select_rows(validation_rows),
            )
            aurocs = (
                self._compute_auroc(before, fp32_measurement.unknown),
                self._compute_auroc(after, unknown),
            )
            if rejection_reason := int8.check_accuracy(before, after, *aurocs):
                return rejection_reason
            self._set_thresholds(backend, tuning, unknown)
        return None

    def _try_int8_encoder(self, backbone_name: str, device: str) -> str | None:
        if not has_int8_encoder(backbone_name, device):
            return "a trained model supports it only on the CPU, with a built-in backbone"
        self.model = encoder_int8.attach_input_range(self.model)
        with closing(self._open_backend("int8")) as backend:
            self._set_thresholds(backend, *self._compute_tuning_outputs(backend))
        actual, expected = (
            scoring.compute_scores(self.measurements[key].held_out, self.score, None)
            for key in ("int8", "fp32")
        )
        if rejection_reason := encoder_int8.check_scores(actual, expected, float(expected.std())):
            del self.measurements["int8"]
        return rejection_reason

    def _compute_auroc(self, known: Outputs, unknown: Outputs) -> float:
        head = self.model.graph.head
        return scoring.rank_scores(known, unknown, head, self.false_reject, self.score)[self.score]
