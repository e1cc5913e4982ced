"""Verifies a new engine and the CUDA kernels against the CPU backend."""

from contextlib import closing

import numpy as np

from lcsdk.backends.base import Outputs, Settings
from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.backends.reduced_decoding import apply_rule
from lcsdk.backends.tensorrt.backend import TensorRTBackend
from lcsdk.backends.tensorrt.builder import get_compute_precision
from lcsdk.backends.verification import compare_outputs
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from lcsdk.images.frame import Frame
from lcsdk.images.samples import SAMPLES
from lcsdk.models.model import Model

# The largest difference allowed in a logit or a feature, as a fraction of the largest one.
TOLERANCES = {"fp32": 0.003, "fp16": 0.015, "int8": 0.25}
_KERNEL_TOLERANCE = 1e-3
# A trained head's logits are near 0 for the test images, so they are measured against the size of
# a low threshold.
_TRAINED_LOGIT_SCALE = 5


def find_cpu_mismatch(backend: TensorRTBackend, model: Model, settings: Settings) -> str | None:
    """Describe how the outputs of `backend` differ from the CPU's; None if they match."""
    frames = _load_test_frames(backend.precision)
    with closing(CpuBackend(model, settings)) as cpu:
        expected = cpu.compute_outputs(frames)
    tolerance = TOLERANCES[get_compute_precision(model, backend.precision)]

    # Single frames and batches run different kernels of the engine.
    batch_outputs = backend.compute_outputs(frames)
    for actual in (
        batch_outputs,
        Outputs.concatenate([backend.compute_outputs([frame]) for frame in frames]),
    ):
        for name, actual_values, expected_values in zip(
            Outputs._fields, actual, expected, strict=True
        ):
            min_scale = _TRAINED_LOGIT_SCALE if model.training and name == "logits" else 0
            errors = compare_outputs(actual_values, expected_values, min_scale=min_scale)
            relative_error = errors.max_row_relative
            if not relative_error <= tolerance:
                return (
                    f"its {name} differ from the CPU's by {relative_error:.1%}; the tolerance "
                    f"is {tolerance:.1%}"
                    if np.isfinite(relative_error)
                    else f"its {name} overflow"
                )
    return _find_decision_mismatch(backend, frames, batch_outputs)


def _load_test_frames(precision: str) -> list[Frame]:
    samples = [load_frame(path) for path in find_images(SAMPLES)]
    if precision == "int8":
        return samples  # the int8 ranges clip extreme inputs by design
    # These images maximize the activations, and so overflow first.
    blocks = np.random.default_rng(0).integers(0, 2, (32, 32, 3), np.uint8) * np.uint8(255)
    extremes = blocks.repeat(8, 0).repeat(8, 1), np.zeros_like(blocks), np.full_like(blocks, 255)
    return samples + [Frame(image, "rgb") for image in extremes]


def _find_decision_mismatch(
    backend: TensorRTBackend, frames: list[Frame], outputs: Outputs
) -> str | None:
    """Run the CPU kernel on the engine's `outputs`, so that engine rounding masks no error."""
    if (rule := backend.rule) is None:
        return None
    cpu_decisions = apply_rule(rule, outputs)
    best_indices, scores, *_ = map(list, zip(*cpu_decisions, strict=True))
    decisions = backend.decide(frames)
    # Not the index itself: an engine need not round the same way twice, and two may be tied.
    rows = np.arange(len(frames))
    selected_logits = outputs.logits[rows, [decision[0] for decision in decisions]]
    actual = np.array([[decision[1] for decision in decisions], selected_logits])
    expected = np.array([scores, outputs.logits[rows, best_indices]])
    error = compare_outputs(actual, expected).max_scaled
    if error <= _KERNEL_TOLERANCE:
        return None
    return (
        f"score={rule.score!r}: the CUDA and CPU decision kernels differ by {error:.2g}; the "
        f"tolerance is {_KERNEL_TOLERANCE:g}"
    )
