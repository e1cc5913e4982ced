"""Fixtures for video files, cameras and `lcsdk watch`."""

import logging
import os
import subprocess
import sys
import sysconfig
from contextlib import ExitStack
from pathlib import Path

import pytest
from click.testing import CliRunner

import lcsdk
from lcsdk.cli import main
from tests.support import cameras, requirements, synthetic, video_files

DEBIAN_PACKAGES = Path("/usr/lib/python3/dist-packages")


@pytest.fixture(scope="session")
def video_path(tmp_path_factory):
    """One second each of red, gray and blue, at 20 frames a second."""
    return video_files.write_video(
        tmp_path_factory.mktemp("clip") / "clip.mp4", video_files.COLOR_SEQUENCE
    )


@pytest.fixture(params=["http", "rtsp"])
def start_camera(request):
    if request.param == "rtsp" and not cameras.has_rtsp():
        requirements.skip_or_fail(cameras.MISSING_RTSP_MESSAGE)
    with ExitStack() as stack:
        yield lambda password="": stack.enter_context(cameras.Camera(request.param, password))


@pytest.fixture
def mjpeg_camera():
    with cameras.Camera("http") as camera:
        yield camera


@pytest.fixture(scope="session")
def color_model_flags(color_model_path):
    """A cached bundle does not import onnx, which is incompatible with Debian's NumPy."""
    bundle = color_model_path.with_name("watched.lcsdk")
    lcsdk.Recognizer(color_model_path, device="cpu", **synthetic.COLOR_SETTINGS).save(bundle)
    lcsdk.Recognizer(bundle, device="cpu").close()
    return ["--model", bundle, "--device", "cpu"]


@pytest.fixture
def run_watch(run_cli, color_model_flags):
    return lambda *arguments, **options: run_cli("watch", *color_model_flags, *arguments, **options)


@pytest.fixture
def invoke_watch(color_model_flags, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setattr(logging.getLogger("lcsdk"), "handlers", [])  # the command replaces them
    return lambda *arguments: CliRunner().invoke(
        main, ["watch", *map(str, (*color_model_flags, *arguments))]
    )


@pytest.fixture
def start_watch(color_model_flags, tmp_path):
    """Starts the command in its own process group, as a shell would start it."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            process = subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "lcsdk",
                    "watch",
                    *map(str, (*color_model_flags, *arguments)),
                ],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
                cwd=tmp_path,
                start_new_session=True,
                **options,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture(scope="session")
def system_opencv_environment(tmp_path_factory):
    """An environment with Debian's OpenCV, which like a Jetson's has GStreamer."""
    library = DEBIAN_PACKAGES / f"cv2{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not library.exists():
        requirements.skip_or_fail("needs Debian's python3-opencv, for this version of Python")
    directory = tmp_path_factory.mktemp("system")
    for path in library, DEBIAN_PACKAGES / "numpy":
        (directory / path.name).symlink_to(path)
    # Importing PyPI's OpenCV points these at its own Qt, which Debian's cannot load.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("QT_")}
    return video_files.prepend_python_path(directory, environment)
