import json
import os
import shutil
import signal
import socket
import subprocess
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from lcsdk.images.regions import Roi
from lcsdk.models.bundle import save_bundle
from lcsdk.overlay import drawing
from tests.support import requirements, synthetic, video_files
from tests.support.video_files import parse_json_lines

FIELDS = ["source", "known", "label", "closest", "index", "score", "threshold"]
FIELDS += ["background", "p_value", "frame", "time"]


def test_watch_prints_json_and_records_overlay(run_watch, video_path, tmp_path):
    process = run_watch(video_path, "--json", "--save", tmp_path / "new/out.mp4")
    lines = parse_json_lines(process.stdout)
    assert process.returncode == 0
    assert list(lines[0]) == FIELDS
    assert [line["label"] for line in lines] == video_files.EXPECTED_LABELS
    assert (lines[-1]["frame"], lines[-1]["time"]) == (59, pytest.approx(2.95))
    assert "40 known, 20 unknown, 0 failed, 0 dropped" in process.stderr
    corners = [frame[10, 12] for frame in video_files.read_video(tmp_path / "new/out.mp4")]
    colors = [
        drawing.KNOWN_COLOR if label else drawing.UNKNOWN_COLOR
        for label in video_files.EXPECTED_LABELS
    ]
    np.testing.assert_allclose(corners, colors, atol=50)
    assert cv2.VideoCapture(str(tmp_path / "new/out.mp4")).get(cv2.CAP_PROP_FPS) == video_files.FPS


@pytest.mark.parametrize("name", ["a.MOV", "a.mkv", "a.avi"])
def test_watch_prints_rows_and_records_each_container(run_watch, video_path, tmp_path, name):
    rows = run_watch(video_path, "--save", tmp_path / name).stdout.splitlines()
    assert rows[0].split() == ["decision", "class", "score", "frame", "time"]
    assert rows[21].split()[0::4] == ["unknown", "20"]
    assert len(video_files.read_video(tmp_path / name)) == 60


def test_watch_applies_roi(run_watch, tmp_path):
    cv2.imwrite(
        str(tmp_path / "a.png"),
        np.hstack([synthetic.create_frame("red"), synthetic.create_frame("blue")]),
    )
    (line,) = parse_json_lines(
        run_watch(tmp_path / "a.png", "--roi", "64,0,999,48", "--json").stdout
    )
    assert line["label"] == "blue"


def test_watch_saves_unknown_events_up_to_limit(run_watch, color_recognizer, video_path, tmp_path):
    options = "--events", "--keep-unknown", tmp_path, "--keep-limit", 2
    lines = parse_json_lines(run_watch(video_path, *options, "--json").stdout)
    assert [(line["event"], line["label"], line["time"]) for line in lines] == [
        ("known", "red", 0),
        ("unknown", None, 1),
        ("known", "blue", 2),
    ]
    assert [str(path) for path in tmp_path.iterdir()] == [lines[1]["kept"]]
    original = video_files.read_video(video_path)[lines[1]["frame"]]
    assert cv2.absdiff(cv2.imread(lines[1]["kept"]), original).mean() < 3
    rows = run_watch(video_path, *options).stdout.splitlines()
    assert rows[1].split(maxsplit=2) == ["0.000", "s", "a known red appeared"]
    assert "an unknown appeared, saved as" in rows[2]
    last = run_watch(video_path, *options)
    assert (last.returncode, len(list(tmp_path.iterdir()))) == (0, 2)
    assert "limit of 2" in last.stderr


def test_outage_emits_fault_event_with_password_masked(start_watch, start_camera):
    camera = start_camera("hunter2")
    process = start_watch(camera.url, "--events", "--json", "--hold", 0.1)
    lines = [process.stdout.readline()]
    for action in camera.kill, camera.start:
        action()
        lines.append(process.stdout.readline())
    process.terminate()
    stderr = process.communicate(timeout=30)[1]
    assert [json.loads(line)["event"] for line in lines] == ["known", "fault", "known"]
    assert "reconnecting" in stderr and "reconnected to" in stderr
    assert "hunter2" not in "".join([*lines, stderr])


def test_outage_is_last_record_without_reconnect(start_watch, mjpeg_camera):
    process = start_watch(mjpeg_camera.url, "--json", "--no-reconnect")
    process.stdout.readline()
    mjpeg_camera.kill()
    assert list(parse_json_lines(process.stdout.read())[-1]) == ["source", "error", "time"]
    assert process.wait(30) == 1


