import itertools
import socket
import threading
import time
from collections import Counter, defaultdict

import numpy as np
import pytest

import lcsdk
from lcsdk.streaming import Live, SourceConfig, SourceError, Status
from tests.support import synthetic, video_files

RED, BLUE = synthetic.create_frame("red"), synthetic.create_frame("blue")


def group_results(updates):
    results = defaultdict(list)
    for _, result in updates:
        results[result.source].append(result)
    return results


def list_source_threads():
    return [thread for thread in threading.enumerate() if thread.name == "lcsdk-source"]


def test_each_source_gets_its_single_stream_results(color_recognizer, video_path):
    scenes, halves = synthetic.create_scenes(25), [np.hstack([RED, BLUE])] * 7
    roi = 64, 0, 128, 48
    sources = {"file": video_path, "scenes": scenes, "right": SourceConfig(halves, roi), "none": []}
    actual = group_results(color_recognizer.open_streams(sources))
    assert actual.keys() == {"file", "scenes", "right"}
    assert actual["file"] == [result for _, result in color_recognizer.stream(video_path)]
    for name, images in ("scenes", scenes), ("right", [BLUE] * 7):
        expected = [(index, r.score) for index, r in enumerate(color_recognizer.batch(images))]
        assert [(result.frame, result.score) for result in actual[name]] == expected
    assert not list_source_threads() and not video_files.list_decoder_pids()


def test_batches_are_shared_and_fair(color_recognizer, monkeypatch):
    sizes, classify_batch = [], color_recognizer.batch

    def record_batch(frames):
        sizes.append(len(frames))
        time.sleep(0.01)
        return classify_batch(frames)

    monkeypatch.setattr(color_recognizer, "batch", record_batch)
    with color_recognizer.open_streams([itertools.repeat(RED) for _ in range(12)]) as streams:
        counts = Counter(result.source for _, result in itertools.islice(streams, 360))
    assert len(counts) == 12 and min(counts.values()) > 15
    assert max(sizes) > 6


def test_stalled_source_delays_no_other_and_is_reported(color_recognizer):
    released, statuses = threading.Event(), []

    def stall():
        yield RED
        released.wait(60)
        yield BLUE

    sources = {"stalled": Live(stall()), "busy": itertools.repeat(RED)}
    with color_recognizer.open_streams(sources, 0.5, on_status=statuses.append) as streams:
        busy_count = 0
        while not statuses:
            busy_count += next(streams)[1].source == "busy"
        released.set()
        result = next(r for _, r in streams if r.label == "blue")
    assert busy_count > 20  # waiting for the stalled source would allow 5
    assert [s.connected for s in statuses if s.source == result.source] == [False, True]
    assert streams.sources["stalled"].reconnect_count == 1


def test_failed_source_is_a_fault_and_raises_after_the_others(color_recognizer, tmp_path):
    def fail():
        yield RED
        raise EOFError("driver error")

    events = []
    with pytest.raises(EOFError, match="driver"):
        streams = color_recognizer.open_streams({"bad": fail(), "good": [RED] * 50 + [BLUE] * 50})
        events.extend(streams.events(hold=0))
    assert [(e.source, e.kind) for e in events if "driver" in str(e.reason)] == [("bad", "fault")]
    assert [event.label for event in events if event.source == "good"] == ["red", "blue"]


def test_cameras_that_are_down_at_start_join_later(color_recognizer, mjpeg_camera):
    mjpeg_camera.kill()
    with socket.create_server(("127.0.0.1", 0)) as server:
        unresponsive_url = f"http://127.0.0.1:{server.getsockname()[1]}/live"
        sources = {"down": mjpeg_camera.url, "unresponsive": unresponsive_url, "list": [RED] * 9}
        with color_recognizer.open_streams(sources, timeout=600) as streams:
            events = streams.events(hold=0)
            first_events = {(event.source, event.kind) for event in itertools.islice(events, 2)}
            mjpeg_camera.start()
            event = next(events)
    assert first_events == {("list", "known"), ("down", "fault")}
    assert (event.source, event.label) == ("down", "red")
    assert not list_source_threads() and not video_files.list_decoder_pids()


def test_outage_without_reconnect_ends_only_that_source(color_recognizer):
    reported = threading.Event()

    def stall():
        reported.wait(60)
        yield RED

    def continue_after_outage():
        while not reported.wait(0.01):
            yield RED
        yield from [BLUE] * 5

    labels, sources = [], {"a": stall(), "b": continue_after_outage()}
    with pytest.raises(SourceError, match="lost a: no frame"):
        streams = color_recognizer.open_streams(sources, 0.5, False, lambda _: reported.set())
        labels.extend(result.label for _, result in streams)
    assert labels[-5:] == ["blue"] * 5


def test_queued_live_frame_is_replaced_while_consumer_pauses(color_recognizer):
    started = threading.Event()

    def generate_frames():
        started.wait(60)
        for seed in itertools.count():
            yield synthetic.create_frame("red", seed=seed)
            time.sleep(0.01)

    with color_recognizer.open_streams({"a": Live(generate_frames()), "b": []}) as streams:
        assert isinstance(next(streams.updates()), Status)
        started.set()
        time.sleep(1)
        assert time.time() - next(streams)[1].time < 0.7


def test_hold_applies_per_source(color_recognizer):
    sources = {"quick": SourceConfig([RED] * 9, hold=0), "slow": [RED] * 9}
    assert [e.source for e in color_recognizer.open_streams(sources).events(600)] == ["quick"]


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "1 to 64 sources; got 0"),
        ([[]] * 65, "1 to 64 sources; got 65"),
        ({"": []}, "name must be"),
        ({3: []}, "name must be"),
        ("belt.mp4", "dict or a list"),
        ({"a": itertools.repeat(RED), "b": "absent.mp4"}, "cannot open absent.mp4"),
    ],
)
def test_invalid_sources_are_rejected(color_recognizer, sources, message):
    with pytest.raises(lcsdk.Error, match=message):
        color_recognizer.open_streams(sources)
    video_files.wait_until(lambda: "lcsdk-frames" not in [t.name for t in threading.enumerate()])


def test_garbage_collection_stops_reader_threads(color_recognizer):
    next(color_recognizer.open_streams([itertools.repeat(RED), itertools.repeat(BLUE)]))
    assert not list_source_threads()
