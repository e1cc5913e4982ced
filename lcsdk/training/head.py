"""Fits the head in closed form: a whitened cosine plus a kernel ridge regression.

docs/train.md gives the formulas, and the data on which the constants were chosen.
"""

from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float32Array, Int64Array
from lcsdk.models.training_set import UNKNOWN
from lcsdk.training.clustering import compute_means

KERNEL_GAMMA = 6.0
_RIDGE = 1.0
# The weight of the within-class covariance against the identity.
_COVARIANCE_WEIGHT = 0.3
# The fraction of the mean embedding that is subtracted. With 1, a single class has no direction.
_CENTERING = 0.5
# An unknown example must cancel the cosine term, so its target is this multiple of that term.
_UNKNOWN_TARGET = -3.0
# Gives the logits the range of an ordinary classifier's, which reduced JPEG decoding assumes.
_LOGIT_SCALE = 10.0
_MIN_VARIANCE = 1e-9
_BLOCK_ROWS = 2048


class Samples(NamedTuple):
    """Embeddings at unit length, each with its class index or `UNKNOWN`."""

    embeddings: Float32Array
    targets: Int64Array

    def select_rows(self, rows: np.ndarray) -> "Samples":
        """Return the samples at `rows`, which are indices or a mask."""
        return Samples(self.embeddings[rows], self.targets[rows])


class HeadWeights(NamedTuple):
    """With z = unit((x - center) @ projection), the logits are
    z @ prototypes + exp(KERNEL_GAMMA * (z @ landmarks - 1)) @ coefficients + bias."""

    center: Float32Array
    projection: Float32Array
    prototypes: Float32Array
    landmarks: Float32Array
    coefficients: Float32Array
    bias: Float32Array

    def compute_logits(self, embeddings: Float32Array) -> Float32Array:
        """Return the (N, K) logits of (N, D) `embeddings`."""
        parts = []
        for block in np.split(embeddings, range(_BLOCK_ROWS, len(embeddings), _BLOCK_ROWS)):
            whitened = normalize_rows((block - self.center) @ self.projection)
            kernel = _compute_kernel(whitened, self.landmarks)
            parts.append(whitened @ self.prototypes + kernel @ self.coefficients + self.bias)
        return np.concatenate(parts)


def fit_head(samples: Samples, landmarks: Samples) -> HeadWeights:
    """Return the head for `samples`, which hold every class index from 0 to the highest.

    The kernel term is fitted on `landmarks`: the samples themselves, or fewer that represent them.
    """
    embeddings, targets = samples.select_rows(samples.targets != UNKNOWN)
    means = compute_means(embeddings, targets)
    center = _CENTERING * means.mean(axis=0)
    projection = _compute_whitening(embeddings - means[targets])
    prototypes = normalize_rows((means - center) @ projection)

    points = normalize_rows((landmarks.embeddings - center) @ projection)
    is_unknown = landmarks.targets == UNKNOWN
    expected = (landmarks.targets[:, None] == np.arange(len(means))).astype(np.float32)
    expected[is_unknown] = _UNKNOWN_TARGET * np.maximum(points[is_unknown] @ prototypes.T, 0)
    gram = _compute_kernel(points, points.T)
    gram[np.diag_indices_from(gram)] += _RIDGE
    coefficients = np.linalg.solve(gram, expected)
    return HeadWeights(
        center,
        projection,
        _LOGIT_SCALE * prototypes.T,
        points.T,
        (_LOGIT_SCALE * coefficients).astype(np.float32),
        np.zeros(len(means), np.float32),
    )


def normalize_rows(rows: Float32Array) -> Float32Array:
    """Return `rows` at unit length. A row of zeros stays zero."""
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.maximum(lengths, 1e-12), np.float32)


def _compute_kernel(points: Float32Array, landmarks: Float32Array) -> Float32Array:
    return np.exp(np.float32(KERNEL_GAMMA) * (points @ landmarks - np.float32(1)))


def _compute_whitening(residuals: Float32Array) -> Float32Array:
    """Return W such that W @ W.T inverts the shrunk covariance, scaled to a mean variance of 1."""
    covariance = residuals.T @ residuals
    covariance *= _COVARIANCE_WEIGHT / max(float(covariance.diagonal().mean()), _MIN_VARIANCE)
    covariance[np.diag_indices_from(covariance)] += 1 - _COVARIANCE_WEIGHT
    return np.linalg.inv(np.linalg.cholesky(covariance)).T.astype(np.float32)
