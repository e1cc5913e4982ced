"""CPU time on one core, which other load on the machine distorts far less than elapsed time.

Usage: taskset -c 0 python -m benchmarks.single_core [vit] [resnets]
"""

import sys
import tempfile
import time
from functools import partial

import numpy as np

import lcsdk
from benchmarks import frames
from benchmarks.baselines import preprocessing
from benchmarks.baselines.openvino import create_openvino_engine
from benchmarks.baselines.pipeline import create_pipeline
from benchmarks.table import Table, format_min_target
from lcsdk.timing import format_duration
from tests.support import camera_frames, data


def compare_calls(table, case, calls, round_count, target, item_count):
    """Print the median CPU time of lcsdk's call and the baseline's, which alternate."""
    samples = [[], []]
    for _ in range(round_count + 1):
        for call, times in zip(calls, samples, strict=True):
            start = time.process_time()
            call()
            times.append((time.process_time() - start) / item_count)
    medians = np.median(np.array(samples)[:, 1:], axis=1)
    speedup = format_min_target(medians[1] / medians[0], target)
    table.print_row(case, *map(format_duration, medians), speedup)


def compare_with_openvino(table, directory, model, sizes, preprocess, target):
    recognizer = frames.create_recognizer(model)
    engine = create_openvino_engine(frames.export_model(recognizer.model, directory))
    baseline = create_pipeline(engine, preprocess)
    for size in sizes:
        images = camera_frames.create_distinct_frames(size, 4)
        frames.verify_scores(recognizer, {"OpenVINO": baseline}, images)
        # Several frames per turn, so that each implementation's weights stay in the cache.
        calls = [
            partial(lambda call, inputs: [call(image) for image in inputs], call, 2 * images)
            for call in (recognizer, partial(frames.classify_single, baseline))
        ]
        case = f"{recognizer.model.name}, {recognizer.precision}, {size}; OpenVINO's default"
        compare_calls(table, case, calls, 7, target, 2 * len(images))


def benchmark_vit(table, directory):
    model = lcsdk.train(data.require_data("data/grocery/train"), device="cpu").model
    compare_with_openvino(table, directory, model, ["1080p"], preprocessing.preprocess_vit, 1.5)


def benchmark_resnets(table, directory):
    preprocess = preprocessing.preprocess_imagenet
    for name in "resnet18", "resnet50":
        compare_with_openvino(table, directory, name, frames.RESNET_SIZES, preprocess, 2)


SUITES = {"vit": benchmark_vit, "resnets": benchmark_resnets}

if __name__ == "__main__":
    if preprocessing.THREAD_COUNT != 1:
        raise SystemExit("idle threads spin, which counts as CPU time: run it with `taskset -c 0`")
    results = Table("CPU time on one core", "case; baseline", "lcsdk", "baseline", "speedup")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for suite in sys.argv[1:] or SUITES:
            SUITES[suite](results, temporary_directory)
