"""Every feature through each interface, at two input sizes, against the model's time alone.

Usage: [taskset -c 0] python -m benchmarks.features [FEATURE...]
The C++ rows require the dependencies of docs/cpp.md in CMAKE_PREFIX_PATH.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np

import lcsdk
from benchmarks.baselines.preprocessing import THREAD_COUNT
from benchmarks.programs import LCSDK, measure_command
from benchmarks.table import Table
from lcsdk.images.dataset import find_images
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.timing import format_duration
from tests.support import data

IMAGE_COUNTS = 40, 400
SOURCE_COUNT = CLASS_COUNT = 4
FRAME_SIZE = 800, 600
BACKBONE = "vit-tiny"
ROUND_COUNT = 3


class Workload:
    """`count` real images as files, as frames and as videos, in `directory`."""

    def __init__(self, directory, count):
        self.directory, self.count = directory, count
        known = list(find_images(data.require_data("data/imagenet/known")))[:count]
        unknown = list(find_images(data.require_data("data/imagenet/unknown")))[: count // 2]
        # The classes for training are arbitrary, which does not affect its time.
        self.paths = [
            self._copy_file(p, f"images/class{n % CLASS_COUNT}") for n, p in enumerate(known)
        ]
        for path in known[: count // 2]:
            self._copy_file(path, f"known/{path.parent.name}")
        for path in unknown:
            self._copy_file(path, f"unknown/{path.parent.name}")
        self.frames = [cv2.resize(cv2.imread(str(path)), FRAME_SIZE) for path in known]
        np.array(self.frames).tofile(directory / "frames")
        self.videos = [directory / f"{n}.mp4" for n in range(SOURCE_COUNT)]
        for index, path in enumerate(self.videos):
            writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, FRAME_SIZE)
            for frame in self.frames[index::SOURCE_COUNT]:
                writer.write(frame)
            writer.release()
        corners = np.random.default_rng(0).integers(0, 400, (count, 2))
        self.boxes = np.hstack([corners, corners + 200])

    def _copy_file(self, path, subdirectory):
        (self.directory / subdirectory).mkdir(parents=True, exist_ok=True)
        return shutil.copy(path, self.directory / subdirectory)


def measure_call(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start, None


def measure_cli(*arguments):
    return measure_command(*LCSDK, *arguments)[1:]


def measure_cpp(program, bundle_path, workload):
    command = f'exec "$0" "$1" {FRAME_SIZE[0]} {FRAME_SIZE[1]} < "$2"'
    lines, *cost = measure_command(
        "sh", "-c", command, program, bundle_path, workload.directory / "frames"
    )
    assert len(lines) == workload.count
    return cost


def build_cpp_example(directory):
    source, cmake = Path(__file__).parent / "cpp", (sys.executable, "-m", "cmake")
    subprocess.check_output([*cmake, "-S", source, "-B", directory, "-DLCSDK_RUNTIME=ON"])
    subprocess.check_output([*cmake, "--build", directory, "-j", "2", "--target", "recognize"])
    return directory / "recognize"


def classify_streams(recognizer, workload):
    with recognizer.open_streams(workload.videos) as streams:
        assert sum(1 for _ in streams) == workload.count


def list_jobs(workload, resnet, vit, vit_fp32, cpp_program):
    """Yield the feature, the interface, the recognizer whose time it needs, and its measurement."""
    root, frames, paths = workload.directory, workload.frames, workload.paths
    images, bundle = root / "images", root / "trained.lcsdk"

    def in_python(function, *arguments, **options):
        return "Python", partial(measure_call, partial(function, *arguments, **options))

    def in_cli(*arguments):
        return "command line", partial(measure_cli, *arguments)

    yield "predict, files", resnet, *in_python(resnet.batch, paths)
    yield "predict, files", resnet, *in_cli("predict", images, "--device", "cpu")
    yield "predict, single frames", resnet, *in_python(lambda: list(map(resnet, frames)))
    if cpp_program:
        resnet.save(root / "resnet.lcsdk")
        job = partial(measure_cpp, cpp_program, root / "resnet.lcsdk", workload)
        yield "predict, single frames", resnet, "C++", job
    yield "regions", resnet, *in_python(resnet.regions, frames[0], workload.boxes)
    yield "streams", resnet, *in_python(classify_streams, resnet, workload)
    yield "streams", resnet, *in_cli("watch", *workload.videos, "--json", "--device", "cpu")
    directories = "--known", root / "known", "--unknown", root / "unknown"
    yield "evaluate", resnet, *in_cli("evaluate", *directories, "--report", root / "report.html")
    yield "embed", vit, *in_python(vit.embed, paths)
    yield "train", vit_fp32, *in_python(lcsdk.train, images, backbone=BACKBONE, device="cpu")
    yield "train", vit_fp32, *in_cli("train", images, "--backbone", BACKBONE, "-o", bundle)
    yield "cluster", vit_fp32, *in_cli("cluster", images, "--model", BACKBONE, "-o", root / "out")
    if not bundle.exists():
        lcsdk.train(images, backbone=BACKBONE, device="cpu").save(bundle)
    yield "export", None, *in_cli("export", "--model", bundle, "-o", root / "trained.onnx")


def create_private_cache(directory):
    """Use a cache with the user's models, so that its embeddings can be deleted."""
    directory.mkdir()
    for path in get_cache_directory().glob("*.graph"):
        (directory / path.name).symlink_to(path)
    os.environ["LCSDK_CACHE"] = str(directory)