@pytest.mark.parametrize(
    ("stage", "signal_number"),
    [
        ("running", signal.SIGINT),
        ("running", signal.SIGTERM),
        ("stalled", signal.SIGINT),
        ("reconnecting", signal.SIGINT),
    ],
)
def test_signal_leaves_playable_recording(
    start_watch, mjpeg_camera, tmp_path, stage, signal_number
):
    process = start_watch(mjpeg_camera.url, "--save", "out.mp4", "--timeout", 600, "--json")
    for _ in range(10):
        process.stdout.readline()
    if stage == "stalled":
        mjpeg_camera.suspend()
    if stage == "reconnecting":
        mjpeg_camera.kill()
        video_files.wait_until(lambda: "reconnecting" in process.stderr.readline())
    decoders = video_files.wait_until(lambda: video_files.list_decoder_pids(process.pid))
    os.killpg(process.pid, signal_number)
    assert "Traceback" not in process.communicate(timeout=10)[1]
    assert process.returncode == 128 + signal_number
    video_files.wait_until(lambda: not any(map(video_files.is_running, decoders)), 5)
    assert [path.name for path in tmp_path.iterdir()] == ["out.mp4"]
    assert len(video_files.read_video(tmp_path / "out.mp4")) >= 5


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_signal_during_connect_leaves_no_process_or_file(start_watch, tmp_path, signal_number):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"rtsp://127.0.0.1:{server.getsockname()[1]}/live"
        process = start_watch(url, "--save", "out.mp4", "--timeout", 600)
        server.settimeout(60)
        with server.accept()[0]:
            (decoder,) = video_files.list_decoder_pids(process.pid)
            os.killpg(process.pid, signal_number)
            assert "Traceback" not in process.communicate(timeout=10)[1]
            video_files.wait_until(lambda: not video_files.is_running(decoder), 5)
    assert not list(tmp_path.iterdir())


def test_closed_stdout_exits_without_traceback(start_watch, mjpeg_camera, tmp_path):
    process = start_watch(mjpeg_camera.url, "--save", "out.mp4", "--json")
    for _ in range(3):
        process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 1
    assert "Error" not in process.stderr.read()
    assert video_files.read_video(tmp_path / "out.mp4")


def test_watch_reads_stdin(run_watch, video_path, tmp_path):
    data = video_files.run_ffmpeg("-i", video_path, tmp_path / "a.ts")
    with subprocess.Popen(["cat", data], stdout=subprocess.PIPE) as cat:
        process = run_watch("/dev/stdin", "--json", stdin=cat.stdout)
    assert [
        line["label"] for line in parse_json_lines(process.stdout)
    ] == video_files.EXPECTED_LABELS


def test_invalid_arguments_leave_input_unchanged(run_watch, video_path, tmp_path):
    video = shutil.copy(video_path, tmp_path)
    for arguments, status, reason in [
        ((video, "--save", video), 2, "would destroy an input"),
        ((tmp_path / "absent.mp4", "--save", video), 1, "No such file"),
        ((video, "--save", tmp_path / "out.gif"), 2, "must end in .mp4"),
        ((video, "--save", f"{video}/out.mp4"), 1, "cannot write"),
        ((video, "--keep-unknown", video), 1, "cannot create the directory"),
        ((video, "rtsp://admin:hunter2@127.0.0.1/live", "--show"), 2, "one source"),
        (("videotestsrc", "!", "queue"), 2, "in quotes"),
    ]:
        process = run_watch(*arguments)
        assert (process.returncode, process.stdout) == (status, "")
        assert reason in process.stderr
        assert "Traceback" not in process.stderr and "hunter2" not in process.stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [video_path.read_bytes()]


def test_query_values_are_not_printed_or_stored(start_watch, mjpeg_camera, tmp_path):
    url = f"{mjpeg_camera.url}?psw=hunter2a&p=hunter2b&sig=hunter2c"
    process = start_watch(url, "--json", "--no-reconnect", "--save", "out.mkv")
    first_line = process.stdout.readline()
    assert json.loads(first_line)["source"] == f"{mjpeg_camera.url}?psw=***&p=***&sig=***"
    for pid in process.pid, *video_files.list_decoder_pids(process.pid):
        assert b"hunter2" not in Path(f"/proc/{pid}/cmdline").read_bytes()
    mjpeg_camera.kill()
    stdout, stderr = process.communicate(timeout=30)
    assert "lost http://" in stderr
    assert "hunter2" not in stdout + stderr
    assert b"hunter2" not in (tmp_path / "out.mkv").read_bytes()


