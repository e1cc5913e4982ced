"""The two CPU kernels, called from Python, against NumPy, PyTorch, torchvision and OpenCV."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cv2
import numpy as np
import torch

from benchmarks.baselines import preprocessing
from benchmarks.baselines.preprocessing import THREAD_COUNT
from benchmarks.decision import create_implementations, time_decide
from benchmarks.table import Table, format_min_target
from lcsdk import _native
from lcsdk.images.preprocess import RECIPES
from lcsdk.timing import format_duration, time_interleaved
from tests.support import camera_frames

LARGEST_SHAPE = 100_000, 1000
SHAPES = [(1, 1000), (64, 1000), (4096, 1000), LARGEST_SHAPE, (1, 2), (100_000, 2)]
SHAPES += [(50_000, class_count) for class_count in (2, 3, 7, 12)]
SHAPES += [(20_000, 43), (20_000, 100), (1, 21_843), (1000, 21_843)]
PIXEL_STEP = 1 / 255 / 0.224  # one pixel value after the imagenet normalization
YUV_FORMATS = "nv12", "i420", "yuyv", "uyvy"


def measure_bandwidth():
    logits, calls = create_implementations(LARGEST_SHAPE, "cpu")
    chunks = np.array_split(logits.numpy().view(np.int32), THREAD_COUNT)
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        timings = time_interleaved(
            {
                "lcsdk": calls["lcsdk"],
                "torch": logits.sum,
                "numpy": lambda: list(pool.map(np.max, chunks)),
            }
        )
    decide_seconds = timings.pop("lcsdk").median
    read_seconds = min(timing.median for timing in timings.values())
    table = Table("decide against a read of 400 MB", "lcsdk", "fastest read", "bandwidth ratio")
    table.print_row(
        format_duration(decide_seconds),
        format_duration(read_seconds),
        format_min_target(read_seconds / decide_seconds, 0.7, "{:.0%}"),
    )


def time_preprocess(table, size_name, targets):
    frame = camera_frames.create_camera_frame(size_name)
    recipe = replace(RECIPES["imagenet"], size=224).to_native("nchw", "float32")
    output = np.empty((1, 3, 224, 224), np.float32)
    calls = {
        "lcsdk": lambda: _native.preprocess(frame, "bgr", None, recipe, output, THREAD_COUNT),
        "torchvision": lambda: preprocessing.preprocess_with_torchvision(frame),
        "opencv": lambda: preprocessing.preprocess_with_opencv(frame),
    }
    calls["lcsdk"]()
    assert np.abs(output - calls["torchvision"]().numpy()).max() <= 2.01 * PIXEL_STEP
    # INTER_AREA is a box filter, not a triangle filter, so only the mean error is small.
    assert np.abs(output - calls["opencv"]()).mean() <= 2 * PIXEL_STEP
    seconds, *baseline_seconds = (timing.median for timing in time_interleaved(calls).values())
    speedups = (
        format_min_target(baseline / seconds, target)
        for baseline, target in zip(baseline_seconds, targets, strict=True)
    )
    table.print_row(size_name, *map(format_duration, (seconds, *baseline_seconds)), *speedups)


def encode_yuv(frame, pixels):
    if pixels != "nv12":
        return cv2.cvtColor(frame, getattr(cv2, f"COLOR_BGR2YUV_{pixels.upper()}"))
    luma, chroma = np.split(encode_yuv(frame, "i420"), [len(frame)])
    return np.vstack([luma, chroma.reshape(2, -1).T.reshape(chroma.shape)])


def time_yuv_format(table, pixels):
    yuv = encode_yuv(camera_frames.create_camera_frame("1080p"), pixels)
    bgr = cv2.cvtColor(yuv, getattr(cv2, f"COLOR_YUV2BGR_{pixels.upper()}"))
    recipe = replace(RECIPES["imagenet"], size=224).to_native("nchw", "float32")
    actual, expected = np.empty((2, 3, 224, 224), np.float32)
    calls = {
        pixels: lambda: _native.preprocess(yuv, pixels, None, recipe, actual, THREAD_COUNT),
        "bgr": lambda: _native.preprocess(bgr, "bgr", None, recipe, expected, THREAD_COUNT),
    }
    for call in calls.values():
        call()
    assert np.abs(actual - expected).max() <= 1.01 * PIXEL_STEP
    seconds, bgr_seconds = (timing.median for timing in time_interleaved(calls).values())
    speedup = format_min_target(bgr_seconds / seconds, 1)
    table.print_row(pixels, format_duration(seconds), format_duration(bgr_seconds), speedup)


def main():
    torch.set_num_threads(THREAD_COUNT)
    cv2.setNumThreads(THREAD_COUNT)
    print(f"{_native.get_variant()}, {THREAD_COUNT} threads, medians")
    table = Table("decide, float32", "N", "K", "lcsdk", "NumPy", "PyTorch", "speedup")
    for shape in SHAPES:
        time_decide(table, shape, 5, "cpu")
    measure_bandwidth()
    baselines = "torchvision v2", "OpenCV + NumPy"
    speedup_columns = (f"speedup over {name}" for name in baselines)
    table = Table("preprocess", "frame", "lcsdk", *baselines, *speedup_columns)
    for size_name in camera_frames.SIZES:
        time_preprocess(table, size_name, (2, 5) if size_name == "1080p" else (None, None))
    table = Table("preprocess, 1080p YUV", "format", "YUV", "the same frame as BGR", "speedup")
    for pixels in YUV_FORMATS:
        time_yuv_format(table, pixels)


if __name__ == "__main__":
    main()
