"""OpenMax (Bendale and Boult, CVPR 2016), the paper's baseline."""

import math
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lcsdk.array_types import Float64Array
from lcsdk.errors import InputError, SettingError
from lcsdk.openmax.class_statistics import MIN_TAIL_SIZE, compute_class_statistics
from lcsdk.openmax.distances import (
    compute_distance,
    compute_mean_softmax,
    compute_ranking_scores,
    compute_squared_norms,
)
from lcsdk.openmax.weibull import Weibull, compute_weibull_cdf, fit_weibull

# Sized so that the means gathered for one block of rows fit in the CPU cache.
_BLOCK_ELEMENTS = 1 << 17


@dataclass(frozen=True, eq=False)
class OpenMax:
    """Moves the top logits' mass to an unknown class when they lie far from their class's mean.

    Create one with `fit`. Logits are (N, K), or (N, crops, K).
    """

    means: Float64Array
    """(K, crops, K): each class's mean logits."""
    tails: Float64Array
    """(K, crops, tail): its largest distances from that mean, ascending after any NaN padding."""
    weibull: Weibull
    """Each part is (K, crops)."""
    alpha: int
    offset: float
    pooled: tuple[int, ...] = ()
    """The classes that use the pooled tail; only with `partial`."""
    unfitted: tuple[int, ...] = ()
    """The classes with no sample, whose logits are never revised; only with `partial`."""

    @classmethod
    def fit(
        cls,
        logits: ArrayLike,
        labels: ArrayLike,
        tail: int = 20,
        alpha: int = 10,
        *,
        offset: float = 10_000,
        partial: bool = False,
    ) -> "OpenMax":
        """Fit each class's mean and Weibull tail on its correctly classified samples.

        Args:
            logits: Training logits, (N, K) or (N, crops, K).
            labels: (N,) true class indices.
            tail: The number of largest distances per class to model.
            alpha: The number of top logits to revise; limited to K.
            offset: The Weibull location offset: 10000 in the reference code, 1 in libmr.
            partial: If True, a class with fewer than `tail` samples or a constant tail keeps its
                mean and uses a tail pooled over all classes; an empty class is never revised.

        Returns:
            The fitted estimator.

        Raises:
            lcsdk.Error: An argument is invalid, a logit is not finite, or a class cannot be fitted.
        """
        _check_settings(tail, alpha, offset)
        values = _convert_logits(logits)
        _, crop_count, class_count = values.shape
        means, tails, pooled = compute_class_statistics(values, labels, tail, partial)
        is_fitted = ~np.isnan(tails[:, 0, -1])
        # An infinite shift puts every distance below the tail.
        weibull = Weibull(
            *(np.full((class_count, crop_count), value) for value in (np.inf, 1.0, 0.0))
        )
        for parameter, fitted_values in zip(
            weibull, fit_weibull(tails[is_fitted], offset), strict=True
        ):
            parameter[is_fitted] = fitted_values
        unfitted = tuple(np.flatnonzero(~is_fitted).tolist())
        return cls(means, tails, weibull, min(alpha, class_count), float(offset), pooled, unfitted)

    def probabilities(self, logits: ArrayLike) -> Float64Array:
        """Compute the revised class probabilities.

        Args:
            logits: (N, K) or (N, crops, K), with the crop and class counts given to `fit`.

        Returns:
            (N, K + 1) probabilities, unknown last. A row with a non-finite logit is all NaN.

        Raises:
            lcsdk.Error: `logits` has another shape.
        """
        values = _convert_logits(logits)
        class_count, crop_count, _ = self.means.shape
        if values.shape[1:] != (crop_count, class_count):
            raise InputError(
                f"this OpenMax was fitted on {class_count} classes and {crop_count} crops per "
                f"image; got {values.shape[2]} and {values.shape[1]}"
            )
        result = np.empty((len(values), class_count + 1))
        block_size = max(1, _BLOCK_ELEMENTS // (self.alpha * crop_count * class_count))
        with np.errstate(all="ignore"):
            for start in range(0, len(values), block_size):
                result[start : start + block_size] = self._revise_logits(
                    values[start : start + block_size]
                )
        return result

    def predict(self, logits: ArrayLike) -> tuple[NDArray[np.int64], Float64Array]:
        """Compute `predicted` and `scores` for `lcsdk.evaluate`.

        Args:
            logits: As for `probabilities`.

        Returns:
            The most probable class and its probability; if that is the unknown class, -1 and the
            sum of the other classes' probabilities.

        Raises:
            lcsdk.Error: `logits` has another shape than in `fit`.
        """
        probabilities = self.probabilities(logits)
        predicted, max_probability = probabilities.argmax(axis=1), probabilities.max(axis=1)
        is_unknown = (predicted == len(self.means)) | np.isnan(max_probability)
        return np.where(is_unknown, -1, predicted), np.where(
            is_unknown, 1 - max_probability, max_probability
        )

    @cached_property
    def _class_parameters(self) -> Float64Array:
        """Each class's squared norm and Weibull parameters, stacked for a single gather."""
        return np.stack([compute_squared_norms(self.means), *self.weibull])

    @cached_property
    def _rank_weights(self) -> Float64Array:
        """From the lowest of the top classes to the highest."""
        return (np.arange(1.0, self.alpha + 1) / self.alpha)[:, None]

    def _revise_logits(self, values: NDArray[Any]) -> Float64Array:
        row_count, crop_count, class_count = values.shape
        revised = np.empty((row_count, crop_count, class_count + 1))
        logits = revised[..., :class_count]
        logits[...] = values
        # Only the top classes are revised, so the other distances are never computed.
        ranking_scores, rows = compute_ranking_scores(logits), np.arange(row_count)[:, None]
        top_indices = ranking_scores.argpartition(-self.alpha, axis=1)[:, -self.alpha :]
        top_indices = top_indices[rows, ranking_scores[rows, top_indices].argsort(axis=1)]

        mean_squares, *weibull = self._class_parameters[:, top_indices]
        products = (self.means[top_indices].swapaxes(1, 2) @ logits[..., None])[..., 0].swapaxes(
            1, 2
        )
        distances = compute_distance(products, compute_squared_norms(logits)[:, None], mean_squares)
        top_logits = logits[rows, :, top_indices]
        unknown_mass = (
            top_logits
            * compute_weibull_cdf(distances, Weibull(*weibull), self.offset)
            * self._rank_weights
        )
        logits[rows, :, top_indices] = top_logits - unknown_mass
        revised[..., class_count] = unknown_mass.sum(axis=1)
        return compute_mean_softmax(revised)


def _convert_logits(logits: Any) -> NDArray[Any]:
    try:
        values = np.asarray(logits.detach() if hasattr(logits, "detach") else logits)
    except (TypeError, ValueError) as error:
        raise InputError(f"logits must be an array of numbers: {error}") from error
    if values.dtype.kind not in "fiu" or values.ndim not in (2, 3) or 0 in values.shape[1:]:
        raise InputError(
            "logits must be numbers of shape (N, K) or (N, crops, K); "
            f"got {values.dtype} of shape {values.shape}"
        )
    return values if values.ndim == 3 else values[:, None]


def _check_settings(tail: int, alpha: int, offset: float) -> None:
    for name, value, min_value in ("tail", tail, MIN_TAIL_SIZE), ("alpha", alpha, 1):
        if not isinstance(value, Integral) or value < min_value:
            raise SettingError(f"{name} must be an integer of at least {min_value}; got {value!r}")
    if not isinstance(offset, Real) or not 0 < float(offset) < math.inf:
        raise SettingError(f"offset must be above 0, such as 10000 or 1; got {offset!r}")
