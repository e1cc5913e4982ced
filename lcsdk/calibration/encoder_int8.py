"""Verifies int8 for a trained model, whose built-in backbone runs on the int8 encoder kernel."""

from dataclasses import replace

from numpy.typing import ArrayLike

from lcsdk.backends.verification import REFERENCE_SCORE_TOLERANCE, compare_outputs
from lcsdk.calibration.int8 import compute_input_range
from lcsdk.graph.definition import INPUT
from lcsdk.models.model import Model


def attach_input_range(model: Model) -> Model:
    """Return `model` ready for int8. The kernel measures the other ranges as it runs."""
    return replace(model, ranges={INPUT: compute_input_range(model.require_preprocess())})


def check_scores(actual: ArrayLike, expected: ArrayLike, standard_deviation: float) -> str | None:
    """Return the rejection reason, or None if the `actual` int8 scores match fp32's."""
    relative_error = compare_outputs(actual, expected).rms / max(standard_deviation, 1e-12)
    if relative_error <= REFERENCE_SCORE_TOLERANCE:
        return None
    return (
        f"its scores differ from fp32's by {relative_error:.2f} standard deviations of the known "
        f"scores; the tolerance is {REFERENCE_SCORE_TOLERANCE:g}"
    )
