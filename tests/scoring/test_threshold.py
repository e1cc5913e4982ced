import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcsdk


def compute_coverage(count, rank, fraction):
    """P(Binomial(count, share) >= rank), exactly."""
    terms = (math.comb(count, k) * fraction**k * (1 - fraction) ** (count - k) for k in range(rank))
    return 1 - sum(terms)


@pytest.mark.parametrize(("count", "rank"), [(59, 1), (100, 2), (300, 9), (1000, 39)])
def test_threshold_rank_matches_tabulated_values(count, rank):
    assert lcsdk.find_threshold(np.arange(count, 0, -1)) == rank


@given(st.integers(460, 900), st.integers(1, 30), st.sampled_from([80, 95, 99]))
def test_threshold_is_highest_that_meets_confidence(count, percent, confidence):
    rank = int(lcsdk.find_threshold(np.arange(1, count + 1), percent / 100, confidence / 100))
    coverage, next_coverage = (
        compute_coverage(count, k, Fraction(percent, 100)) for k in (rank, rank + 1)
    )
    assert coverage >= Fraction(confidence, 100) > next_coverage


@pytest.mark.parametrize("count", [59, 100, 1000])
def test_simulated_coverage_meets_confidence(count):
    # A uniform score's threshold is also its false-reject rate.
    runs = np.random.default_rng(count).random((2000, count))
    coverage = np.mean([lcsdk.find_threshold(scores) <= 0.05 for scores in runs])
    assert coverage >= 0.95 - 3 * math.sqrt(0.95 * 0.05 / len(runs))


def test_rank_follows_scene_count():
    scores = np.arange(1, 1001)
    actual = [lcsdk.find_threshold(scores, scene_count=count) for count in (59, 300, 5000)]
    assert actual == [1, 9, 39]
    with pytest.raises(lcsdk.Error, match=r"at least 59 .* got 10$"):
        lcsdk.find_threshold(scores, scene_count=10)


def test_rank_is_stable_for_a_million_scores():
    assert 49_000 < lcsdk.find_threshold(np.arange(1_000_000)) < 50_000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((range(58),), "at least 59"),
        ((range(298), 0.01), "at least 299"),
        (([np.nan] + [1] * 99,), "1 of the 100"),
        ((np.zeros((99, 2)),), r"\(N,\)"),
        ((range(99), 5), "0.05 for 5%"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(lcsdk.Error, match=message):
        lcsdk.find_threshold(*arguments)
