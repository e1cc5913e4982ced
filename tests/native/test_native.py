"""The CPU kernels without Python: under the sanitizers, and for Arm under emulation."""

import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from lcsdk import _native
from tests.support import requirements

SOURCE_DIRECTORY = Path(__file__).parent


def build_and_run(directory, *cmake_options, runner=()):
    """Build and run exercise.cpp. Return (value, tolerance) rows for each instruction set."""
    requirements.require_module("cmake")
    cmake = sys.executable, "-m", "cmake"
    subprocess.run(
        [*cmake, "-S", SOURCE_DIRECTORY, "-B", directory / "build", *cmake_options], check=True
    )
    subprocess.run([*cmake, "--build", directory / "build", "-j", "2"], check=True)
    subprocess.run([*runner, directory / "build/exercise"], cwd=directory, check=True, timeout=300)
    return {p.name: np.fromfile(p).reshape(-1, 2) for p in directory.iterdir() if p.is_file()}


def assert_outputs_close(actual, expected):
    assert len(actual) == len(expected) > 100_000
    assert np.array_equal(np.isnan(actual[:, 0]), np.isnan(expected[:, 0]))
    assert not np.any(np.abs(actual[:, 0] - expected[:, 0]) > expected[:, 1])


@pytest.fixture(scope="module")
def sanitized_outputs(tmp_path_factory):
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    # The same checks with less generated code, to compile faster. UB raises SIGILL.
    flags += " -fsanitize-undefined-trap-on-error"
    flags += " --param=asan-instrumentation-with-call-threshold=0"
    flags += " -DLCSDK_KERNEL_INLINE=inline -fno-inline-functions-called-once"
    cmake_options = "-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_CXX_FLAGS={flags}"
    return build_and_run(tmp_path_factory.mktemp("sanitized"), *cmake_options)


def test_variants_pass_sanitizers_and_agree(sanitized_outputs):
    assert set(sanitized_outputs) == set(_native.list_variants())
    for actual in sanitized_outputs.values():
        assert_outputs_close(actual, sanitized_outputs[_native.list_variants()[0]])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="cross-compiles from x86_64")
def test_neon_matches_sse2(sanitized_outputs, tmp_path):
    compiler, qemu = (
        requirements.require_program("aarch64-linux-gnu-g++"),
        requirements.require_program("qemu-aarch64"),
    )
    cmake_options = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64"
    cmake_options += f"-DCMAKE_CXX_COMPILER={compiler}", "-DCMAKE_EXE_LINKER_FLAGS=-static"
    assert_outputs_close(
        build_and_run(tmp_path, *cmake_options, runner=[qemu])["neon"], sanitized_outputs["sse2"]
    )
