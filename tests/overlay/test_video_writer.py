import resource
import shutil
import signal

import numpy as np
import pytest

from lcsdk.errors import StorageError
from lcsdk.overlay.video_writer import AsyncVideoWriter
from tests.support import video_files

SUFFIXES = [".mp4", ".mov", ".mkv", ".avi"]
NOISE = np.random.default_rng(0).integers(0, 256, (100, 49, 65, 3), np.uint8)


@pytest.mark.parametrize("source", ["file://{}/clip.mp4", "~/clip.mp4", "{}/link.mp4"])
@pytest.mark.parametrize("output", ["{}/clip.mp4", "~/clip.mp4"])
def test_save_rejects_its_source(invoke_watch, video_path, tmp_path, monkeypatch, source, output):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "link.mp4").symlink_to(shutil.copy(video_path, tmp_path))
    result = invoke_watch(source.format(tmp_path), "--save", output.format(tmp_path))
    assert (result.exit_code, "an input" in result.output) == (2, True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [video_path.read_bytes()] * 2


def test_restart_records_to_numbered_file(invoke_watch, video_path, tmp_path):
    (tmp_path / "day.mp4").write_bytes(b"earlier recording")
    for name in "day-1.mp4", "day-2.mp4":
        result = invoke_watch(video_path, "--save", tmp_path / "day.mp4")
        assert (result.exit_code, str(tmp_path / name) in result.stderr) == (0, True)
        assert len(video_files.read_video(tmp_path / name)) == 60
    assert (tmp_path / "day.mp4").read_bytes() == b"earlier recording"


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_unfinished_recording_is_playable(tmp_path, suffix):
    recording = AsyncVideoWriter(tmp_path / f"a{suffix}")
    for image in NOISE:
        recording.write(image, 30000 / 1001)
    snapshot = shutil.copy(tmp_path / f"a{suffix}", tmp_path / f"snapshot{suffix}")
    recording.close()
    assert len(video_files.read_video(snapshot)) >= 90
    assert len(video_files.read_video(tmp_path / f"a{suffix}")) == 100


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_write_error_is_prompt_and_keeps_frames(start_watch, mjpeg_camera, tmp_path, suffix):
    path = tmp_path / f"out{suffix}"
    process = start_watch(mjpeg_camera.url, "--save", path.name, "--events")
    video_files.wait_until(lambda: path.exists() and len(video_files.read_video(path)) >= 10)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (path.stat().st_size + 500,) * 2)
    stderr = process.communicate(timeout=30)[1]
    assert (process.returncode, stderr.count(f"cannot write {path.name}: File too large")) == (1, 1)
    assert len(stderr.splitlines()) <= 4
    assert len(video_files.read_video(path)) >= 10


def test_sigkill_leaves_playable_recording(start_watch, mjpeg_camera, tmp_path):
    process = start_watch(mjpeg_camera.url, "--save", "out.mp4", "--json")
    for _ in range(25):
        process.stdout.readline()
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert len(video_files.read_video(tmp_path / "out.mp4")) >= 10


def test_unsupported_frame_size_leaves_no_file(tmp_path):
    recording = AsyncVideoWriter(tmp_path / "a.mp4")
    recording.write(np.zeros((16, 8200, 3), np.uint8), 30)
    with pytest.raises(StorageError, match="8200 x 16"):
        recording.close()
    assert not list(tmp_path.iterdir())
