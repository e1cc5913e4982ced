"""Arithmetic shared by OpenMax's fitting and prediction. Logits are (N, crops, K)."""

import numpy as np

from lcsdk.array_types import Float64Array

EUCLIDEAN_UNIT = 200


def compute_squared_norms(vectors: Float64Array) -> Float64Array:
    squares: Float64Array = np.einsum("...k,...k->...", vectors, vectors)
    return squares


def compute_distance(
    products: Float64Array, squares: Float64Array, mean_squares: Float64Array
) -> Float64Array:
    """Return the reference code's Euclidean plus cosine distance. A zero vector's cosine is 0."""
    euclidean = np.sqrt(np.maximum(squares + mean_squares - 2 * products, 0))
    cosine = products / np.maximum(np.sqrt(squares * mean_squares), 1e-300)
    mixed: Float64Array = euclidean / EUCLIDEAN_UNIT + (1 - cosine)
    return mixed


def compute_mean_softmax(logits: Float64Array) -> Float64Array:
    powers = logits - logits.max(axis=2, keepdims=True)
    np.exp(powers, out=powers)
    mean: Float64Array = np.einsum("nck,nc->nk", powers, 1 / (powers.sum(axis=2) * logits.shape[1]))
    return mean


def compute_ranking_scores(logits: Float64Array) -> Float64Array:
    """(N, K) values that rank the classes as the softmax averaged over crops does."""
    return logits[:, 0] if logits.shape[1] == 1 else compute_mean_softmax(logits)