def run_benchmarks(directory, features):
    create_private_cache(directory / "cache")
    resnet = lcsdk.Recognizer(device="cpu")
    vit = lcsdk.train(data.require_data("data/grocery/train"), backbone=BACKBONE, device="cpu")
    vit_fp32 = lcsdk.Recognizer(vit.model, device="cpu", precision="fp32")
    has_cpp = "CMAKE_PREFIX_PATH" in os.environ and (not features or "predict" in features)
    cpp_program = build_cpp_example(directory / "cpp") if has_cpp else None
    workloads = [Workload(directory / str(count), count) for count in IMAGE_COUNTS]

    def measure_model(recognizer):
        """Return the seconds per frame of a batch that needs no decoding."""
        frames = workloads[0].frames[:16]
        return min(measure_call(partial(recognizer.batch, frames))[0] for _ in range(2)) / 16

    def measure_uncached(measure):
        (directory / "cache" / "embeddings.sqlite").unlink(missing_ok=True)
        for workload in workloads:
            shutil.rmtree(workload.directory / "out", ignore_errors=True)
        return measure()

    columns = *(f"{count} images" for count in IMAGE_COUNTS), "each further image", "model alone"
    table = Table(f"Threads: {THREAD_COUNT}", "feature", "interface", *columns, "ratio")
    jobs = (list_jobs(workload, resnet, vit, vit_fp32, cpp_program) for workload in workloads)
    for pair in zip(*jobs, strict=True):
        feature, recognizer, interface, _ = pair[0]
        if features and feature.partition(",")[0] not in features:
            continue
        rounds = [
            [recognizer and measure_model(recognizer), *(measure_uncached(job[-1]) for job in pair)]
            for _ in range(ROUND_COUNT)
        ]
        # Minimums, since other load on the machine only adds time.
        model_times, *samples = zip(*rounds, strict=True)
        model_seconds, costs = recognizer and min(model_times), list(map(min, samples))
        cells = [
            format_duration(seconds) + (f", {megabytes:.0f} MB" if megabytes else "")
            for seconds, megabytes in costs
        ]
        if model_seconds:
            seconds = (costs[1][0] - costs[0][0]) / (IMAGE_COUNTS[1] - IMAGE_COUNTS[0])
            ratio = f"{seconds / model_seconds:.2f}"
            cells += format_duration(seconds), format_duration(model_seconds), ratio
        table.print_row(feature, interface, *cells)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        run_benchmarks(Path(temporary_directory), sys.argv[1:])
