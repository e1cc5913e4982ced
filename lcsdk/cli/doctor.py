"""`lcsdk doctor`: installed components, the selected backend, and a self-test of it."""

import json
import platform
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import click
import numpy as np
import PIL

from lcsdk import _native
from lcsdk._version import __version__
from lcsdk.adapters import onnx_runtime
from lcsdk.adapters.opencv import import_opencv
from lcsdk.backends.selection import open_first_device, select_uncalibrated_precision
from lcsdk.backends.verification import compare_outputs
from lcsdk.cli.options import add_recognizer_options, json_option
from lcsdk.cuda.detection import require_kernels
from lcsdk.cuda.driver import count_gpus
from lcsdk.errors import DeviceError, Error
from lcsdk.images.dataset import find_images
from lcsdk.images.samples import SAMPLES
from lcsdk.recognizer import Recognizer
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.terminal import escape_control_characters

ReportEntry = tuple[str, str]


@click.command()
@add_recognizer_options
@json_option
def doctor(as_json: bool, **options: Any) -> None:
    """Show what is installed and which path will run, and test that path.

    The test uses a tiny model of its own; with --model, it also tries that one. With
    --device cuda it fails unless the whole GPU path works.
    """
    source = click.get_current_context().get_parameter_source("model")
    has_user_model = source is not click.core.ParameterSource.DEFAULT
    report: dict[str, str] = {}

    def add_entry(name: str, value: str) -> None:
        report[name] = value
        if not as_json:
            print(f"{name:<14}{escape_control_characters(value)}", flush=True)

    for entry in _describe_installation(get_cache_directory(options["cache_dir"])):
        add_entry(*entry)
    try:
        for entry in _run_self_test(options):
            add_entry(*entry)
        if has_user_model:
            add_entry("model", _test_user_model(options))
    except Error as error:
        add_entry("FAILED", str(error))
    if as_json:
        print(json.dumps(report))
    sys.exit(1 if "FAILED" in report else 0)


def _describe_installation(cache_directory: Path) -> Iterator[ReportEntry]:
    yield "lcsdk", __version__
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "NumPy", np.__version__
    yield "ONNX Runtime", onnx_runtime.import_onnxruntime().__version__
    yield "Pillow", PIL.__version__
    yield "OpenCV", _describe_or_explain(_describe_opencv)
    yield (
        "CPU",
        f"{_native.get_variant()} vector instructions, {_native.count_available_cores()} cores",
    )
    yield "CUDA kernels", _describe_or_explain(_describe_kernels)
    yield "GPU", _describe_or_explain(_describe_gpus)
    yield "TensorRT", _describe_or_explain(lambda: _import_gpu_module("adapter").get_version())
    yield "cache", str(cache_directory)


def _describe_or_explain(describe: Callable[[], str]) -> str:
    try:
        return describe()
    except Error as error:
        return f"none: {error}"


def _import_gpu_module(name: str) -> Any:
    return import_module(f"lcsdk.backends.tensorrt.{name}")


def _describe_opencv() -> str:
    cv2 = import_opencv()
    lines = cv2.getBuildInformation().splitlines()
    gstreamer = any("GStreamer" in line and "YES" in line for line in lines)
    return f"{cv2.__version__}, {'with' if gstreamer else 'without'} GStreamer"


def _describe_kernels() -> str:
    require_kernels()
    from lcsdk import _cuda

    major, minor = divmod(_cuda.CUDA_VERSION // 10, 100)
    return f"CUDA {major}.{minor}, for the architectures {_cuda.ARCHITECTURES}"


def _describe_gpus() -> str:
    count = count_gpus()
    try:
        return str(_import_gpu_module("gpu").describe_gpus(count))
    except DeviceError as error:
        return f"{count} found, but {error}"


def _run_self_test(options: dict[str, Any]) -> Iterator[ReportEntry]:
    from lcsdk.diagnostics import self_test  # onnx is slow to import

    device, cache_directory = options["device"], get_cache_directory(options["cache_dir"])
    precision = select_uncalibrated_precision(options["precision"])

    def open_recognizer(device: str) -> Recognizer:
        settings = {
            "precision": precision,
            "threads": options["threads"],
            "cache_dir": cache_directory,
        }
        return Recognizer(self_test.build_color_model(), device=device, **settings)

    recognizer, gpu_error = open_first_device(open_recognizer, device, precision)
    reason = "since the whole GPU path works" if device == "auto" else "as requested"
    reason = f"since {gpu_error}" if gpu_error else reason
    with recognizer:
        yield "path", f"{recognizer.device} in {recognizer.precision}, {reason}"
        if errors := self_test.find_self_test_errors(recognizer, cache_directory):
            raise DeviceError("; ".join(errors))
        suffix = "" if recognizer.device == "cpu" else ", and the CPU's scores"
    yield "self-test", f"passed: frames, views, a batch and regions give the right classes{suffix}"


def _test_user_model(options: dict[str, Any]) -> str:
    image_paths = list(find_images(SAMPLES))
    with Recognizer(**options) as recognizer:
        recognizer.clear_roi()  # the samples are not frames of the calibrated camera
        actual, path = (
            recognizer.logits(image_paths),
            f"{recognizer.device} in {recognizer.precision}",
        )
        name = recognizer.model.name
    if not np.isfinite(actual).all():
        raise DeviceError(f"on {path}, {name} gives NaN or infinity for the sample images")
    if path == "cpu in fp32":
        return f"{name} runs on {path}"
    options.update(device="cpu", precision="fp32")
    with Recognizer(**options) as cpu:
        cpu.clear_roi()
        expected = cpu.logits(image_paths)
    max_error = compare_outputs(actual, expected).max_absolute
    match_count = int((actual.argmax(axis=1) == expected.argmax(axis=1)).sum())
    return (
        f"{name} runs on {path}; against the CPU in fp32, {match_count} of {len(image_paths)} "
        f"sample images get the same class, and logits differ by at most {max_error:.2g}"
    )
