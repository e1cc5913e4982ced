from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk.training.clustering import build_dendrogram
from lcsdk.training.grouping import cluster_embeddings


def cluster_by_definition(points, cluster_count):
    """Merge the pair of clusters that adds least to the sum of squares, repeatedly."""

    def sum_squares(rows):
        return ((points[rows] - points[rows].mean(axis=0)) ** 2).sum()

    clusters = [[row] for row in range(len(points))]
    while len(clusters) > cluster_count:
        first, second = min(
            combinations(clusters, 2),
            key=lambda pair: sum_squares(pair[0] + pair[1]) - sum(map(sum_squares, pair)),
        )
        clusters.remove(second)
        first += second
    return {frozenset(rows) for rows in clusters}


def get_partition(groups):
    return {frozenset(np.flatnonzero(groups == group).tolist()) for group in set(groups)}


def create_blobs(sizes):
    random = np.random.default_rng(0)
    groups = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    points = random.normal(size=(len(sizes), 32))[groups] + random.normal(0, 0.3, (len(groups), 32))
    return points.astype(np.float32), groups


@given(st.integers(0, 1000), st.integers(1, 12), st.integers(1, 14))
def test_dendrogram_matches_the_definition_of_ward_clustering(seed, point_count, cluster_count):
    points = np.random.default_rng(seed).normal(size=(point_count, 3)).astype(np.float32)
    actual = get_partition(build_dendrogram(points).cut(cluster_count))
    assert actual == cluster_by_definition(points, cluster_count)


def test_points_beyond_the_leaf_limit_are_clustered_through_leaves():
    points, expected = create_blobs([300, 200, 100])
    dendrogram = build_dendrogram(points, max_leaf_count=30)
    assert len(dendrogram.merges) < 30
    assert get_partition(dendrogram.cut(3)) == get_partition(expected)


def test_near_duplicates_count_as_one_cluster():
    points = np.eye(4, dtype=np.float32).repeat(5, axis=0)
    points += np.random.default_rng(0).normal(0, 0.01, points.shape)
    assert build_dendrogram(points).count_clusters(0.03) == 4
    assert build_dendrogram(points).count_clusters(0) == 20
    assert build_dendrogram(points).count_clusters(9) == 1


def test_group_count_is_chosen_and_groups_are_ordered_by_size():
    points, expected = create_blobs([40, 30, 20, 10])
    assert cluster_embeddings(points).tolist() == expected.tolist()
    assert set(cluster_embeddings(points, 2)) == {0, 1}


@pytest.mark.parametrize("count", [1, 2, 30])
def test_identical_embeddings_are_grouped_without_an_error(count):
    assert cluster_embeddings(np.ones((count, 8), np.float32)).max() <= 1
