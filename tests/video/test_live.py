"""Tests with real servers. Limits allow for a loaded machine; benchmarks/streams.py has targets."""

import logging
import os
import signal
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from lcsdk.streaming import SourceError, Status
from lcsdk.video import pyav_reader
from tests.support import video_files
from tests.support.cameras import measure_frame_age

PASSWORD = "hunter2@Zq/9x"


def wait_for_status(stream, connected):
    """Return the results that precede the status `connected`."""
    results, deadline = [], time.monotonic() + 30
    for update in stream.updates():
        assert time.monotonic() < deadline
        if not isinstance(update, Status):
            results.append(update[1])
        elif update.connected == connected:
            return results
    raise AssertionError("the stream ended")


def test_slow_consumer_receives_latest_frame(color_recognizer, start_camera):
    ages, frame_copies = [], []
    with color_recognizer.stream(start_camera().url) as stream:
        for _, (frame, result) in zip(range(10), stream, strict=False):
            ages.append(measure_frame_age(frame))
            frame_copies.append((frame, frame.copy()))
            assert result.label == "red"
            time.sleep(0.2)
    assert statistics.median(ages[5:]) <= 3  # a queue would by now be 25 frames long
    assert stream.dropped == result.frame + 1 - 10 > 30
    assert all((frame == copy).all() for frame, copy in frame_copies)
    assert stream.live
    assert result.time == pytest.approx(time.time(), abs=10)


@pytest.mark.parametrize(("interrupt", "restore"), [("kill", "start"), ("suspend", "resume")])
def test_outage_is_reported_once_and_results_resume(
    color_recognizer, start_camera, interrupt, restore
):
    camera, changes = start_camera(), []
    with color_recognizer.stream(camera.url, timeout=1.5, on_status=changes.append) as stream:
        before = next(stream)[1]
        getattr(camera, interrupt)()
        wait_for_status(stream, False)
        assert not stream.connected
        restore_timer = threading.Timer(0.7, getattr(camera, restore))
        restore_timer.start()
        assert wait_for_status(stream, True) == []
        restore_timer.join()
        after = next(stream)[1]
        assert stream.connected
    assert [bool(change) for change in changes] == [False, True]
    assert changes[0].reason
    assert after.frame > before.frame
    assert after.time > changes[0].time
    assert not video_files.list_decoder_pids()


def test_stale_frame_is_dropped_after_stall(color_recognizer, mjpeg_camera):
    with color_recognizer.stream(mjpeg_camera.url, timeout=0.5) as stream:
        mjpeg_camera.suspend()
        time.sleep(1)
        assert wait_for_status(stream, False) == []


def test_outage_raises_without_reconnect(color_recognizer, mjpeg_camera):
    changes = []
    stream = color_recognizer.stream(mjpeg_camera.url, reconnect=False, on_status=changes.append)
    mjpeg_camera.kill()
    with pytest.raises(SourceError, match="lost http://"):
        list(stream)
    assert [change.connected for change in changes] == [False]


def test_crashed_decoder_restarts_without_descriptor_leak(color_recognizer, mjpeg_camera):
    with color_recognizer.stream(mjpeg_camera.url) as stream:
        descriptor_count = len(list(Path("/proc/self/fd").iterdir()))
        for _ in range(3):
            os.kill(*video_files.list_decoder_pids(), signal.SIGKILL)
            wait_for_status(stream, False)
            assert next(stream)[1].label == "red"
        assert len(list(Path("/proc/self/fd").iterdir())) == descriptor_count


def test_stalled_stream_closes_from_another_thread(color_recognizer, mjpeg_camera):
    with color_recognizer.stream(mjpeg_camera.url, timeout=600) as stream:
        mjpeg_camera.suspend()
        threading.Timer(0.3, stream.close).start()
        list(stream)
    video_files.wait_until(lambda: not video_files.list_decoder_pids())


def test_open_error_names_cause_and_masks_password(color_recognizer, start_camera, capfd, caplog):
    caplog.set_level(logging.DEBUG, "lcsdk")
    camera = start_camera(PASSWORD)
    with color_recognizer.stream(camera.url) as stream:
        assert next(stream)[1].label == "red"
        assert (
            b"hunter2"
            not in Path(f"/proc/{video_files.list_decoder_pids()[0]}/cmdline").read_bytes()
        )
    messages = [stream.name]

    def assert_open_fails(url, reason):
        with pytest.raises(SourceError, match=reason) as error:
            color_recognizer.stream(url)
        assert error.value.__cause__ is None
        messages.append(str(error.value))

    assert_open_fails(camera.format_url("hunter2wrong"), "401")
    assert_open_fails(camera.url.replace("/live", "/other?user=admin&pwd=hunter2"), "404")
    assert_open_fails(camera.format_url("hunter2#x"), "write / as %2F")
    assert_open_fails(camera.url.partition("://")[2], "No such file")
    camera.kill()
    assert_open_fails(camera.url, "Connection refused")
    assert all(f"127.0.0.1:{camera.port}" in text for text in messages)
    assert "hunter2" not in "".join([*messages, *capfd.readouterr(), caplog.text])


def test_unresponsive_server_times_out(color_recognizer):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        pytest.raises(SourceError, match="timeout"),
    ):
        color_recognizer.stream(f"rtsp://127.0.0.1:{server.getsockname()[1]}/live", timeout=0.1)
    assert not video_files.list_decoder_pids()


def test_recognizer_serves_streams_in_several_threads(color_recognizer, mjpeg_camera, video_path):
    def classify_camera():
        with color_recognizer.stream(mjpeg_camera.url) as stream:
            return {next(stream)[1].label for _ in range(15)}

    def classify_file():
        return [result.label for _, result in color_recognizer.stream(video_path)]

    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(job) for job in (classify_camera, classify_file) * 2]
    assert [job.result() for job in jobs] == [{"red"}, video_files.EXPECTED_LABELS] * 2


@pytest.mark.filterwarnings("ignore:The demuxer did not use")
def test_overloaded_live_decoder_switches_to_frame_threads(tmp_path, video_path, monkeypatch):
    monkeypatch.setattr(pyav_reader, "_LOAD_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(pyav_reader, "_MAX_DECODER_LOAD", 0)
    path = video_files.run_ffmpeg(
        "-i", video_path, "-g", 10, tmp_path / "a.h264"
    )  # no length, so it is live
    with closing(pyav_reader.PyAvReader(str(path), True, False)) as reader:
        assert (reader.live, reader._codec.thread_type.name) == (True, "SLICE")
        frame_count = 1 + sum(iter(reader.grab_frame, False))
        assert (frame_count, reader._codec.thread_type.name) == (60, "AUTO")
