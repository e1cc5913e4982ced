"""Benchmarks of video files, live cameras and regions. Arguments select parts: file, live, ...

It needs the programs of .ci/setup-cameras, and an otherwise idle machine.
"""

import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np

import lcsdk
from benchmarks.baselines import preprocessing
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.adapters import onnx_runtime
from lcsdk.graph.definition import INPUT, LOGITS
from lcsdk.images.frame import Frame
from lcsdk.streaming import Live
from lcsdk.timing import format_duration, time_interleaved
from lcsdk.video.arrays import view_planes
from tests.support import camera_frames, cameras, data, synthetic

CORE_COUNT = preprocessing.THREAD_COUNT
ROUND_COUNT = 3
SIZE_720P = camera_frames.SIZES["720p"]


def time_per_item(items):
    """Return the wall-clock and the CPU seconds of this process per item."""
    wall, cpu = time.perf_counter(), time.process_time()
    count = sum(1 for _ in items)
    return (time.perf_counter() - wall) / count, (time.process_time() - cpu) / count


def decode_with_opencv(path):
    capture, frame = cv2.VideoCapture(str(path)), None
    while (frame := capture.read(frame)[1]) is not None:
        yield frame


def decode_planes(path):
    """The frames of an untagged YUV video, as `watch` gives them to the kernels."""
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_type = "AUTO"
        for frame in container.decode(video=0):
            yield Frame.wrap_array(tuple(view_planes(frame)), "i420")


def run_baseline_loop(path, session):
    for frame in decode_with_opencv(path):
        (logits,) = session.run([LOGITS], {INPUT: preprocessing.preprocess_with_opencv(frame)})
        top = logits.max()
        yield int(logits.argmax()), top + np.log(np.exp(logits - top).sum())


def run_watch(path, threads):
    """Return the records of `lcsdk watch`, and its seconds per frame, excluding startup."""
    command = [sys.executable, "-m", "lcsdk", "watch", path, "--json", "--device", "cpu"]
    with tempfile.TemporaryFile("w+") as stdout:
        process = subprocess.run(
            [*command, "--threads", str(threads)], stdout=stdout, stderr=subprocess.PIPE, check=True
        )
        stdout.seek(0)
        rate = float(re.search(rb"([\d.]+) frames a second", process.stderr)[1])
        return [json.loads(line) for line in stdout], 1 / rate


def print_file_row(table, name, path, threads, baseline_seconds):
    with lcsdk.Recognizer(device="cpu", threads=threads) as recognizer:
        expected = [recognizer(frame).score for frame in decode_planes(path)]
        frame, precision = next(decode_planes(path)), recognizer.precision
        rounds = []
        for _ in range(ROUND_COUNT):
            records, lcsdk_seconds = run_watch(path, threads)
            np.testing.assert_allclose([r["score"] for r in records], expected, atol=1e-4)
            deciding = time_per_item(map(recognizer, [frame] * 100))
            rounds.append((lcsdk_seconds, *time_per_item(decode_planes(path)), *deciding))
    lcsdk_seconds, decode, decode_cpu, decide, decide_cpu = np.median(rounds, axis=0)
    slower = max(decode, decide)
    table.print_row(
        name,
        f"{precision}, {threads}",
        *(f"{1 / seconds:.0f}" for seconds in (decode, decide, lcsdk_seconds, baseline_seconds)),
        format_min_target(slower / lcsdk_seconds, 0.9, "{:.0%}"),
        f"{max(slower, (decode_cpu + decide_cpu) / CORE_COUNT) / lcsdk_seconds:.0%}",
        format_min_target(baseline_seconds / lcsdk_seconds, None),
    )


