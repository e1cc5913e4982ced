"""Frame-to-decision latency against PyTorch, ONNX Runtime and OpenVINO."""

import contextlib
import io
import sys
import tempfile
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

import lcsdk
from benchmarks.baselines import pipeline, preprocessing
from benchmarks.baselines.onnx_runtime import create_onnx_runtime_engine
from benchmarks.baselines.openvino import create_openvino_engine, quantize_for_openvino
from benchmarks.baselines.pipeline import create_pipeline
from benchmarks.baselines.preprocessing import THREAD_COUNT
from benchmarks.baselines.pytorch import create_pytorch_pipeline
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.calibration.dataset import CalibrationSample, SampleReader
from lcsdk.calibration.int8 import measure_int8_ranges
from lcsdk.diagnostics.stage_latency import time_stages
from lcsdk.diagnostics.synthetic_models import (
    TRAINED_DENSITY,
    build_seeded_alexnet,
    generate_sample_crops,
)
from lcsdk.graph import editing
from lcsdk.graph.definition import LOGITS
from lcsdk.images.dataset import find_images
from lcsdk.models.backbones import BACKBONES
from lcsdk.timing import format_duration, time_interleaved
from tests.support import camera_frames, data

RESNET_TARGETS = {
    "PyTorch + pytorch-ood fp32": [5],
    "ONNX Runtime fp32": [2.5],
    "OpenVINO default": [2],
    "OpenVINO int8": [1],
}
RESNET_SIZES = "VGA", "1280 x 960", "1080p"
VIT_TARGETS = {"OpenVINO default": [1.5, None]}
ALEXNET_TARGETS = {
    "ONNX Runtime fp32": [2, None],
    "OpenVINO fp32": [2, None],
    "OpenVINO default": [None, 2],
    "OpenVINO int8": [None, 1.5],
}
MAX_RELATIVE_ERROR = 0.08
COLUMNS = "case", "implementation", "median", "99th percentile"


def create_recognizer(model, precision=None):
    return lcsdk.Recognizer(model, device="cpu", precision=precision, threads=THREAD_COUNT)


def export_model(model, directory):
    """Save the unoptimized graph with the logits as its only output. Return the path."""
    import onnx

    graph = onnx.load_from_string(model.graph.read())
    outputs = [output for output in graph.graph.output if output.name == LOGITS]
    editing.set_repeated_field(graph.graph.output, outputs)
    onnx.save(graph, path := Path(directory, "baseline.onnx"))
    return path


def quantize_baseline(path, frames, *preprocess):
    with contextlib.redirect_stdout(io.StringIO()):
        return quantize_for_openvino(path, frames, *preprocess)


def classify_single(call, frame):
    return call([frame])


def verify_scores(recognizer, baselines, frames, as_batch=False, inexact_baseline=None):
    """Assert that the log-sum-exp of each baseline agrees within the int8 and bf16 tolerance.

    Return the maximum relative error of each baseline. The caller must print that of
    `inexact_baseline`, which may exceed MAX_RELATIVE_ERROR.
    """
    expected, max_errors = lcsdk.cognizance(recognizer.logits(frames)), {}
    for name, call in baselines.items():
        actual = (
            call(frames)[1]
            if as_batch
            else [classify_single(call, frame)[1][0] for frame in frames]
        )
        errors = np.abs(actual / expected - 1)
        max_errors[name] = errors.max()
        message = f"{name}: scores are {actual}, expected {expected}"
        assert np.median(errors) < 0.03, message
        assert name == inexact_baseline or max_errors[name] <= MAX_RELATIVE_ERROR, message
    return max_errors


def run_benchmark(table, case, calls, inputs, targets):
    """Time `calls`. `targets` maps a baseline to one speedup, or None, per lcsdk entry."""
    timings = time_interleaved(
        {name: partial(next, map(call, cycle(inputs))) for name, call in calls.items()}, 1.5
    )
    lcsdk_medians = [timing.median for name, timing in timings.items() if name.startswith("lcsdk")]
    for name, timing in timings.items():
        row_targets = targets.get(name, [None] * len(lcsdk_medians))
        speedups = [
            "" if name.startswith("lcsdk") else format_min_target(timing.median / median, target)
            for median, target in zip(lcsdk_medians, row_targets, strict=True)
        ]
        table.print_row(case, name, *map(format_duration, timing), *speedups)


