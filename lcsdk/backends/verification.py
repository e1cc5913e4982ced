"""Comparison of outputs, and of a backend's scores with those recorded at calibration."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lcsdk.backends.base import Backend
from lcsdk.images.frame import Frame
from lcsdk.images.samples import generate_synthetic_images
from lcsdk.models.model import Calibration, Model, ReferenceScores
from lcsdk.scoring.decision import cognizance

# The RMS error allowed, as a fraction of the standard deviation of the known images' scores.
REFERENCE_SCORE_TOLERANCE = 0.1
_CANDIDATE_COUNT, _IMAGE_COUNT, _IMAGE_SIZE = 16, 4, 128


class OutputErrors(NamedTuple):
    """Each is NaN or infinite if only one of two corresponding values is finite."""

    max_absolute: float
    rms: float
    max_scaled: float
    """Relative to 1 + |expected|, as in `numpy.allclose` with equal `rtol` and `atol`."""
    max_row_relative: float
    """Relative to the largest expected value of the row. Ignores non-finite expected rows."""


def compare_outputs(
    actual: ArrayLike, expected: ArrayLike, *, min_scale: float = 0
) -> OutputErrors:
    """Return the errors between two arrays that have one row per image.

    A row's relative error is measured against at least `min_scale`.
    """
    actual, expected = (np.atleast_2d(np.asarray(x, np.float64).T).T for x in (actual, expected))
    if not expected.size:
        return OutputErrors(0, 0, 0, 0)
    is_finite = np.isfinite(expected)
    with np.errstate(invalid="ignore"):
        errors = np.where(is_finite | np.isfinite(actual), np.abs(actual - expected), 0)
    magnitudes, finite_rows = np.where(is_finite, np.abs(expected), 0), is_finite.all(axis=1)
    scales = magnitudes[finite_rows].max(axis=1)
    # A row whose values are all near zero is measured against the median row.
    scales = np.maximum(
        scales, max(float(np.median(scales)) if len(scales) else 0, min_scale, 1e-6)
    )
    return OutputErrors(
        float(errors.max()),
        float(np.sqrt(np.mean(errors**2))),
        float((errors / (1 + magnitudes)).max()),
        float((errors[finite_rows].max(axis=1) / scales).max(initial=0)),
    )


def find_reference_mismatch(backend: Backend, model: Model) -> str | None:
    """Describe how `backend` misses the reference scores of `model`; None if it does not."""
    calibration = model.get_calibration(backend.calibration_key)
    if calibration is None or (reference := calibration.reference_scores) is None:
        return None
    actual = compute_reference_scores(backend, reference.images, reference.score, calibration)
    rms_error = compare_outputs(actual, reference.expected).rms
    # A model whose scores hardly vary still rounds differently on each processor.
    rounding_error = 1e-5 * np.abs(reference.expected).max()
    if rms_error <= max(REFERENCE_SCORE_TOLERANCE * reference.standard_deviation, rounding_error):
        return None
    return (
        f"in {backend.precision} on {backend.device}, the reference scores of {model.name} have "
        f"an RMS error of {rms_error:.3g}, more than {REFERENCE_SCORE_TOLERANCE:g} of the known "
        f"scores' standard deviation ({reference.standard_deviation:.3g})"
    )


def attach_reference_scores(
    calibration: Calibration, backend: Backend, standard_deviation: float
) -> Calibration:
    """Record the images that score nearest the threshold, where an error would change decisions."""
    images = generate_synthetic_images(_CANDIDATE_COUNT, _IMAGE_SIZE)
    scores = compute_reference_scores(backend, images, calibration.score, calibration)
    nearest = np.argsort(np.abs(scores - calibration.thresholds[calibration.score]))[:_IMAGE_COUNT]
    indices = nearest[np.isfinite(scores[nearest])]
    reference = ReferenceScores(
        images[indices], calibration.score, tuple(scores[indices].tolist()), standard_deviation
    )
    return replace(calibration, reference_scores=reference if len(indices) else None)


def compute_reference_scores(
    backend: Backend, images: NDArray[np.uint8], score: str, calibration: Calibration
) -> NDArray[np.float64]:
    logits, features, _ = backend.compute_outputs([Frame(image, "rgb") for image in images])
    return cognizance(logits, score, features=features, statistics=calibration.statistics)