@pytest.mark.parametrize(
    ("failure", "hint"),
    [
        ("libGL.so.1: cannot open shared object file", "apt install libgl1"),
        ("No module named 'cv2'", "pip install opencv-python"),
    ],
)
def test_only_cameras_and_pipelines_need_opencv(
    run_cli, color_model_flags, video_path, tmp_path, failure, hint
):
    (tmp_path / "cv2.py").write_text(f"raise ImportError({failure!r})")
    environment = video_files.prepend_python_path(tmp_path, os.environ)
    process = run_cli("watch", "videotestsrc ! queue", *color_model_flags, env=environment)
    assert (process.returncode, hint in process.stderr, "Traceback" in process.stderr) == (
        1,
        True,
        False,
    )
    assert (
        run_cli(
            "watch", video_path, "--save", tmp_path / "a.mp4", *color_model_flags, env=environment
        ).returncode
        == 0
    )


def test_show_without_display_suggests_save(run_watch, video_path):
    headless = {name: value for name, value in os.environ.items() if "DISPLAY" not in name}
    for environment in headless, {**headless, "DISPLAY": "nonsense"}:
        process = run_watch(video_path, "--show", env=environment)
        assert (process.returncode, process.stdout) == (1, "")
        assert "display" in process.stderr and "--save" in process.stderr


@pytest.fixture
def display():
    command = [
        requirements.require_program("Xvfb"),
        "-displayfd",
        "1",
        "-nolisten",
        "tcp",
        "-noreset",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


def test_show_and_save_work_together(start_watch, video_path, display, tmp_path):
    short_clip = video_files.run_ffmpeg("-i", video_path, "-frames:v", 5, tmp_path / "in.mp4")
    environment = {**os.environ, "DISPLAY": display}
    process = start_watch(short_clip, "--show", "--save", "out.mp4", env=environment)
    stderr = process.communicate(timeout=30)[1]
    if "headless OpenCV" in stderr:
        pytest.skip("needs an OpenCV with a GUI")
    assert (process.returncode, len(video_files.read_video(tmp_path / "out.mp4"))) == (0, 5)


def test_window_shows_overlay_until_q_is_pressed(
    start_watch, mjpeg_camera, display, system_opencv_environment
):
    from PIL import ImageGrab

    environment = {**system_opencv_environment, "DISPLAY": display, "NO_AT_BRIDGE": "1"}
    process = start_watch(mjpeg_camera.url, "--show", "--events", env=environment)

    def is_color_visible(color):
        screen = np.asarray(ImageGrab.grab(xdisplay=display))
        return (screen == color[::-1]).all(axis=2).sum() > 300

    video_files.wait_until(lambda: is_color_visible(drawing.KNOWN_COLOR))
    mjpeg_camera.kill()
    video_files.wait_until(
        lambda: is_color_visible(drawing.ERROR_COLOR) and not is_color_visible(drawing.KNOWN_COLOR)
    )
    press = [requirements.require_program("xdotool"), "mousemove", "100", "100", "key", "q"]
    subprocess.run(press, env=environment, check=True)
    assert process.wait(30) == 0


def test_overlay_outlines_scaled_bundle_roi(invoke_watch, color_recognizer, video_path, tmp_path):
    model = replace(color_recognizer.model, roi=Roi((80, 60, 140, 110), (160, 120)))
    save_bundle(model, tmp_path / "roi.lcsdk")
    result = invoke_watch(
        video_path, "--model", tmp_path / "roi.lcsdk", "--save", tmp_path / "a.avi"
    )
    assert result.exit_code == 0
    image = video_files.read_video(tmp_path / "a.avi")[30][100:]
    rows, columns = np.nonzero(image[..., 0] < 100)  # the outline is not gray
    box = columns.min(), rows.min() + 100, columns.max() + 1, rows.max() + 101
    assert box == (160, 120, 280, 220)