def benchmark_resnet(name, directory, all_cases):
    recognizer = create_recognizer(name)
    path = export_model(recognizer.model, directory)
    int8_path = quantize_baseline(path, camera_frames.create_distinct_frames("720p", 32))
    lcsdk_name = f"lcsdk {recognizer.precision}"

    def create_baselines(batch_size):
        return {
            "PyTorch + pytorch-ood fp32": create_pytorch_pipeline(name),
            "ONNX Runtime fp32": create_pipeline(create_onnx_runtime_engine(path)),
            "OpenVINO default": create_pipeline(create_openvino_engine(path, batch_size)),
            "OpenVINO int8": create_pipeline(create_openvino_engine(int8_path, batch_size)),
        }

    table, single = Table(name, *COLUMNS, "lcsdk speedup"), create_baselines(1)
    for size in camera_frames.SIZES if all_cases else RESNET_SIZES:
        verify_scores(recognizer, single, camera_frames.create_distinct_frames(size, 16))
        frames = camera_frames.create_distinct_frames(size, 4)
        calls = {lcsdk_name: recognizer} | {
            n: partial(classify_single, call) for n, call in single.items()
        }
        run_benchmark(table, size, calls, frames, RESNET_TARGETS if size in RESNET_SIZES else {})
    if all_cases:
        frames, batched = camera_frames.create_distinct_frames("1080p", 16), create_baselines(16)
        verify_scores(recognizer, batched, frames, as_batch=True)
        run_benchmark(table, "batch of 16", {lcsdk_name: recognizer.batch} | batched, [frames], {})
        boxes = [(x, y, x + 400, y + 300) for x in range(0, 1600, 400) for y in range(0, 800, 200)]

        def classify_crops(call, frame):
            return call([frame[top:bottom, left:right] for left, top, right, bottom in boxes])

        calls = {lcsdk_name: partial(recognizer.regions, boxes=boxes)}
        calls |= {n: partial(classify_crops, call) for n, call in batched.items()}
        run_benchmark(table, "16 regions", calls, frames[:2], {})
    return recognizer


def benchmark_alexnet(directory):
    caffe = preprocessing.preprocess_caffe
    frames = camera_frames.create_distinct_frames("1080p", 16)
    title = "Caffe's AlexNet with seeded weights, 1080p"
    table = Table(title, *COLUMNS, "lcsdk fp32 speedup", "lcsdk int8 speedup")
    for density in TRAINED_DENSITY, 0.2, 0.5:
        model = build_seeded_alexnet(density=density)
        samples = [CalibrationSample("", crop) for crop in generate_sample_crops(32, seed=1)]
        model = replace(
            model,
            ranges=measure_int8_ranges(model, samples, SampleReader(THREAD_COUNT, None, model)),
        )
        model = replace(
            model, calibrations=dict.fromkeys(("fp32", "int8"), model.get_calibration("fp32"))
        )
        calls = {
            f"lcsdk {precision}": create_recognizer(model, precision)
            for precision in ("fp32", "int8")
        }
        path = export_model(model, directory)
        engines = {"ONNX Runtime fp32": create_onnx_runtime_engine(path)}
        if density == TRAINED_DENSITY:
            engines["OpenVINO fp32"] = create_openvino_engine(path, force_fp32=True)
            engines["OpenVINO default"] = create_openvino_engine(path)
            engines["OpenVINO int8"] = create_openvino_engine(
                quantize_baseline(path, frames, caffe)
            )
        # A frame of the model input size needs no resize, so both engines get the same input.
        input_size_frame = np.ascontiguousarray(frames[0][:896:4, :896:4])
        expected = engines["ONNX Runtime fp32"](
            pipeline.preprocess_batch([input_size_frame], caffe)
        )
        error = (
            np.abs(calls["lcsdk fp32"].logits([input_size_frame]) - expected).max()
            / np.abs(expected).max()
        )
        baselines = {name: create_pipeline(engine, caffe) for name, engine in engines.items()}
        inexact = "OpenVINO int8"  # the NNCF defaults are inaccurate on seeded weights
        max_errors = [
            verify_scores(r, baselines, frames[:4], inexact_baseline=inexact)
            for r in calls.values()
        ]
        if inexact in baselines:
            errors = (format_max_target(e[inexact], MAX_RELATIVE_ERROR) for e in max_errors)
            table.print_row("", f"max score error of {inexact}", "", "", *errors)
        calls |= {name: partial(classify_single, call) for name, call in baselines.items()}
        targets = ALEXNET_TARGETS if density == TRAINED_DENSITY else {}
        run_benchmark(table, f"{density:.0%} non-zero", calls, frames, targets)
        table.print_row(
            "",
            "fp32 logits against ONNX Runtime's",
            format_max_target(error, 1e-4, "{:.0e}"),
            "",
            "",
            "",
        )


