"""Runs a graph on synthetic inputs, to verify what was inferred from its structure."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from lcsdk.adapters import onnx_runtime
from lcsdk.array_types import Float32Array
from lcsdk.errors import ModelError
from lcsdk.graph.definition import INPUT, Head
from lcsdk.graph.importer import inputs
from lcsdk.graph.importer.outputs import LinearLayer

_PROBE_COUNT = 3


class ProbeResult(NamedTuple):
    class_count: int
    batch_size: int | None
    head: Head | None


def probe_graph(
    model: ModelProto, image: inputs.ImageInput, linear: LinearLayer | None
) -> ProbeResult:
    """Run `model`, whose outputs must be the logits and, with `linear`, its input and weight.

    Makes the batch size dynamic if that leaves the logits unchanged.
    """
    batch = image.exported_batch_size
    images = _generate_probe_images(image)
    batches = [np.repeat(probe_image[None], batch, axis=0) for probe_image in images]
    batch_outputs = _run_batches(model, batches)
    class_count = count_classes(batch_outputs[0][0].shape, batch)
    logits = np.stack([outputs[0].reshape(batch, -1)[0] for outputs in batch_outputs])
    _reject_probabilities(logits)

    head = None
    if linear is not None:
        features = np.stack(
            [outputs[1].reshape(-1)[: outputs[1].size // batch] for outputs in batch_outputs]
        )
        weight = batch_outputs[0][2] if linear.classes_first else batch_outputs[0][2].T
        head = _verify_head(logits, features, weight.reshape(len(weight), -1))
    return ProbeResult(
        class_count, None if _try_dynamic_batch(model, image, images, logits) else batch, head
    )


def measure_shapes(model: ModelProto, image: inputs.ImageInput) -> list[tuple[int, ...]]:
    """Return the shape of each output, for a batch of the exported size."""
    batch = np.repeat(_generate_probe_images(image)[:1], image.exported_batch_size, axis=0)
    return [output.shape for output in _run_batches(model, [batch])[0]]


def _generate_probe_images(image: inputs.ImageInput) -> NDArray[Any]:
    """Return noise images of different brightness, which stay distinct after average pooling."""
    noise = np.random.default_rng(0).random(image.get_shape(_PROBE_COUNT), np.float32)
    scaled_noise = noise * np.array([0.4, 0.7, 1], np.float32).reshape(-1, 1, 1, 1)
    images: NDArray[Any] = (scaled_noise * (255 if image.dtype == "uint8" else 2)).astype(
        image.dtype
    )
    return images


def _run_batches(model: ModelProto, batches: list[NDArray[Any]]) -> list[list[Float32Array]]:
    session = onnx_runtime.open_session(model.SerializeToString(), optimize=False)
    with onnx_runtime.translate_errors():
        return [session.run(None, {INPUT: batch}) for batch in batches]


def count_classes(shape: tuple[int, ...], batch: int) -> int:
    dimensions = [size for size in (shape[1:] if shape[:1] == (batch,) else shape) if size != 1]
    if not dimensions:
        raise ModelError(
            "it has a single output, such as one sigmoid, which ranks two classes but cannot "
            "indicate that an image is neither. Train it with one logit for each class"
        )
    if len(dimensions) > 1 or dimensions[0] == 0 or np.prod(shape) != batch * dimensions[0]:
        raise ModelError(
            f"its output has the shape {shape}, so it is not a classifier: expected one value for "
            "each class. For a detector, classify its boxes with a separate model"
        )
    return dimensions[0]


def _reject_probabilities(logits: Float32Array) -> None:
    values = logits.astype(np.float64)
    if not np.isfinite(values).all():
        return
    totals = values.sum(axis=1)
    is_probability = values.min() >= 0 and any(
        np.allclose(totals, total, rtol=2e-3) for total in (1, 100)
    )
    is_log_probability = np.allclose(np.logaddexp.reduce(values, axis=1), 0, atol=2e-3)
    if is_probability or is_log_probability:
        raise ModelError(
            "its output is probabilities, and the logits cannot be recovered from its graph. "
            "Export it without the final softmax"
        )


def _verify_head(logits: Float32Array, features: Float32Array, weight: Float32Array) -> Head | None:
    """Return the head if the residual `logits - features @ weight.T`, its bias, is constant."""
    if weight.shape != (logits.shape[1], features.shape[1]):
        return None
    with np.errstate(all="ignore"):
        residuals = logits - features.astype(np.float64) @ weight.T
        is_constant = np.ptp(residuals, axis=0).max() <= 0.02 * np.abs(logits).max()
    if not (is_constant and np.isfinite(residuals).all()):
        return None
    return Head(np.array(weight, order="C"), residuals.mean(axis=0).astype(np.float32))


def _try_dynamic_batch(
    model: ModelProto, image: inputs.ImageInput, images: NDArray[Any], logits: Float32Array
) -> bool:
    replaced = inputs.make_reshapes_dynamic(model.graph, image.exported_batch_size)
    inputs.set_batch_size(model.graph, image, None)
    try:
        batched, first = (outputs[0] for outputs in _run_batches(model, [images, images[:1]]))
        actual = np.concatenate([batched.ravel(), first.ravel()])
        expected = np.concatenate([logits.ravel(), logits[0]])
        tolerance = 1e-3 * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        if actual.shape == expected.shape and np.allclose(actual, expected, 0, tolerance, True):
            return True
    except ModelError:
        pass  # some other node hard-codes the batch size too
    inputs.restore_reshapes(model.graph, replaced)
    inputs.set_batch_size(model.graph, image, image.exported_batch_size)
    return False
