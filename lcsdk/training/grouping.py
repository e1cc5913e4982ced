"""Groups unlabeled images by their embeddings, so that each group can be named as a class."""

import numpy as np

from lcsdk.array_types import Float32Array, Int64Array
from lcsdk.training.clustering import build_dendrogram, compute_means
from lcsdk.training.head import normalize_rows

_MAX_GROUP_COUNT = 100
_MIN_MEAN_GROUP_SIZE = 5
_MAX_SILHOUETTE_POINTS = 2000


def cluster_embeddings(embeddings: Float32Array, group_count: int | None = None) -> Int64Array:
    """Return a group index for each row of `embeddings`, (N, D). Group 0 is the largest.

    With `group_count=None`, the count with the best silhouette coefficient is chosen.
    """
    points = normalize_rows(embeddings)
    dendrogram = build_dendrogram(points)
    if group_count is None:
        rows = np.random.default_rng(0).permutation(len(points))[:_MAX_SILHOUETTE_POINTS]
        counts = range(2, min(_MAX_GROUP_COUNT, len(points) // _MIN_MEAN_GROUP_SIZE) + 1)
        group_count = max(
            counts,
            key=lambda count: _compute_silhouette(points[rows], dendrogram.cut(count)[rows]),
            default=1,
        )
    groups = dendrogram.cut(group_count)
    return np.argsort(np.argsort(-np.bincount(groups), kind="stable"))[groups]


def _compute_silhouette(points: Float32Array, groups: Int64Array) -> float:
    """Return the mean silhouette coefficient under the cosine distance."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return 0
    # A point's mean cosine to a group is its product with the group's mean.
    distances = 1 - points @ compute_means(points, groups).T
    own = np.arange(len(points)), groups
    inner = distances[own] * sizes[groups] / np.maximum(sizes[groups] - 1, 1)
    distances[own] = np.inf
    outer = distances.min(axis=1)
    coefficients = (outer - inner) / np.maximum(np.maximum(inner, outer), 1e-6)
    return float(np.where(sizes[groups] > 1, coefficients, 0).mean())
