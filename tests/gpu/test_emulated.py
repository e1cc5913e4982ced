"""Runs the GPU's tests in a process that has the emulated GPU (see emulator/__init__.py)."""

import re
import subprocess
import sys

import pytest

from tests.gpu import emulator
from tests.support import requirements


@pytest.fixture(scope="module")
def run_emulated_tests(pytestconfig, cache_directory):
    compiler, pybind11 = (
        requirements.require_program("g++"),
        requirements.require_module("pybind11"),
    )
    directory = pytestconfig.cache.mkdir("emulator")
    environment = emulator.build_emulator(compiler, pybind11.get_include(), directory)

    def run(*arguments):
        # A sanitizer's report is written to the file descriptor, which pytest must not capture.
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *arguments]
        process = subprocess.run(
            command, capture_output=True, text=True, cwd=emulator.ROOT, env=environment, timeout=900
        )
        assert process.returncode == 0, process.stdout[-8000:] + process.stderr[:8000]
        return int(re.search(r"(\d+) passed", process.stdout)[1])

    return run


def test_kernels_match_reference(run_emulated_tests):
    assert (
        run_emulated_tests(
            "tests/scoring/test_decide.py", "tests/images/test_preprocess_kernel.py", "-k", "cuda"
        )
        > 200
    )


def test_cuda_array_suite_passes(run_emulated_tests):
    assert run_emulated_tests("tests/gpu/test_arrays.py") > 15


def test_backend_suite_passes_on_real_pycuda(run_emulated_tests):
    requirements.require_module("pycuda")
    assert run_emulated_tests("tests/gpu/test_backend.py", "tests/gpu/test_faults.py") > 50