def benchmark_vit(directory):
    """The baselines run the same graph, with its shortened last block and its trained head."""
    model = lcsdk.train(data.require_data("data/grocery/train"), device="cpu").model
    recognizers = {f"lcsdk {name}": create_recognizer(model, name) for name in ("int8", "fp32")}
    assert create_recognizer(model).precision == "int8"
    path = export_model(model, directory)
    engines = {
        "ONNX Runtime fp32": create_onnx_runtime_engine(path),
        "OpenVINO default": create_openvino_engine(path),
    }
    frames = camera_frames.create_distinct_frames("1080p", 4)
    baselines = {n: create_pipeline(e, preprocessing.preprocess_vit) for n, e in engines.items()}
    for recognizer in recognizers.values():
        verify_scores(recognizer, baselines, frames)
    calls = recognizers | {n: partial(classify_single, call) for n, call in baselines.items()}
    table = Table("A trained ViT-S/16", *COLUMNS, "lcsdk int8 speedup", "lcsdk fp32 speedup")
    run_benchmark(table, "1080p", calls, frames, VIT_TARGETS)


def compare_vit_decisions():
    known, unknown = (
        list(find_images(data.require_data(f"data/grocery/{part}"))) for part in ("test", "unknown")
    )
    columns = "known rejected", "unknown accepted", "the same at 5% false rejects", "top-1"
    table = Table("Trained recognizers", "backbone", *columns, "decisions unlike fp32's", "error")
    for backbone in BACKBONES:
        train_directory = data.require_data("data/grocery/train")
        model = lcsdk.train(train_directory, backbone=backbone, device="cpu").model
        fp32_results = None
        for precision in model.calibrations:
            results = create_recognizer(model, precision).batch(known + unknown)
            fp32_results = fp32_results or results
            scores, fp32_scores = (np.array([r.score for r in x]) for x in (results, fp32_results))
            known_scores, unknown_scores = np.split(scores, [len(known)])
            threshold_at_95 = np.sort(known_scores)[len(known) // 20]
            correct = [r.closest == p.parent.name for r, p in zip(results, known, strict=False)]
            changed = sum(a.label != b.label for a, b in zip(results, fp32_results, strict=True))
            error = np.sqrt(np.mean((scores - fp32_scores) ** 2)) / known_scores.std()
            table.print_row(
                f"{backbone}, {precision}",
                f"{sum(not r.known for r in results[: len(known)])} of {len(known)}",
                f"{sum(r.known for r in results[len(known) :])} of {len(unknown)}",
                np.count_nonzero(unknown_scores >= threshold_at_95),
                f"{np.mean(correct):.1%}",
                changed,
                f"{error:.3f} standard deviations",
            )


def benchmark_stages(recognizers):
    columns = "preprocess", "engine", "decide", "call", "overhead", "decide fraction"
    table = Table("lcsdk's stages, 1080p", "model", *columns)
    for recognizer in recognizers:
        stages = time_stages(recognizer, 1920, 1080)
        times = (format_duration(time.median) for time in (*stages.parts.values(), stages.call))
        call, decide = stages.call.median, stages.parts["decide"].median
        name = f"{recognizer.model.name} {recognizer.precision} {recognizer.score}"
        table.print_row(
            name,
            *times,
            format_max_target(stages.overhead_seconds / call, 0.05),
            format_max_target(decide / call, 0.02),
        )


def main(suites):
    with tempfile.TemporaryDirectory() as directory:
        if "resnets" in suites:
            resnet18 = benchmark_resnet("resnet18", directory, all_cases=True)
            resnet50 = benchmark_resnet("resnet50", directory, all_cases=False)
            benchmark_stages([resnet18, resnet50])
        if "vit" in suites:
            benchmark_vit(directory)
        if "vit_decisions" in suites:
            compare_vit_decisions()
        if "alexnet" in suites:
            benchmark_alexnet(directory)


if __name__ == "__main__":
    main(sys.argv[1:] or ["resnets", "vit", "vit_decisions", "alexnet"])
