"""Weibull distributions fitted to many tails at once, by maximum likelihood."""

from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float64Array

_MAX_ITERATIONS = 100
_TOLERANCE = 1e-13


class Weibull(NamedTuple):
    """The distribution of `distance - shift + offset`, with scale `offset * exp(log_scale)`.

    With an offset of 10000 the shape is near 1e5 and powers overflow, so all work is in log space.
    """

    shift: Float64Array
    shape: Float64Array
    log_scale: Float64Array


def fit_weibull(tails: Float64Array, offset: float) -> Weibull:
    """Fit one distribution per row of the last axis. NaN pads a row; no row may be constant."""
    is_present = ~np.isnan(tails)
    count = is_present.sum(axis=-1)
    shift = np.nanmin(tails, axis=-1)
    logs = np.log1p((tails - shift[..., None]) / offset)
    span = np.nanmax(logs, axis=-1)
    normalized = np.where(is_present, logs / span[..., None] - 1, 0)  # from -1 to 0
    mean = normalized.sum(axis=-1) / count

    # The likelihood equation rises with b = 1 / (shape * span): Newton's method, kept in a bracket.
    low, high, b = np.zeros_like(mean), -mean, -mean / 2
    for _ in range(_MAX_ITERATIONS):
        weights = np.exp(normalized / b[..., None]) * is_present
        total = weights.sum(axis=-1)
        weighted_mean = (weights * normalized).sum(axis=-1) / total
        variance = (weights * normalized**2).sum(axis=-1) / total - weighted_mean**2
        residual = b + mean - weighted_mean
        if (np.abs(residual) <= _TOLERANCE).all():
            break
        low, high = np.where(residual < 0, b, low), np.where(residual > 0, b, high)
        newton = b - residual / (1 + variance / b**2)
        b = np.where((newton >= low) & (newton <= high) & (newton > 0), newton, (low + high) / 2)
    return Weibull(shift, 1 / (span * b), span * (1 + b * np.log(total / count)))


def compute_weibull_cdf(distances: Float64Array, weibull: Weibull, offset: float) -> Float64Array:
    """Return the CDF at each distance. The caller suppresses overflow and log(0) warnings."""
    logs = np.log1p(np.maximum((distances - weibull.shift) / offset, -1))
    probabilities: Float64Array = -np.expm1(-np.exp(weibull.shape * (logs - weibull.log_scale)))
    return probabilities
