import os
import subprocess
import sys

import pytest

import lcsdk
from lcsdk.backends.selection import _log_warning_once, require_gpu_path
from tests.gpu import emulator
from tests.support import requirements, synthetic


@pytest.fixture(scope="session")
def gpu_backend_available():
    """Require pycuda and TensorRT, which is a fake on the emulated GPU."""
    try:
        require_gpu_path()
    except lcsdk.Error as error:
        requirements.skip_or_fail(str(error))


@pytest.fixture(scope="session")
def engine_cache_directory(tmp_path_factory):
    """A cache shared by the tests that do not test caching: real builds are slow."""
    return tmp_path_factory.mktemp("engines")


@pytest.fixture
def open_color_recognizer(gpu_backend_available, color_model_path, engine_cache_directory):
    def open_recognizer(model=color_model_path, **options):
        settings = {
            "device": "cuda",
            "cache_dir": engine_cache_directory,
            **synthetic.COLOR_SETTINGS,
            **options,
        }
        return lcsdk.Recognizer(model, **settings)

    _log_warning_once.cache_clear()
    return open_recognizer


@pytest.fixture
def fake_tensorrt(gpu_backend_available):
    """The fake TensorRT, for tests that inject failures or count driver calls."""
    from tests.gpu.emulator import tensorrt

    tensorrt.builds.clear()
    yield tensorrt
    tensorrt.injected_failures.clear()
    tensorrt.set_version("10.3.0")


@pytest.fixture(autouse=True)
def check_no_api_violations():
    yield
    if emulator.ACTIVE:
        from tests.gpu.emulator import tensorrt

        recorded_violations, tensorrt.violations[:] = tensorrt.violations[:], []
        assert not recorded_violations
        assert emulator.get_counter("pushed") == emulator.get_counter("device") == 0


@pytest.fixture
def start_script(gpu_backend_available, color_model_path, engine_cache_directory):
    """Start a program in which `open_recognizer()` opens the color model and `red` is a frame."""

    def launch_script(body, cache=engine_cache_directory, **environment):
        preamble = f"""
import os, sys, threading, time, lcsdk
from tests.support import synthetic
red = synthetic.create_frame("red")
def open_recognizer(device="cuda"):
    options = dict(device=device, cache_dir={str(cache)!r})
    return lcsdk.Recognizer({str(color_model_path)!r}, **options, **synthetic.COLOR_SETTINGS)
"""
        return subprocess.Popen(
            [sys.executable, "-W", "ignore::DeprecationWarning", "-c", preamble + body],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=emulator.ROOT,
            env=os.environ | environment,
        )

    return launch_script
