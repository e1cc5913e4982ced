import tracemalloc
from itertools import pairwise

import numpy as np
import pytest

from lcsdk import Error, Result
from lcsdk.streaming import TrackVoter


def create_result(symbol):
    """A letter is a class, "." unknown, "_" the background and "!" an error."""
    if symbol == "!":
        return Result.from_error("empty box")
    return Result(symbol.isalpha(), symbol, 0, 1, 0, background=symbol == "_")


def vote_on_track(symbols):
    voter = TrackVoter()
    results = [voter.update_tracks([7], [create_result(symbol)])[0] for symbol in symbols]
    return "".join(
        r.label or {"error": "!", "background": "_"}.get(r.outcome, ".") for r in results
    )


@pytest.mark.parametrize(
    ("symbols", "expected"),
    [
        ("aa.aba.a", "aaaaaaaa"),
        ("..a..a..", "........"),
        (".aaa", "..aa"),
        ("abcabcabc", "aa......."),
        ("!a!!!a", "!aaaaa"),
        ("__._", "____"),
        ("aabbbbb", "aaaabbb"),
    ],
)
def test_track_follows_majority(symbols, expected):
    assert vote_on_track(symbols) == expected


def test_even_flicker_rarely_changes_decision():
    decisions = vote_on_track(np.random.default_rng(0).choice(["a", "."], 1000).tolist())
    assert not any(a != b for a, b in pairwise(decisions[100:]))


def test_tracks_are_independent_and_untracked_results_pass_through():
    voter = TrackVoter()
    voter.update_tracks(np.array([1, 2, -1]), list(map(create_result, "abc")))
    results = voter.update_tracks([2, 1, -1, None], list(map(create_result, "..de")))
    assert [result.label for result in results] == ["b", "a", "d", "e"]
    assert voter.update_tracks(None, []) == []
    with pytest.raises(Error, match="1 entries, but results has 0"):
        voter.update_tracks([1], [])


def test_memory_is_bounded_and_active_track_is_kept():
    voter, sizes = TrackVoter(50), []
    known, unknown = map(create_result, "a.")
    tracemalloc.start()
    for start in 1, 1001:
        for track_id in range(start, start + 1000):
            voter.update_tracks([0, track_id], [known, known])
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000
    assert [r.label for r in voter.update_tracks([0, 1], [unknown, unknown])] == ["a", None]
