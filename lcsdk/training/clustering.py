"""Ward clustering of embeddings, in time linear in their number."""

from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float32Array, Float64Array, Int64Array

# Ward's algorithm is cubic here, so more points are first assigned to this many leaves.
DEFAULT_MAX_LEAF_COUNT = 512
_KMEANS_ITERATIONS = 3
_BLOCK_ROWS = 4096


class Dendrogram(NamedTuple):
    """The merges of an agglomerative clustering, in order."""

    leaves: Int64Array
    """The leaf of each point."""
    merges: Int64Array
    """(leaf count - 1, 2): the cluster named by the second leaf joins that of the first."""
    distances: Float64Array
    """The squared distance between the centroids of the two clusters of each merge."""

    def cut(self, cluster_count: int) -> Int64Array:
        """Return each point's cluster, numbered from 0, for at most `cluster_count` clusters."""
        roots = np.arange(len(self.merges) + 1)
        for target, source in self.merges[: max(0, len(roots) - cluster_count)][::-1]:
            roots[source] = roots[target]
        return np.unique(roots, return_inverse=True)[1][self.leaves].astype(np.int64)

    def count_clusters(self, max_distance: float) -> int:
        """Return the clusters that remain before the first merge over `max_distance`, squared."""
        too_distant = np.flatnonzero(self.distances > max_distance)
        return len(self.merges) + 1 - int(too_distant[0]) if len(too_distant) else 1


def build_dendrogram(
    points: Float32Array, max_leaf_count: int = DEFAULT_MAX_LEAF_COUNT
) -> Dendrogram:
    """Cluster `points`, (N, D) with N >= 1, by Ward's criterion, and return the merges.

    More than `max_leaf_count` points are first reduced to that many leaves by k-means.
    """
    leaves = _assign_leaves(points, max_leaf_count)
    sizes = np.bincount(leaves).astype(np.float64)
    centroids = compute_means(points, leaves).astype(np.float64)
    squares = (centroids**2).sum(axis=1)
    distances = np.maximum(squares[:, None] + squares - 2 * centroids @ centroids.T, 0)
    np.fill_diagonal(distances, np.inf)
    costs = distances / (1 / sizes[:, None] + 1 / sizes)
    merges, merge_distances = np.empty((len(sizes) - 1, 2), np.int64), np.empty(len(sizes) - 1)
    for step in range(len(merges)):
        target, source = merges[step] = divmod(int(costs.argmin()), len(sizes))
        distance = merge_distances[step] = distances[target, source]
        sizes[target] += sizes[source]
        weight = sizes[source] / sizes[target]
        # The Lance-Williams update of centroid distances; merged leaves stay at infinity.
        row = (1 - weight) * (distances[target] - weight * distance) + weight * distances[source]
        distances[target] = distances[:, target] = row
        costs[target] = costs[:, target] = row / (1 / sizes[target] + 1 / sizes)
        distances[:, source] = costs[source] = costs[:, source] = np.inf
    return Dendrogram(leaves, merges, merge_distances)


def compute_means(points: Float32Array, groups: Int64Array) -> Float32Array:
    """Return the mean of the `points` of each distinct value of `groups`, in ascending order."""
    order = np.argsort(groups, kind="stable")
    starts = np.unique(groups[order], return_index=True)[1]
    return np.array([points[rows].mean(axis=0) for rows in np.split(order, starts[1:])])


def _assign_leaves(points: Float32Array, max_leaf_count: int) -> Int64Array:
    if len(points) <= max_leaf_count:
        return np.arange(len(points))
    centroids = points[np.random.default_rng(0).choice(len(points), max_leaf_count, replace=False)]
    for _ in range(_KMEANS_ITERATIONS):
        offsets = (centroids**2).sum(axis=1) / 2
        blocks = np.split(points, range(_BLOCK_ROWS, len(points), _BLOCK_ROWS))
        nearest = np.concatenate([(block @ centroids.T - offsets).argmax(1) for block in blocks])
        centroids = compute_means(points, nearest)
    return np.unique(nearest, return_inverse=True)[1].astype(np.int64)
