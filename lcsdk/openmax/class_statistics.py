"""Each class's mean logits, and the tail of its samples' distances from that mean."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lcsdk.array_types import Float64Array
from lcsdk.errors import InputError
from lcsdk.openmax.distances import compute_distance, compute_ranking_scores, compute_squared_norms

MIN_TAIL_SIZE = 3  # two samples are equidistant from their mean

# The rounding error between distances that are mathematically equal.
_CONSTANT_TAIL_TOLERANCE = 1e-12


def compute_class_statistics(
    logits: NDArray[Any], labels: ArrayLike, tail_size: int, partial: bool
) -> tuple[Float64Array, Float64Array, tuple[int, ...]]:
    """Return the means, the tails (NaN for an empty class) and the classes with a pooled tail."""
    _, crop_count, class_count = logits.shape
    truth = _validate_labels(labels, len(logits), class_count)
    means = np.zeros((class_count, crop_count, class_count))
    tails = np.full((class_count, crop_count, tail_size), np.nan)
    sample_counts = np.zeros(class_count, int)
    for index, class_logits, squared_norms in _iterate_correct_samples(logits, truth):
        sample_counts[index], means[index] = len(class_logits), class_logits.mean(axis=0)
        if len(class_logits) >= tail_size:
            products = np.einsum("nck,ck->nc", class_logits, means[index])
            distances = compute_distance(
                products, squared_norms, compute_squared_norms(means[index])
            )
            tails[index] = np.sort(distances, axis=0)[-tail_size:].T

    is_invalid = ~_is_varying(tails)
    pooled = is_invalid & (sample_counts > 0)
    if pooled.any() and partial:
        pooled_tail = _compute_pooled_tail(logits, truth, tail_size)
        if pooled_tail.shape[1] < MIN_TAIL_SIZE or not _is_varying(pooled_tail):
            raise _create_fit_error(
                pooled, sample_counts, tail_size, "Add samples: there are too few even to pool"
            )
        tails[pooled] = np.nan
        tails[pooled, :, -pooled_tail.shape[1] :] = pooled_tail
    elif is_invalid.all() or (is_invalid.any() and not partial):
        advice = "Add samples" if partial else "Add samples, lower tail=, or pass partial=True"
        raise _create_fit_error(is_invalid, sample_counts, tail_size, advice)
    return means, tails, tuple(np.flatnonzero(pooled).tolist())


def _iterate_correct_samples(
    logits: NDArray[Any], truth: NDArray[Any]
) -> Iterator[tuple[int, Float64Array, Float64Array]]:
    """Yield each class's index, correctly classified logits and their squared norms.

    Only one class's logits are copied at a time.
    """
    order = truth.argsort(kind="stable")
    present, starts = np.unique(truth[order], return_index=True)
    for index, rows in zip(present.tolist(), np.split(order, starts[1:]), strict=False):
        class_logits = logits[rows].astype(np.float64)
        squared_norms = compute_squared_norms(class_logits)
        if not np.isfinite(squared_norms).all():
            raise InputError(f"class {index} has logits that are NaN or infinite")
        is_correct = compute_ranking_scores(class_logits).argmax(axis=1) == index
        if is_correct.any():
            yield (
                (index, class_logits, squared_norms)
                if is_correct.all()
                else (index, class_logits[is_correct], squared_norms[is_correct])
            )


def _compute_pooled_tail(logits: NDArray[Any], truth: NDArray[Any], tail_size: int) -> Float64Array:
    """Return the tail of leave-one-out distances; a small class's own mean biases them low."""
    parts = [np.empty((0, logits.shape[1]))]
    for _, class_logits, squared_norms in _iterate_correct_samples(logits, truth):
        if len(class_logits) > 1:
            other_means = (class_logits.sum(axis=0) - class_logits) / (len(class_logits) - 1)
            parts.append(
                compute_distance(
                    (class_logits * other_means).sum(axis=2),
                    squared_norms,
                    compute_squared_norms(other_means),
                )
            )
    return np.sort(np.concatenate(parts), axis=0)[-tail_size:].T


def _is_varying(tails: Float64Array) -> Any:
    """Return whether the tail is non-constant in every crop; False for NaN."""
    return (tails[..., -1] - tails[..., 0] > _CONSTANT_TAIL_TOLERANCE).all(axis=-1)


def _validate_labels(labels: ArrayLike, sample_count: int, class_count: int) -> NDArray[Any]:
    truth = np.asarray(labels)
    if truth.dtype.kind not in "iu" or truth.shape != (sample_count,):
        raise InputError(
            f"labels must be {sample_count} class indices, one for each row of logits; "
            f"got {truth.dtype} of shape {truth.shape}"
        )
    if len(invalid_values := truth[(truth < 0) | (truth >= class_count)]):
        raise InputError(f"labels must be from 0 to {class_count - 1}; got {invalid_values[0]}")
    return truth


def _create_fit_error(
    is_invalid: NDArray[np.bool_], sample_counts: NDArray[Any], tail_size: int, advice: str
) -> InputError:
    reasons = [
        f"class {index} has {sample_counts[index]} correctly classified samples of the "
        f"{tail_size} needed"
        if sample_counts[index] < tail_size
        else f"class {index} has a constant tail, as copies of one sample give"
        for index in np.flatnonzero(is_invalid)
    ]
    suffix = f"; and {len(reasons) - 3} more classes" if len(reasons) > 3 else ""
    return InputError(f"cannot fit OpenMax: {'; '.join(reasons[:3])}{suffix}. {advice}")
