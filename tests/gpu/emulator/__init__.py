"""An emulated GPU: the product's CUDA source on the CPU under sanitizers, on a fake driver.

`build_emulator` returns the environment of a process in which lcsdk and real pycuda find that GPU,
with a fake TensorRT. It tests logic, not speed or the behavior of NVIDIA's libraries.
"""

import ctypes
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
ENVIRONMENT_VARIABLE = "LCSDK_EMULATOR"
ACTIVE = ENVIRONMENT_VARIABLE in os.environ

_SOURCES = ROOT / "csrc"
_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]


def build_emulator(compiler, pybind11_include, cache_directory):
    sources = sorted({*_SOURCES.rglob("*.*"), *HERE.glob("*.*")} - {*_SOURCES.glob("runtime/*")})
    key = repr((sys.version, pybind11_include)).encode() + b"".join(map(Path.read_bytes, sources))
    directory, digest = cache_directory.resolve(), hashlib.sha256(key).hexdigest()
    stamp = directory / "digest"
    with FileLock(directory / "lock"):  # test_cpp.py links these objects too
        if not stamp.exists() or stamp.read_text() != digest:
            stamp.unlink(missing_ok=True)
            _compile(compiler, pybind11_include, directory)
            stamp.write_text(digest)
    (directory / "sitecustomize.py").write_text(
        "from tests.gpu import emulator\nemulator.install_emulator()\n"
    )
    # libstdc++ too, or the sanitizer cannot intercept exceptions in a Python written in C.
    preloads = [
        subprocess.check_output([compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        ENVIRONMENT_VARIABLE: str(directory),
        "PYTEST_ADDOPTS": "",  # the outer run's workers are not for the inner one
        "PYTHONPATH": os.pathsep.join([str(directory), str(ROOT)]),
        "LD_PRELOAD": " ".join(preloads),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=2",
    }


def _compile(compiler, pybind11_include, directory):
    includes = [HERE, _SOURCES, _SOURCES / "include", pybind11_include]
    common = [compiler, "-std=c++17", "-fPIC", f"-I{sysconfig.get_paths()['include']}"]
    common += [*(f"-I{path}" for path in includes), '-DLCSDK_CUDA_ARCHITECTURES="emulated"']
    bindings = [*(_SOURCES / "python/cuda").glob("*.cpp"), _SOURCES / "python/frames.cpp"]
    unity = directory / "bindings.cpp"
    included = [*bindings, *_SOURCES.glob("common/*.cpp"), *_SOURCES.glob("cuda/*.cpp")]
    included += _SOURCES.glob("executor/*.cpp")
    unity.write_text("".join(f'#include "{path}"\n' for path in included))
    sanitized_flags = ["-c", "-g1", "-fvisibility=hidden", *_SANITIZERS]
    jobs = {
        "decide.o": [*sanitized_flags, "-O1", "-xc++", _SOURCES / "cuda/decide.cu"],
        "bindings.o": ["-c", "-g1", "-fvisibility=hidden", "-fsanitize=address", unity],
        "preprocess.o": [*sanitized_flags, "-O1", "-xc++", _SOURCES / "cuda/preprocess.cu"],
        "libcuda.so.1": [
            *("-O1", "-shared", "-Wl,-soname,libcuda.so.1"),
            *(HERE / "driver.cpp", HERE / "threads.cpp"),
        ],
    }

    def run(name):
        subprocess.run([*common, *jobs[name], "-o", directory / name], check=True)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(run, jobs))
    link = [compiler, "-shared", *_SANITIZERS, *jobs, "-o", "_cuda.so"]
    subprocess.run(link, check=True, cwd=directory)


@cache
def load_driver():
    library = ctypes.CDLL(str(Path(os.environ[ENVIRONMENT_VARIABLE], "libcuda.so.1")))
    library.emulator_get.restype = ctypes.c_long
    return library


def install_emulator():
    load_driver()  # a later dlopen of libcuda.so.1 now returns this library
    import lcsdk
    from tests.gpu.emulator import tensorrt

    spec = importlib.util.spec_from_file_location(
        "lcsdk._cuda", Path(os.environ[ENVIRONMENT_VARIABLE], "_cuda.so")
    )
    lcsdk._cuda = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(lcsdk._cuda)
    sys.modules["tensorrt"] = tensorrt
    if importlib.util.find_spec("pycuda"):
        flags = sys.getdlopenflags()
        sys.setdlopenflags(os.RTLD_LAZY)  # the fake has only the functions that get called
        importlib.import_module("pycuda.driver")
        sys.setdlopenflags(flags)


def get_counter(name):
    """Return a count of calls, of bytes ("pinned up", "pageable up", "down") or of live objects."""
    return load_driver().emulator_get(name.encode())


@contextmanager
def count_calls(*names):
    """Yield a dictionary that, on exit, contains the increase of each counter."""
    deltas = {name: get_counter(name) for name in names}
    yield deltas
    deltas.update({name: get_counter(name) - before for name, before in deltas.items()})


@contextmanager
def inject_failure(function, status):
    load_driver().emulator_set(f"fail {function}".encode(), ctypes.c_long(status))
    try:
        yield
    finally:
        load_driver().emulator_set(f"fail {function}".encode(), ctypes.c_long(0))
