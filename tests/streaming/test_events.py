from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk import Error, Result
from lcsdk.streaming import EventTracker, Status
from tests.support import synthetic

FRAME = synthetic.create_frame("red")


def track_events(label_sequence, fps=30, hold=0.5):
    """In `label_sequence`, a letter is a class, "." unknown, "_" the background, "!" an error
    and "-" an outage."""
    tracker, events = EventTracker(hold), []
    for index, symbol in enumerate(label_sequence):
        error = "NaN" if symbol == "!" else None
        result = Result(
            symbol.isalpha(), symbol, 0, 0, 0, error, False, index, index / fps, symbol == "_"
        )
        update = Status(False, index / fps, "gone") if symbol == "-" else (FRAME, result)
        if event := tracker.update(update):
            events.append((event.label or event.kind, round(event.time * fps)))
    return events


def test_tracker_emits_each_change_once_with_start_time():
    label_sequence = "a" * 60 + "." * 60 + "b" * 60 + "a" * 60
    assert track_events(label_sequence) == [("a", 0), ("unknown", 60), ("b", 120), ("a", 180)]


def test_background_is_distinct_from_unknown():
    label_sequence = "_" * 30 + "." * 30 + "_" * 30 + "a" * 30
    expected = [("background", 0), ("unknown", 30), ("background", 60), ("a", 90)]
    assert track_events(label_sequence) == expected


def test_tracker_ignores_flicker():
    flicker = "".join(np.random.default_rng(0).choice(["a", "."], 900))
    assert track_events("a" * 30 + flicker) == [("a", 0)]
    assert track_events("." * 30 + flicker) == [("unknown", 0)]


def test_tracker_emits_event_despite_isolated_unknown_frames():
    assert track_events("aaaaaaaaa." * 10) == [("a", 0)]


def test_tracker_ignores_short_transition_between_classes():
    assert track_events("a" * 30 + "..x..y." + "b" * 30) == [("a", 0), ("b", 37)]


def test_tracker_emits_unknown_for_unstable_labels():
    assert track_events("a" * 30 + "xy.z" * 100) == [("a", 0), ("unknown", 30)]


def test_fault_is_immediate_and_resets_state():
    label_sequence = "a" * 30 + "-" * 9 + "a" * 30 + "!a" * 30 + "." * 30
    assert track_events(label_sequence) == [
        ("a", 0),
        ("fault", 30),
        ("a", 39),
        ("fault", 69),
        ("unknown", 129),
    ]


@pytest.mark.parametrize("options", [{"fps": 0.2}, {"hold": 0}])
def test_event_requires_three_frames(options):
    assert track_events("aaaabaabbaaaa....", **options) == [("a", 0), ("unknown", 13)]


@given(st.lists(st.tuples(st.sampled_from("ab.!-"), st.integers(1, 40)), max_size=12))
def test_events_match_label_sequence(runs):
    label_sequence = "".join(symbol * length for symbol, length in runs)
    events = track_events(label_sequence)
    assert all(label_sequence[start] == name for name, start in events if len(name) == 1)
    names = [name for name, _ in events]
    assert all(a != b or a == "fault" for a, b in pairwise(names))
    if runs and runs[-1][1] > 16:
        last = label_sequence[-1]
        assert names[-1] == {".": "unknown", "!": "fault", "-": "fault"}.get(last, last)


@pytest.mark.parametrize("hold", [-1, float("nan"), float("inf")])
def test_tracker_rejects_invalid_hold(hold):
    with pytest.raises(Error, match="hold must be"):
        EventTracker(hold)


def test_stream_yields_events(color_recognizer, video_path):
    events = list(color_recognizer.stream(video_path).events())
    assert [(e.kind, e.label, e.time) for e in events] == [
        ("known", "red", 0),
        ("unknown", None, 1),
        ("known", "blue", 2),
    ]
    assert all(color_recognizer(event.image).score == event.result.score for event in events)
