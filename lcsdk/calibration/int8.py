"""Activation ranges for int8, and the speed and accuracy checks that int8 must pass."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.backends.base import Backend, Outputs
from lcsdk.calibration.dataset import CalibrationSample, SampleReader
from lcsdk.graph.definition import Ranges
from lcsdk.graph.quantization import measure_ranges
from lcsdk.images.frame import Frame
from lcsdk.images.preprocess import Preprocess
from lcsdk.models.model import Model
from lcsdk.timing import collect_timings

_MIN_SPEEDUP = 1.15
_MAX_AUROC_LOSS = 0.01
# The maximum drop in the mean fp32 probability of the predicted class when int8 predicts it. This
# estimates the accuracy loss without labels, and with far less variance than counting errors.
_MAX_ACCURACY_LOSS = 0.01


def measure_int8_ranges(
    model: Model, samples: Sequence[CalibrationSample], reader: SampleReader
) -> Ranges:
    signature = model.graph.signature
    recipe = model.require_preprocess().to_native(signature.layout, signature.dtype)

    def generate_inputs() -> Iterator[NDArray[np.float32]]:
        batch = np.empty(signature.get_input_shape(signature.batch_size or 1), signature.dtype)
        for frames in reader.load_valid_frames(samples, "measuring int8's ranges"):
            for frame in frames:
                _native.preprocess(*frame, recipe, batch[0], 1)
                batch[1:] = batch[0]
                yield batch

    input_range = compute_input_range(model.require_preprocess())
    return measure_ranges(model.graph, input_range, generate_inputs(), reader.thread_count)


def check_speedup(reference: Backend, quantized: Backend, frame: Frame) -> str | None:
    """Return the rejection reason, or None if `quantized` is sufficiently faster."""
    # Compare minimum durations, since other load on the machine only adds time.
    times: tuple[list[float], list[float]] = [], []
    for _ in range(2):
        for backend, durations in zip((reference, quantized), times, strict=True):
            durations += collect_timings(lambda: backend.compute_outputs([frame]), 0.03)  # noqa: B023
    speedup = min(times[0]) / min(times[1])
    return None if speedup >= _MIN_SPEEDUP else f"it runs at {speedup:.2f}x fp32's speed here"


def check_accuracy(
    reference: Outputs, quantized: Outputs, reference_auroc: float, quantized_auroc: float
) -> str | None:
    """Return the rejection reason, or None. The images must not have set the ranges."""
    if reference_auroc - quantized_auroc > _MAX_AUROC_LOSS:
        return f"its AUROC is {quantized_auroc:.1%}, against fp32's {reference_auroc:.1%}"
    probabilities = np.exp(reference.logits - reference.logits.max(axis=1, keepdims=True))
    probabilities /= probabilities.sum(axis=1, keepdims=True)
    predictions = quantized.logits.argmax(axis=1)
    if (
        np.mean(
            probabilities.max(axis=1) - probabilities[np.arange(len(probabilities)), predictions]
        )
        > _MAX_ACCURACY_LOSS
    ):
        changed_count = np.count_nonzero(predictions != probabilities.argmax(axis=1))
        return f"it predicts another class for {changed_count} of {len(predictions)} images"
    return None


def compute_input_range(recipe: Preprocess) -> tuple[float, float]:
    bounds = (np.array([[0], [255 * recipe.scale]]) - np.asarray(recipe.mean)) / recipe.std
    return float(bounds.min()), float(bounds.max())
