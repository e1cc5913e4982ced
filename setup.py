"""Build the native extensions with CMake. Everything else is in pyproject.toml.

LCSDK_CUDA=ON requires the CUDA kernels and OFF omits them. By default they are built when
nvcc is found, and on a Jetson always.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

NATIVE = Extension("lcsdk._native", sources=[])
CUDA = Extension("lcsdk._cuda", sources=[], optional=True)


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        cuda_module = Path(self.get_ext_fullpath(CUDA.name)).resolve()
        cuda_module.unlink(missing_ok=True)  # remove a stale module if LCSDK_CUDA=OFF
        # --fresh: pip installs the build tools in a new temporary directory for every build.
        configure = ["cmake", "--fresh", "-G", "Ninja", "-S", ".", "-B", self.build_temp]
        settings = [
            "-DLCSDK_PYTHON=ON",
            "-DLCSDK_RUNTIME=OFF",
            f"-DLCSDK_CUDA={os.environ.get('LCSDK_CUDA') or 'AUTO'}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={cuda_module.parent}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(configure + settings, check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(ext_modules=[NATIVE, CUDA], cmdclass={"build_ext": CMakeBuild})
