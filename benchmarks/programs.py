"""End-to-end benchmarks with resnet18: cold start, image files, CLI commands and C++ calls."""

import compileall
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.baselines import predict_files
from benchmarks.frames import create_recognizer, export_model, quantize_baseline
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.images.dataset import find_images
from lcsdk.images.samples import SAMPLES
from lcsdk.timing import Timing, format_duration
from tests.support import camera_frames, data

LCSDK = sys.executable, "-m", "lcsdk"
# A child inherits the peak RSS of its parent, so launch it from a small intermediate process.
_MEASUREMENT_SCRIPT = (
    "import resource, subprocess, sys, time; start = time.perf_counter();"
    "subprocess.run(sys.argv[1:], check=True, stderr=subprocess.DEVNULL);"
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def measure_command(*command):
    """Return the stdout lines, elapsed seconds and peak RSS in MB of `command`."""
    wrapped_command = sys.executable, "-c", _MEASUREMENT_SCRIPT, *map(str, command)
    *lines, last_line = subprocess.check_output(wrapped_command, text=True).splitlines()
    seconds, kilobytes = map(float, last_line.split())
    return lines, seconds, kilobytes / 1024


def benchmark_cold_start(directory):
    for package in "lcsdk", "benchmarks":  # pip compiles bytecode; a checkout may have none
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    image_path, path = (
        SAMPLES / "coffee.jpg",
        export_model(create_recognizer("resnet18").model, directory),
    )
    script = sys.executable, "-m", "benchmarks.baselines.predict_files"
    commands = {
        "lcsdk int8": (*LCSDK, "predict", "--json", "--device", "cpu", image_path),
        "PyTorch + pytorch-ood fp32": (*script, "pytorch", "-", image_path),
        "ONNX Runtime fp32": (*script, "onnx", path, image_path),
        "OpenVINO default": (*script, "openvino", path, image_path),
        "OpenVINO int8": (
            *script,
            "openvino",
            quantize_baseline(path, camera_frames.create_distinct_frames("720p", 32)),
            image_path,
        ),
    }
    rounds = [
        {name: measure_command(*command) for name, command in commands.items()} for _ in range(6)
    ][1:]
    index = json.loads(rounds[0]["lcsdk int8"][0][0])["index"]
    columns = (
        "median",
        "slowest",
        "peak memory",
        "lcsdk speedup",
        "lcsdk memory ratio",
    )
    table = Table("Process start to first result, model cached", "implementation", *columns)
    lcsdk_seconds = lcsdk_peak = None
    for name in commands:
        outputs, seconds, megabytes = zip(*(results[name] for results in rounds), strict=True)
        timing, peak, ratios = Timing.from_samples(list(seconds)), max(megabytes), ("", "")
        if lcsdk_seconds:
            assert outputs[0] == [str(index)], name
            speedup, memory_ratio = timing.median / lcsdk_seconds, lcsdk_peak / peak
            has_target = name.startswith("PyTorch")
            ratios = (
                format_min_target(
                    speedup, 5 if has_target else 1.2 if name.startswith("ONNX") else None
                ),
                format_max_target(memory_ratio, 0.25) if has_target else f"{memory_ratio:.0%}",
            )
        else:
            lcsdk_seconds, lcsdk_peak = timing.median, peak
        table.print_row(name, *map(format_duration, timing), f"{peak:.0f} MB", *ratios)


def write_large_jpegs(directory, count):
    """Return the paths of `count` 12-megapixel files, of which four are distinct."""
    paths = [Path(directory, f"{n}.jpg") for n in range(count)]
    for n, path in enumerate(paths):
        if n < 4:
            image = camera_frames.create_rgb_image((4032, 3024), ("coffee", "cat")[n % 2], n)
            Image.fromarray(image).save(path, quality=90)
        else:
            path.hardlink_to(paths[n % 4])
    return paths


def benchmark_image_files(directory):
    large_paths = write_large_jpegs(directory, 48)
    small_paths = list(find_images(data.require_data("data/imagenet/known")))[:300]
    recognizer, baseline = create_recognizer("resnet18"), predict_files.create_pytorch_classifier()
    calls = lambda paths: [result.index for result in recognizer.each(paths)], baseline
    columns = (
        "lcsdk int8",
        "PyTorch fp32 with a DataLoader",
        "lcsdk speedup",
        "lcsdk predict, with startup",
    )
    table = Table("Image files: time per image", "images", *columns)
    megabytes = large_paths[0].stat().st_size / 1e6
    cases = (f"12 megapixels, {megabytes:.1f} MB", large_paths, 3), ("299 x 299", small_paths, None)
    for case, paths, target in cases:
        times, predictions = [[], []], []
        for _ in range(3):
            for call, samples in zip(calls, times, strict=True):
                start = time.perf_counter()
                predictions.append(call(paths))
                samples.append((time.perf_counter() - start) / len(paths))
        assert np.mean(np.equal(*predictions[:2])) > 0.9
        lcsdk_seconds, baseline_seconds = np.median(times, axis=1)
        _, seconds, peak = measure_command(*LCSDK, "predict", "--device", "cpu", *paths)
        command_cell = f"{format_duration(seconds / len(paths))}, {peak:.0f} MB"
        table.print_row(
            f"{len(paths)} of {case}",
            format_duration(lcsdk_seconds),
            format_duration(baseline_seconds),
            format_min_target(baseline_seconds / lcsdk_seconds, target),
            command_cell,
        )


def benchmark_commands(directory):
    data_directory = data.require_data("data/imagenet")
    known = "--known", data_directory / "known"
    unknown = "--unknown", data_directory / "unknown"
    table = Table(
        "Commands on 1000 known images", "command", "time", "peak memory", "ratio to predict"
    )
    for flags in (), ("--precision", "fp32"):
        flags = "--device", "cpu", *flags
        jobs = {
            "predict": (data_directory / "known",),
            "calibrate": (*known, "-o", Path(directory, "out.lcsdk")),
            "evaluate": (*known, *unknown),
        }
        for name, arguments in jobs.items():
            _, seconds, peak = measure_command(*LCSDK, name, *arguments, *flags)
            if name == "predict":
                predict_seconds = seconds
            ratio = (
                format_max_target(seconds / predict_seconds, 3, "{:.2f}x")
                if name == "calibrate"
                else f"{seconds / predict_seconds:.2f}x"
            )
            table.print_row(
                f"`{' '.join((name, *flags[2:]))}`",
                format_duration(seconds),
                f"{peak:.0f} MB",
                ratio,
            )


def benchmark_cpp(directory):
    source, cmake = Path(__file__).parent / "cpp", (sys.executable, "-m", "cmake")
    subprocess.check_output([*cmake, "-S", source, "-B", f"{directory}/cpp", "-DLCSDK_RUNTIME=OFF"])
    subprocess.check_output([*cmake, "--build", f"{directory}/cpp", "-j", "2"])
    table = Table("The kernels called from C++", "call", "median")
    for line in measure_command(f"{directory}/cpp/timing")[0]:
        name, seconds = line.rsplit(" ", 1)
        table.print_row(name, format_duration(float(seconds)))


if __name__ == "__main__":
    suites = {
        "cold_start": benchmark_cold_start,
        "files": benchmark_image_files,
        "commands": benchmark_commands,
        "cpp": benchmark_cpp,
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        for suite in sys.argv[1:] or suites:
            suites[suite](temporary_directory)
