"""How the build finds nvcc, and that the kernels compile cleanly. These need no GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import device
from tests.gpu.emulator import ROOT
from tests.support import requirements

OLDER_NVCC = "LCSDK_TEST_OLDER_NVCC"
JETSON = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_VERSION=5.15.148-tegra"


def find_older_nvcc():
    return os.environ.get(OLDER_NVCC) or requirements.skip_or_fail(
        f"needs nvcc 12: set {OLDER_NVCC} to it"
    )


@pytest.fixture
def configure(tmp_path):
    def run(*options, **environment):
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith("CUDA")
        }
        command = [
            requirements.require_program("cmake"),
            "-S",
            ROOT,
            "-B",
            tmp_path / "build",
            *options,
        ]
        process = subprocess.run(
            command, capture_output=True, text=True, env=inherited | environment
        )
        return process.returncode, " ".join((process.stdout + process.stderr).split())

    return run


@pytest.mark.parametrize(
    "find_nvcc", [lambda: requirements.require_program("nvcc"), find_older_nvcc], ids=["new", "old"]
)
def test_kernels_compile_without_warnings(find_nvcc, tmp_path):
    flags = "-std=c++17 -arch=sm_87 --expt-relaxed-constexpr -Werror=all-warnings -c"
    sources = sorted((ROOT / "csrc/cuda").glob("*.cu"))
    includes = f"-I{ROOT}/csrc", f"-I{ROOT}/csrc/include"
    command = [find_nvcc(), *flags.split(), "-Xcompiler=-Wall,-Wextra,-Werror", *includes, *sources]
    process = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (process.returncode, process.stdout + process.stderr) == (0, "")
    assert len(list(tmp_path.glob("*.o"))) == 2


def test_build_without_gpu_targets_default_architectures(configure):
    if not device.SKIP_REASON:
        pytest.skip("needs a machine with no GPU")
    status, output = configure(CUDA_HOME=str(Path(find_older_nvcc()).parents[1]))
    assert status == 0, output
    assert f"with {find_older_nvcc()} for 75;80;86;87;89;90 " in output


def test_build_with_gpu_targets_its_architecture(configure, tmp_path):
    """The wrapper sends the build to a mock of the toolkit's device query."""
    wrapper = f"echo '_HERE_={tmp_path}' >&2; exec {requirements.require_program('nvcc')} \"$@\""
    for name, body in ("nvcc", wrapper), ("__nvcc_device_query", "printf 87"):
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    status, output = configure(CUDACXX=str(tmp_path / "nvcc"))
    assert status == 0, output
    assert re.search(r"Building the CUDA kernels with \S+ for 87 ", output)


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ((), 0, "Building for the CPU alone"),
        (("-DLCSDK_CUDA=ON",), 1, "LCSDK_CUDA is ON, but"),
        (JETSON, 1, "This is a Jetson, but"),
        ((*JETSON, "-DLCSDK_CUDA=OFF"), 0, "Generating done"),
    ],
)
def test_missing_nvcc_fails_only_if_cuda_is_expected(configure, options, status, message):
    actual_status, output = configure(*options, CUDACXX="/nowhere/nvcc")
    assert (actual_status, message in output) == (status, True), output


def test_cpu_start_imports_no_cuda_modules(color_model_path):
    program = f"""
import sys, lcsdk
from tests.support import synthetic
recognizer = lcsdk.Recognizer({str(color_model_path)!r}, device="cpu", **synthetic.COLOR_SETTINGS)
recognizer(synthetic.create_frame("red"))
print([name for name in sys.modules if "_cuda" in name or "tensorrt" in name or "pycuda" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"[]\n"
