import functools
import os
import re
import shutil
import signal
import ssl
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import cv2
import numpy as np
import pytest

import lcsdk
from lcsdk.streaming import SourceError
from tests.support import video_files


def test_file_stream_yields_every_frame_in_its_own_buffer(color_recognizer, video_path):
    with color_recognizer.stream(video_path) as stream:
        assert (stream.connected, stream.live, stream.fps) == (True, False, video_files.FPS)
        updates = [next(stream)]
        time.sleep(0.3)
        updates += stream
    frames, results = zip(*updates, strict=True)
    np.testing.assert_array_equal(frames, video_files.read_video(video_path))
    assert [result.score for result in results] == [
        color_recognizer(frame).score for frame in frames
    ]
    assert [result.label for result in results] == video_files.EXPECTED_LABELS
    assert [result.frame for result in results] == list(range(60))
    assert [result.time for result in results] == pytest.approx(np.arange(60) / video_files.FPS)
    assert (stream.dropped, stream.connected, frames[0].flags.writeable) == (0, False, True)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation_tag_matches_ffmpeg(color_recognizer, tmp_path, degrees):
    plain = video_files.run_ffmpeg(
        "-f", "lavfi", "-i", "testsrc=d=0.2:s=160x96", tmp_path / "plain.mp4"
    )
    tag = "-metadata:s:v", f"rotate={degrees}"
    tagged = video_files.run_ffmpeg("-i", plain, "-c", "copy", *tag, tmp_path / "tagged.mp4")
    last = video_files.run_ffmpeg("-i", tagged, "-update", 1, tmp_path / "upright.png")
    upright = cv2.imread(str(last))
    *_, (frame, _) = color_recognizer.stream(tagged)
    assert frame.shape == upright.shape == ((96, 160, 3) if degrees == 180 else (160, 96, 3))
    assert cv2.absdiff(frame, upright).mean() < 3


@pytest.mark.parametrize(
    "name", ["café 視頻.mp4", "12:30.mp4", "wow ! 100%d.MP4", os.fsdecode(b"caf\xe9.mp4"), "noext"]
)
def test_stream_opens_unusual_file_names(color_recognizer, video_path, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(video_path, name)
    assert [
        result.label for _, result in color_recognizer.stream(name)
    ] == video_files.EXPECTED_LABELS


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.ts", "a.h264", "a.mjpeg", "a.flv"])
def test_containers_yield_all_frames_with_increasing_timestamps(
    color_recognizer, video_path, tmp_path, name
):
    results = [
        result
        for _, result in color_recognizer.stream(
            video_files.run_ffmpeg("-i", video_path, tmp_path / name)
        )
    ]
    assert [result.label for result in results] == video_files.EXPECTED_LABELS
    assert (np.diff([result.time for result in results]) > 0).all()


def test_audio_longer_than_video_is_not_an_error(color_recognizer, video_path, tmp_path):
    path = video_files.run_ffmpeg(
        "-i", video_path, "-f", "lavfi", "-i", "sine=d=5", tmp_path / "a.mkv"
    )
    assert len(list(color_recognizer.stream(path))) == 60


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("empty.mp4", b"", "the file is empty"),
        ("page.mp4", b"<html>Not found</html>", "not a video"),
        ("notes.txt", b"Some notes about the camera.\n" * 200, "not a video"),
        ("noise.avi", np.random.default_rng(0).bytes(50_000), "not a video"),
    ],
    ids=["empty", "html", "text", "noise"],
)
def test_stream_rejects_non_video_files(color_recognizer, tmp_path, capfd, name, content, reason):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(SourceError, match=f"cannot open .*{name}: .*{reason}"):
        color_recognizer.stream(tmp_path / name)
    assert capfd.readouterr() == ("", "")
    assert not video_files.list_decoder_pids()


def test_invalid_source_error_names_cause(color_recognizer, video_path, tmp_path):
    audio = video_files.run_ffmpeg("-f", "lavfi", "-i", "sine=d=1", tmp_path / "sound.m4a")
    (tmp_path / "half.mp4").write_bytes(video_path.read_bytes()[:20_000])
    for source, reason in [
        (tmp_path / "absent.mp4", "No such file"),
        (tmp_path, "it is a directory"),
        (audio, "not a video"),
        (tmp_path / "half.mp4", "moov atom not found"),
        (99, "/dev/video99: No such file.*cameras"),
        ("99", "/dev/video99"),
        (-1, "from 0 to 99"),
        ("csi://left", "csi://0"),
        (None, "got NoneType"),
        (np.zeros((8, 8, 3), np.uint8), "got one"),
    ]:
        with pytest.raises(lcsdk.Error, match=reason):
            color_recognizer.stream(source)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), None])
def test_stream_rejects_invalid_timeout(color_recognizer, video_path, timeout):
    with pytest.raises(lcsdk.Error, match="timeout must be"):
        color_recognizer.stream(video_path, timeout)