def benchmark_file(recognizer, directory):
    original, yuv420_path = data.require_data("data/video/cockatoo.mp4"), directory / "420.mp4"
    recode = ["-an", "-pix_fmt", "yuv420p", "-preset", "veryfast", yuv420_path]
    subprocess.run(["ffmpeg", "-v", "error", "-i", original, *recode], check=True)
    session = onnx_runtime.import_onnxruntime().InferenceSession(recognizer.model.graph.read())
    table = Table(
        "watch on a 720p H.264 file, in frames a second",
        *("file", "precision, threads", "decoding alone", "deciding alone", "watch"),
        *("OpenCV + ONNX Runtime fp32 loop", "of the slower stage alone"),
        *("of what the cores allow for both", "against the loop"),
    )
    for name, path in ("4:2:0", yuv420_path), ("4:4:4", original):
        baseline_seconds, _ = time_per_item(itertools.islice(run_baseline_loop(path, session), 150))
        for threads in sorted({CORE_COUNT, max(1, CORE_COUNT // 2)}, reverse=True):
            print_file_row(table, name, path, threads, baseline_seconds)


def measure_live_camera(recognizer, kind):
    with cameras.Camera(kind, size=SIZE_720P) as camera, recognizer.stream(camera.url) as stream:
        ages, end = [], time.monotonic() + 60
        while time.monotonic() < end:
            ages.append(cameras.measure_frame_age(next(stream)[0]))
            time.sleep(0.2)
        dropped, restart_times, delays = stream.dropped, [], []
        for outage in 0.7, 1.4:
            camera.kill()
            threading.Timer(
                outage, lambda: (camera.start(), restart_times.append(time.time()))
            ).start()
            while len(restart_times) == len(delays) or next(stream)[1].time < restart_times[-1]:
                next(stream)
            delays.append(time.time() - restart_times[-1])
    oldest, resumed = (
        format_max_target(max(ages), 2, "{}"),
        format_max_target(max(delays), 5, "{:.1f} s"),
    )
    return (
        kind,
        len(ages),
        dropped,
        f"{statistics.median(ages):g}",
        oldest,
        max(ages[-10:]),
        resumed,
    )


def benchmark_live(recognizer, _):
    if not cameras.has_rtsp():
        raise SystemExit(f"this benchmark {cameras.MISSING_RTSP_MESSAGE}")
    table = Table(
        "a minute of two 720p, 30 fps cameras at once, each with a consumer that takes 200 ms",
        *("camera", "results", "dropped", "median age in frames", "greatest age"),
        *("in the last 2 s", "resumed after the server's return"),
    )
    with ThreadPoolExecutor() as pool:
        for row in pool.map(lambda kind: measure_live_camera(recognizer, kind), ("rtsp", "http")):
            table.print_row(*row)


def generate_paced_frames(frame, count):
    start = time.monotonic()
    for index in range(count):
        time.sleep(max(0, start + index / 30 - time.monotonic()))
        yield frame


def benchmark_cpu(recognizer, _):
    table = Table(
        f"CPU time a frame, {recognizer.precision}, without decoding",
        *("frame", "back-to-back calls", "bare calls at 30 fps", "a stream at 30 fps", "ratio"),
    )
    for name in "720p", "1080p":
        frame = camera_frames.create_camera_frame(name)
        rounds = [
            [
                time_per_item(map(recognizer, [frame] * 100))[1],
                time_per_item(map(recognizer, generate_paced_frames(frame, 15)))[1],
                time_per_item(
                    recognizer.stream(Live(generate_paced_frames(frame, 30)), reuse=False)
                )[1],
            ]
            for _ in range(ROUND_COUNT)
        ]
        times = np.median(rounds, axis=0)
        table.print_row(
            name,
            *map(format_duration, times),
            format_max_target(times[2] / times[0], 1.3, "{:.2f}x"),
        )


def measure_resources():
    """Return the megabytes, threads and descriptors of this process and its decoder."""
    total = np.zeros(3)
    children = Path("/proc/thread-self/children").read_text().split()
    for process in (Path("/proc", pid) for pid in ["self", *children]):
        kilobytes = int(re.search(r"VmRSS:\s*(\d+)", (process / "status").read_text())[1])
        total += kilobytes / 1024, *(len(list((process / d).iterdir())) for d in ("task", "fd"))
    return total


def benchmark_soak(_, directory):
    path, count = directory / "long.mp4", 100_000
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), 30, (64, 48))
    scenes = [synthetic.create_frame(color) for color in ("red", "gray")]
    for index in range(count):
        writer.write(scenes[index // 100 % 2])
    writer.release()
    model = synthetic.save_model(synthetic.build_color_model(), directory / "colors.onnx")
    with lcsdk.Recognizer(model, device="cpu", **synthetic.COLOR_SETTINGS) as recognizer:
        sizes = np.array([measure_resources() for _ in recognizer.stream(path).events()][:-1])
    assert len(sizes) == count // 100 - 1
    table = Table(
        "100,000 small frames from a file to events, with a synthetic color classifier",
        *("with the decoder's", "at frame 5,000", "at the end", "greatest growth"),
    )
    for name, column, limit in zip(
        ("MB", "threads", "open files"), sizes.T, (1, 0, 0), strict=True
    ):
        growth = format_max_target(column[50:].max() - column[50], limit, "{:.2g}")
        table.print_row(name, f"{column[50]:.4g}", f"{column[-1]:.4g}", growth)


def print_regions_row(table, recognizer, name, box_size):
    frame = camera_frames.create_camera_frame(name)
    corners = np.random.default_rng(0).integers(0, np.array(frame.shape[1::-1]) - box_size, (16, 2))
    boxes = np.hstack([corners, corners + box_size]).tolist()
    implementations = {
        "regions": lambda: recognizer.regions(frame, boxes),
        "singles": lambda: [recognizer(frame[y1:y2, x1:x2]) for x1, y1, x2, y2 in boxes],
    }
    for actual, expected in zip(*(call() for call in implementations.values()), strict=True):
        assert (actual.index, actual.known) == (expected.index, expected.known)
        assert abs(actual.score - expected.score) < 1e-3
    lcsdk_seconds, singles = (
        timing.median for timing in time_interleaved(implementations).values()
    )
    table.print_row(
        name,
        box_size,
        format_duration(lcsdk_seconds),
        format_duration(singles),
        format_min_target(singles / lcsdk_seconds, 1),
    )


def benchmark_regions(recognizer, _):
    title = f"16 regions, {recognizer.precision}"
    table = Table(title, "frame", "box size", "one call", "16 calls", "speed-up")
    for name, box_size in ("720p", 96), ("1080p", 400):
        print_regions_row(table, recognizer, name, box_size)


def main():
    parts = {
        "file": benchmark_file,
        "live": benchmark_live,
        "cpu": benchmark_cpu,
        "soak": benchmark_soak,
        "regions": benchmark_regions,
    }
    with lcsdk.Recognizer(device="cpu") as recognizer, tempfile.TemporaryDirectory() as directory:
        print(f"{recognizer.model.name}, {CORE_COUNT} cores, PyAV {av.__version__}")
        for name in sys.argv[1:] or parts:
            parts[name](recognizer, Path(directory))


if __name__ == "__main__":
    main()
