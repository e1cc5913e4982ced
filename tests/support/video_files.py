"""Helpers that write and read small videos, and that inspect processes."""

import json
import os
import subprocess
import time
from pathlib import Path

import cv2

from tests.support import requirements, synthetic

FPS = 20
COLOR_SEQUENCE = ["red"] * FPS + ["gray"] * FPS + ["blue"] * FPS
EXPECTED_LABELS = [None if color == "gray" else color for color in COLOR_SEQUENCE]


def write_video(path, colors):
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), FPS, (320, 240))
    for seed, color in enumerate(colors):
        writer.write(synthetic.create_frame(color, 240, 320, seed))
    writer.release()
    return path


def read_video(path):
    capture = cv2.VideoCapture(str(path))
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame)
    return frames


def run_ffmpeg(*arguments):
    subprocess.run(
        [requirements.require_program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True
    )
    return arguments[-1]


def create_certificate(path):
    """Write a self-signed certificate for 127.0.0.1, with its key."""
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [requirements.require_program("openssl"), *request.split(), "-keyout", "-"]
    path.write_bytes(subprocess.run(command, capture_output=True, check=True).stdout)
    return path


def parse_json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def prepend_python_path(directory, environment):
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    return {**environment, "PYTHONPATH": os.pathsep.join(filter(None, [str(directory), *entries]))}


def list_decoder_pids(parent=None):
    """Return the PIDs of the decoder processes of `parent`, including zombies."""
    pids = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            state, parent_pid = (process / "stat").read_text().rpartition(")")[2].split()[:2]
            is_child = int(parent_pid) == (parent or os.getpid())
            if is_child and (state == "Z" or b"video.worker" in (process / "cmdline").read_bytes()):
                pids.append(int(process.name))
        except OSError:
            continue
    return pids


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {timeout} s"
        time.sleep(0.01)
    return value
