"""`lcsdk::Recognizer` against OpenCV DNN, OpenCV + ONNX Runtime and the Python package.

Usage: python -m benchmarks.cpp_recognizer [BUILD_DIRECTORY]
CMAKE_PREFIX_PATH must lead to OpenCV and to the dependencies in docs/cpp.md.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

import lcsdk
from benchmarks.baselines.preprocessing import THREAD_COUNT
from benchmarks.frames import MAX_RELATIVE_ERROR, create_recognizer, export_model
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.timing import Timing, collect_timings, format_duration
from tests.support import camera_frames

ROUND_COUNT, ROUND_SECONDS, SETTLE_SECONDS = 15, 0.2, 0.06
CPP, PYTHON = "lcsdk int8, C++", "lcsdk int8, Python"
DNN, ONNX_RUNTIME = "OpenCV DNN fp32", "OpenCV + ONNX Runtime fp32"
TARGETS = {PYTHON: 1, DNN: 2, ONNX_RUNTIME: 2}
MAX_STARTUP_RATIO = 0.5
# The same work as examples/cpp/recognize.cpp.
PYTHON_SCRIPT = """
import sys, lcsdk, numpy
recognizer = lcsdk.Recognizer(sys.argv[1], device="cpu")
frame = numpy.frombuffer(sys.stdin.buffer.read(), "u1").reshape(1080, 1920, 3)
result = recognizer(frame)
print(result.label or "unknown", result.score, sep="\\t", flush=True)
"""


def build_programs(directory):
    source, cmake = Path(__file__).parent / "cpp", (sys.executable, "-m", "cmake")
    subprocess.check_output([*cmake, "-S", source, "-B", directory, "-DLCSDK_RUNTIME=ON"])
    targets = "--target", "recognize", "frame_timing"
    subprocess.check_output([*cmake, "--build", directory, "-j", "2", *targets])


def request_timings(process):
    print(ROUND_SECONDS, file=process.stdin, flush=True)
    return [float(seconds) for seconds in process.stdout.readline().split()]


def benchmark_latency(directory, bundle_path, frames):
    recognizer = create_recognizer(bundle_path)
    graph_path = export_model(recognizer.model, directory)
    np.array(frames).tofile(directory / "frames")
    expected = [result.score for result in map(recognizer, frames)]
    programs = {CPP: "lcsdk", DNN: "dnn", ONNX_RUNTIME: "onnxruntime"}
    with ExitStack() as stack:
        timers = {}
        for name, program in programs.items():
            path = bundle_path if name == CPP else graph_path
            command = directory / "frame_timing", program, path, directory / "frames"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen([*command, str(THREAD_COUNT)], **pipes))
            actual = np.array(process.stdout.readline().split(), float)
            np.testing.assert_allclose(
                actual, expected, 1e-3 if name == CPP else MAX_RELATIVE_ERROR
            )
            timers[name] = partial(request_timings, process)
        call = partial(next, map(recognizer, cycle(frames)))
        timers[PYTHON] = partial(collect_timings, call, ROUND_SECONDS)
        samples = {name: [] for name in timers}
        for _ in range(ROUND_COUNT):
            for name, timer in timers.items():
                time.sleep(SETTLE_SECONDS)
                samples[name] += timer()
    timings = {name: Timing.from_samples(durations) for name, durations in samples.items()}
    columns = "implementation", "median", "99th percentile", "speedup of lcsdk in C++"
    table = Table("resnet18, from a 1080p frame to its decision", *columns)
    for name, timing in timings.items():
        speedup = format_min_target(timing.median / timings[CPP].median, TARGETS.get(name))
        table.print_row(name, *map(format_duration, timing), speedup)


def measure_first_result(command, frame_path):
    """Return the seconds until `command` prints a result, and that result's label."""
    with frame_path.open("rb") as file:
        start = time.perf_counter()
        with subprocess.Popen(command, stdin=file, stdout=subprocess.PIPE, text=True) as process:
            label, _ = process.stdout.readline().split("\t")
            return time.perf_counter() - start, label


def benchmark_startup(directory, bundle_path, frame):
    frame.tofile(directory / "frame")
    commands = {
        CPP: [directory / "recognize", bundle_path, "1920", "1080"],
        PYTHON: [sys.executable, "-c", PYTHON_SCRIPT, bundle_path],
    }
    rounds = [
        [measure_first_result(command, directory / "frame") for command in commands.values()]
        for _ in range(10)
    ][1:]
    assert len({label for results in rounds for _, label in results}) == 1
    medians = np.median([[seconds for seconds, _ in results] for results in rounds], axis=0)
    table = Table(
        "Process start to first result", "implementation", "median", "fraction of Python's"
    )
    ratio = format_max_target(medians[0] / medians[1], MAX_STARTUP_RATIO, "{:.2f}")
    table.print_row(CPP, format_duration(medians[0]), ratio)
    table.print_row(PYTHON, format_duration(medians[1]), "")


def run_benchmarks(directory):
    build_programs(directory)
    frames = camera_frames.create_distinct_frames("1080p", 4)
    # The baselines compute log-sum-exp. The startup includes the tables of the default score.
    for name, score in ("exp", "exp"), ("default", None):
        with lcsdk.Recognizer("resnet18", device="cpu", score=score) as recognizer:
            recognizer.save(directory / f"{name}.lcsdk")
    benchmark_latency(directory, directory / "exp.lcsdk", frames)
    benchmark_startup(directory, directory / "default.lcsdk", frames[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmarks(Path(sys.argv[1] if sys.argv[1:] else temporary_directory))
