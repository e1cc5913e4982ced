import json

import cv2
import pytest

from lcsdk.streaming import SourceError
from tests.support import video_files


def test_pipeline_error_names_missing_gstreamer(color_recognizer):
    if cv2.videoio_registry.hasBackend(cv2.CAP_GSTREAMER):
        assert next(color_recognizer.stream("videotestsrc pattern=red ! queue"))[1].closest == "red"
    else:
        with pytest.raises(SourceError, match=r"csi://0: .*without GStreamer.*JetPack"):
            color_recognizer.stream("csi://0")


def test_watch_classifies_live_pipeline(start_watch, system_opencv_environment):
    pipeline = "videotestsrc is-live=true pattern=blue ! video/x-raw,width=64,height=48"
    process = start_watch(pipeline, "--json", env=system_opencv_environment)
    assert [json.loads(process.stdout.readline())["closest"] for _ in range(5)] == ["blue"] * 5


def test_file_pipeline_yields_every_frame(
    run_watch, video_path, tmp_path, system_opencv_environment
):
    video = video_files.run_ffmpeg("-i", video_path, "-c:v", "mjpeg", tmp_path / "a.avi")
    process = run_watch(
        f"filesrc location={video} ! avidemux ! jpegdec", "--json", env=system_opencv_environment
    )
    assert [
        line["label"] for line in video_files.parse_json_lines(process.stdout)
    ] == video_files.EXPECTED_LABELS
    assert process.returncode == 0


def test_pipeline_ends_after_num_buffers(run_watch, system_opencv_environment):
    process = run_watch(
        "videotestsrc num-buffers=10 ! queue", "--json", env=system_opencv_environment
    )
    assert [line["frame"] for line in video_files.parse_json_lines(process.stdout)] == list(
        range(10)
    )


def test_pipeline_rejects_undeclared_yuv(run_watch, system_opencv_environment):
    process = run_watch(
        "videotestsrc ! video/x-raw,format=I420 ! appsink", "--json", env=system_opencv_environment
    )
    assert (process.returncode, process.stdout, "format=BGR" in process.stderr) == (1, "", True)


def test_gstreamer_error_is_reported_with_password_masked(
    run_watch, mjpeg_camera, system_opencv_environment
):
    url = mjpeg_camera.format_url("hunter2")
    process = run_watch(
        f"nosuchsrc location={url} ! jpegdec", "--timeout", 1, env=system_opencv_environment
    )
    assert (process.returncode, 'no element "nosuchsrc"' in process.stderr) == (1, True)
    assert "hunter2" not in process.stderr
