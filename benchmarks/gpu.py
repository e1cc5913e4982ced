"""The GPU path in fp16, beside the usual TensorRT script, PyTorch and the engine alone.

The networks have seeded weights. Without TensorRT or pycuda, only `decide` is timed.
"""

import argparse
import json
import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, cycle
from types import SimpleNamespace

import numpy as np

import lcsdk
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.backends.selection import require_gpu_path
from lcsdk.cuda.lazy_import import load_cuda_array_class
from lcsdk.diagnostics.synthetic_models import build_seeded_alexnet
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.timing import format_duration, time_interleaved
from tests.support import camera_frames
from tests.support.seeded_resnet import build_seeded_resnet18

BOXES = [
    (20 + 440 * (n % 4), 10 + 260 * (n // 4), 340 + 440 * (n % 4), 260 + 260 * (n // 4))
    for n in range(16)
]
SOAK_FRAME_COUNT = 100_000


def upload_frame(frame):
    """Return the frame as another library's CUDA array, so that its import is timed too."""
    array = load_cuda_array_class().upload(frame, 0)
    interface = array.__cuda_array_interface__ | {"stream": 1}
    return SimpleNamespace(__cuda_array_interface__=interface, array=array)


def get_scores(results):
    return [result.score for result in results]


def measure_medians(calls):
    return [
        timing.median for timing in time_interleaved(dict(enumerate(calls)), 0.35, 0.02).values()
    ]


def time_host_frame(recognizer, baseline, frames, pytorch):
    scores, inputs = get_scores(map(recognizer, frames)), cycle(frames)
    # INTER_LINEAR aliases, so the script is checked against lcsdk on the same resized pixels.
    expected = get_scores(map(recognizer, map(baseline.resize_frame, frames)))
    np.testing.assert_allclose([baseline.run_script(f)[1] for f in frames], expected, rtol=0.005)
    np.testing.assert_allclose(pytorch["scores"], scores, rtol=0.02)
    seconds, script_seconds = measure_medians(
        [lambda: recognizer(next(inputs)), lambda: baseline.run_script(next(inputs))]
    )
    for name, other in ("TensorRT script", script_seconds), ("PyTorch graph", pytorch["seconds"]):
        yield "1080p host frame", seconds, name, other, format_min_target(other / seconds, 2)


def time_cuda_frame(recognizer, baseline, frames):
    uploaded = list(map(upload_frame, frames))
    actual, inputs = [recognizer(frame, pixels="bgr") for frame in uploaded], cycle(uploaded)
    assert actual == list(map(recognizer, frames))
    seconds, engine_seconds = measure_medians(
        [lambda: recognizer(next(inputs), pixels="bgr"), baseline.capture_engine(1)]
    )
    ratio = format_max_target(seconds / engine_seconds, 1.15, "{:.2f}x the time")
    yield "1080p CUDA frame", seconds, "engine alone", engine_seconds, ratio


def time_batches(recognizer, baseline):
    large = camera_frames.create_distinct_frames("1080p", 32)
    small = [np.ascontiguousarray(frame[28::4, 448:-448:4][:256]) for frame in large]
    crops = [large[0][top:bottom, left:right] for left, top, right, bottom in BOXES]
    for location, convert in ("CUDA", upload_frame), ("host", np.asarray):
        jobs = {
            f"32 {location} frames, 1080p": (large, recognizer.batch, [list(map(convert, large))]),
            f"32 {location} frames, 256 x 256": (
                small,
                recognizer.batch,
                [list(map(convert, small))],
            ),
            f"16 regions of a {location} frame": (
                crops,
                recognizer.regions,
                [convert(large[0]), BOXES],
            ),
        }
        for name, (images, method, arguments) in jobs.items():
            call = partial(method, *arguments, pixels="bgr")
            np.testing.assert_allclose(
                get_scores(call()), get_scores(map(recognizer, images)), 0.01
            )
            seconds, engine_seconds = measure_medians([call, baseline.capture_engine(len(images))])
            ratio = format_min_target(engine_seconds / seconds, 0.85, "{:.0%}")
            yield name, seconds, "engine alone", engine_seconds, ratio


def time_two_threads(recognizers, frame, call_count=2000):
    def classify_repeatedly(recognizer):
        return {recognizer(frame, pixels="bgr").index for _ in range(call_count)}

    times = {1: [], 2: []}
    with ThreadPoolExecutor(2) as pool:
        for count in 1, 2, 1, 2, 1, 2:
            start = time.perf_counter()
            indices = set.union(*pool.map(classify_repeatedly, recognizers[:count]))
            times[count].append((time.perf_counter() - start) / (count * call_count))
            assert len(indices) == 1
    one, two = np.median(times[1]), np.median(times[2])
    yield "two threads, per CUDA frame", two, "one thread", one, format_min_target(one / two, 1.6)


def measure_memory_growth(recognizer, frames):
    """Return the growth of used GPU memory, in bytes, over single frames and regions."""
    import pycuda.driver as pycuda

    def classify_frames(count):
        for frame, _ in zip(cycle(frames), range(0, count, 1 + len(BOXES))):
            assert not recognizer(frame).error and len(recognizer.regions(frame, BOXES)) == 16

    classify_frames(100)
    free_bytes, _ = pycuda.mem_get_info()
    classify_frames(SOAK_FRAME_COUNT)
    return free_bytes - pycuda.mem_get_info()[0]


def run_model(model, frames, pytorch):
    from benchmarks.baselines.tensorrt import TensorRTBaseline

    with (
        lcsdk.Recognizer(model, device="cuda", score="exp") as recognizer,
        lcsdk.Recognizer(model, device="cuda", score="exp") as second,
        closing(TensorRTBaseline(get_cache_directory(), model)) as baseline,
        baseline.gpu,
    ):
        assert recognizer.precision == "fp16"
        table = Table(model.name, "work", "lcsdk", "baseline", "its time", "ratio")
        for name, seconds, other, other_seconds, ratio in chain(
            time_host_frame(recognizer, baseline, frames, pytorch),
            time_cuda_frame(recognizer, baseline, frames),
            time_batches(recognizer, baseline),
            time_two_threads([recognizer, second], upload_frame(frames[0])),
        ):
            table.print_row(
                name, format_duration(seconds), other, format_duration(other_seconds), ratio
            )
        growth = format_max_target(measure_memory_growth(recognizer, frames), 0, "{:,} bytes")
        print(f"\nGPU memory growth over {SOAK_FRAME_COUNT:,} frames and regions: {growth}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--torch-python", default=sys.executable, help="an interpreter with PyTorch"
    )
    torch_module = [parser.parse_args().torch_python, "-m"]
    logging.basicConfig(format="%(message)s")
    subprocess.run([*torch_module, "benchmarks.gpu_kernels"], check=True)
    try:
        require_gpu_path()
    except lcsdk.Error as error:
        print(f"\nSKIPPED frame to decision: {error}")
        return
    pytorch = json.loads(
        subprocess.check_output([*torch_module, "benchmarks.baselines.pytorch_cuda"])
    )
    frames = camera_frames.create_distinct_frames("1080p", camera_frames.GPU_FRAME_COUNT)
    for name, create_model in (
        ("resnet18", build_seeded_resnet18),
        ("alexnet", build_seeded_alexnet),
    ):
        run_model(create_model(), frames, pytorch[name])


if __name__ == "__main__":
    main()
