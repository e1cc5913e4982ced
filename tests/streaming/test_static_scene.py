import itertools
import math
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk import Result
from lcsdk.images.frame import Frame
from lcsdk.images.statistics import create_thumbnail
from lcsdk.streaming import Live, static_scene
from tests.support import synthetic

SCENE = synthetic.create_frame("red", 360, 640)
THUMBNAIL = create_thumbnail(Frame(SCENE, "bgr"))
NOISY_FRAMES = list(
    (SCENE + np.random.default_rng(0).normal(0, 4, (3, *SCENE.shape))).clip(0, 255).astype(np.uint8)
)


def generate_live_frames(frames):
    for frame in frames:
        yield frame
        time.sleep(0.005)


def list_reused(recognizer, frames, **options):
    return [result.reused for _, result in recognizer.stream(frames, **options)]


def test_reuse_is_default_for_live_sources_only(color_recognizer):
    frames = NOISY_FRAMES * 10
    assert not any(list_reused(color_recognizer, frames))
    assert not any(list_reused(color_recognizer, Live(generate_live_frames(frames)), reuse=False))
    assert any(list_reused(color_recognizer, Live(generate_live_frames(frames))))


def test_reuse_skips_inference_and_keeps_events(color_recognizer, monkeypatch):
    frames = [frame[..., order] for order in ([0, 1, 2], [2, 1, 0]) for frame in NOISY_FRAMES * 10]
    expected = [(e.label, e.result.frame) for e in color_recognizer.stream(frames).events(0)]
    calls, decide = [], color_recognizer._decide
    monkeypatch.setattr(color_recognizer, "_decide", lambda *a: calls.append(1) or decide(*a))
    events = color_recognizer.stream(frames, reuse=True).events(0)
    assert [(e.label, e.result.frame) for e in events] == expected == [("red", 2), ("blue", 32)]
    assert len(calls) < 20


@given(st.integers(0, 352), st.integers(0, 632))
def test_small_object_ends_reuse_at_any_position(top, left):
    frame = SCENE.copy()
    frame[top : top + 8, left : left + 8, 2] -= 60
    assert not static_scene.is_same_scene(create_thumbnail(Frame(frame, "bgr")), THUMBNAIL)


def test_change_outside_roi_keeps_reuse(color_recognizer):
    changed = SCENE.copy()
    changed[:, 400:] = 0
    frames = [SCENE] * 3 + [changed]
    assert list_reused(color_recognizer, frames, reuse=True, roi=(0, 0, 360, 360))[-1]
    assert not list_reused(color_recognizer, frames, reuse=True)[-1]


def create_cache(*scores):
    cache = static_scene.ResultCache()
    for score in scores:
        cache.store_result(Result(score >= 4, "red", 0, score, 4), THUMBNAIL, 100)
    return cache


def test_reuse_is_bounded_in_time_and_count():
    cache = create_cache(*[6] * 20)
    for timestamp in 99, 100.01 + static_scene.MAX_REUSE_SECONDS:
        assert cache.find_result(THUMBNAIL, timestamp) is None
    hit_count = sum(cache.find_result(THUMBNAIL, 100) is not None for _ in range(100))
    assert hit_count == static_scene.MAX_REUSE_COUNT


@pytest.mark.parametrize("scores", [[6] * 2, [3] + [6] * 20, [4.3] * 5 + [4.1], [math.nan] * 5])
def test_unstable_decision_is_not_reused(scores):
    assert create_cache(*scores).find_result(THUMBNAIL, 100) is None


def test_frozen_source_is_a_fault_until_it_changes(color_recognizer):
    frames = [SCENE]
    source = Live(generate_live_frames(frames[-1] for _ in itertools.count()))
    with color_recognizer.stream(source, freeze_timeout=1) as stream:
        events = stream.events(hold=0)
        assert next(events).label == "red"
        fault = next(events)
        frames.append(NOISY_FRAMES[0])
        assert next(events).label == "red"
    assert (fault.kind, "frozen" in fault.reason, fault.result.known) == ("fault", True, False)


def test_one_changing_pixel_is_not_frozen():
    detector, frame = static_scene.FreezeDetector(5), SCENE.copy()
    for index in range(30):
        frame[1, 1, 0] = index
        assert not detector.is_frozen(Frame(frame, "bgr"), index)
    assert [detector.is_frozen(Frame(frame, "bgr"), t) for t in range(30, 40)][-4:] == [True] * 4