def test_file_stream_rejects_pixels_argument(color_recognizer, video_path):
    with pytest.raises(lcsdk.Error, match="decoded to BGR"):
        color_recognizer.stream(video_path, pixels="rgb")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_truncated_file_yields_frames_then_raises(color_recognizer, video_path, tmp_path, name):
    path = video_files.run_ffmpeg(
        "-i", video_path, "-c", "copy", "-movflags", "faststart", tmp_path / name
    )
    os.truncate(path, path.stat().st_size // 2)
    labels = []
    with pytest.raises(SourceError, match=r"truncated or corrupt: only \d+ of its"):
        labels.extend(result.label for _, result in color_recognizer.stream(path))
    assert labels[:22] == video_files.EXPECTED_LABELS[:22]


def test_decoding_continues_after_corrupt_packets(color_recognizer, video_path, tmp_path):
    path = video_files.run_ffmpeg(
        "-i", video_path, "-g", 5, "-movflags", "faststart", tmp_path / "a.mp4"
    )
    data = bytearray(path.read_bytes())
    data[len(data) * 4 // 10 : len(data) // 2] = bytes(len(data) // 2 - len(data) * 4 // 10)
    path.write_bytes(data)
    labels = []
    with pytest.raises(SourceError, match="corrupt"):
        labels.extend(result.label for _, result in color_recognizer.stream(path))
    assert labels[-15:] == ["blue"] * 15


@pytest.mark.parametrize("is_truncated", [False, True])
def test_avi_that_lacks_entire_chunks_is_an_error(
    color_recognizer, video_path, tmp_path, is_truncated
):
    """No packet is incomplete, so the codec reports nothing."""
    path = video_files.run_ffmpeg("-i", video_path, "-c:v", "mjpeg", tmp_path / "a.avi")
    data = path.read_bytes()
    offsets = [match.start() for match in re.finditer(rb"00dc....\xff\xd8", data, re.DOTALL)]
    start, end = offsets[30], offsets[35]
    path.write_bytes(data[:start] + (b"" if is_truncated else bytes(end - start) + data[end:]))
    labels = []
    with pytest.raises(SourceError, match=f"only {30 if is_truncated else 55} of its 60"):
        labels.extend(result.label for _, result in color_recognizer.stream(path))
    assert labels == video_files.EXPECTED_LABELS[:30] + (
        [] if is_truncated else video_files.EXPECTED_LABELS[35:]
    )


@pytest.mark.parametrize("options", [(), ("-seekable", 0)])
def test_avi_with_dropped_frames_is_complete(color_recognizer, video_path, tmp_path, options):
    selection = "-vf", "select='not(between(n,30,34))'", "-vsync", "passthrough"
    path = video_files.run_ffmpeg(
        "-i", video_path, *selection, "-c:v", "mjpeg", *options, tmp_path / "a.avi"
    )
    labels = [result.label for _, result in color_recognizer.stream(path)]
    assert labels == video_files.EXPECTED_LABELS[:30] + video_files.EXPECTED_LABELS[35:]


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_http_file_is_not_live(color_recognizer, video_path, tmp_path, monkeypatch, scheme):
    video_files.run_ffmpeg(
        "-i", video_path, "-c", "copy", "-movflags", "faststart", tmp_path / "a.mp4"
    )
    handler = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if scheme == "https":
            certificate = video_files.create_certificate(tmp_path / "server.pem")
            monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            stream = color_recognizer.stream(f"{scheme}://127.0.0.1:{server.server_port}/a.mp4")
            assert not stream.live
            assert [result.label for _, result in stream] == video_files.EXPECTED_LABELS
        finally:
            server.shutdown()


def test_decoder_crash_raises_source_error(color_recognizer, video_path):
    with color_recognizer.stream(video_path) as stream:
        os.kill(*video_files.list_decoder_pids(), signal.SIGKILL)
        with pytest.raises(SourceError, match="the decoder process exited"):
            list(stream)


def test_loop_exit_and_garbage_collection_stop_decoder(color_recognizer, video_path):
    stream = color_recognizer.stream(video_path)
    for _ in stream:
        assert video_files.list_decoder_pids()
        break
    assert not video_files.list_decoder_pids()
    assert not list(stream)
    color_recognizer.stream(video_path)
    assert not video_files.list_decoder_pids()


def test_context_manager_allows_several_loops(color_recognizer, video_path):
    with color_recognizer.stream(video_path) as stream:
        assert [next(iter(stream))[1].frame for _ in range(3)] == [0, 1, 2]
    assert not video_files.list_decoder_pids()


@pytest.mark.parametrize(
    ("name", "frame_count", "label"),
    [("cockatoo", 280, "sulphur-crested cockatoo"), ("bottle-detection", 1189, "water bottle")],
)
def test_tracker_debounces_real_videos(resnet18, data_directory, name, frame_count, label):
    tracker = lcsdk.streaming.EventTracker()
    stream = resnet18.stream(data_directory / f"data/video/{name}.mp4")
    labels, events = zip(*((d[1].label, tracker.update(d)) for d in stream), strict=True)
    events = [event.label for event in events if event]
    assert len(labels) == frame_count
    assert label in events
    assert len(events) < sum(map(str.__ne__, map(str, labels), map(str, labels[1:]))) / 2
