"""Network cameras on loopback, for tests and benchmarks: GStreamer's RTSP server and an MJPEG one.

They serve a red image at 30 fps, with the capture time as a bar code along its top edge.
"""

import os
import select
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

from tests.support.cameras import scene

# GStreamer's bindings come with the system's Python.
SYSTEM_PYTHON = "/usr/bin/python3"
MISSING_RTSP_MESSAGE = "needs GStreamer's RTSP server: see .ci/setup-cameras"


def has_rtsp():
    probe = "import gi; gi.require_version('GstRtspServer', '1.0')"
    command = [SYSTEM_PYTHON, "-c", probe]
    return Path(SYSTEM_PYTHON).exists() and not subprocess.call(command, stderr=subprocess.DEVNULL)


def measure_frame_age(frame):
    """Return the number of frames that the camera has captured since `frame`."""
    bars = frame[scene.BAR_HEIGHT // 2, :, 1].reshape(scene.BITS, -1).mean(axis=1) > 128
    return (
        scene.get_frame_counter() - sum(int(bar) << bit for bit, bar in enumerate(bars))
    ) % 2**scene.BITS


class Camera:
    """`kind` is "rtsp" or "http". It can be killed, and restarted at the same address.

    An RTSP camera with a `clip`, a raw H.264 file with access unit delimiters, repeats that
    instead, and so spends no time on encoding.
    """

    def __init__(self, kind, password="", size=(320, 240), clip=""):
        self.kind, self.password, self.size, self.port = kind, password, size, 0
        self._clip = clip
        self.start()

    @property
    def url(self):
        return self.format_url(quote(self.password, safe=""))

    def format_url(self, password):
        userinfo = f"admin:{password}@" if password else ""
        return f"{self.kind}://{userinfo}127.0.0.1:{self.port}/live"

    def start(self):
        python = SYSTEM_PYTHON if self.kind == "rtsp" else sys.executable
        script = Path(__file__).with_name(f"serve_{self.kind}.py")
        self._process = subprocess.Popen(
            [python, "-E", script, *map(str, (self.port, *self.size, self.password, self._clip))],
            stdout=subprocess.PIPE,
        )
        with self._process.stdout as stdout:
            assert select.select([stdout], [], [], 60)[0], "the server did not start"
            self.port = int(stdout.readline())

    def suspend(self):
        os.kill(self._process.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self._process.pid, signal.SIGCONT)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
