"""Benchmarks of a site. Arguments select parts: cameras, static, flicker, bottles, soak, drift.

It needs the programs of .ci/setup-cameras, and an otherwise idle machine. LCSDK_BENCHMARK_FRAMES
shortens soak and drift.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

import lcsdk
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.images.frame import Frame
from lcsdk.images.statistics import compute_baseline, select_baseline_items
from tests.support import camera_frames, data, synthetic
from tests.support.broker import Broker, Subscriber
from tests.support.cameras import Camera
from tests.support.video_files import list_decoder_pids, parse_json_lines, run_ffmpeg, wait_until

WATCH = sys.executable, "-m", "lcsdk", "watch", "--json", "--device", "cpu"
# As an IP camera encodes: no B-frames, and a key frame every second.
H264_OPTIONS = "-an -pix_fmt yuv420p -preset veryfast -bf 0 -g 30 -x264-params aud=1".split()  # noqa: SIM905
CAMERA_COUNT, MEASUREMENT_SECONDS = 8, 8
SOAK_SOURCE_COUNT, FRAME_COUNT = 16, int(os.environ.get("LCSDK_BENCHMARK_FRAMES", 100_000))


class ProcessGroup:
    """Processes that print JSON lines, with their decoders."""

    def __init__(self, commands):
        self._stack = ExitStack()
        directory = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
        self._stdout, self.stderr = directory / "stdout", directory / "stderr"
        with self._stdout.open("a") as stdout, self.stderr.open("a") as stderr:
            self._processes = [
                self._stack.enter_context(
                    subprocess.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
                )
                for command in commands
            ]

    def read_records(self):
        return [json.loads(line) for line in self._stdout.read_text().split("\n")[:-1]]

    def wait_for_sources(self, count):
        def count_sources():
            time.sleep(0.3)
            assert all(p.poll() is None for p in self._processes), self.stderr.read_text()
            return len(
                {record["source"] for record in self.read_records() if "error" not in record}
            )

        wait_until(lambda: count_sources() == count, 120)

    def measure_resources(self, memory_field="Pss"):
        """Return the proportional set size in MB, the threads and the descriptors."""
        total = np.zeros(3)
        for directory in self._list_directories():
            rollup = (directory / "smaps_rollup").read_text()
            kilobytes = int(re.search(rf"{memory_field}:\s*(\d+)", rollup)[1])
            total += kilobytes / 1e3, *(len(os.listdir(directory / d)) for d in ("task", "fd"))  # noqa: PTH208
        return total

    def measure_cpu_seconds(self):
        """Return the CPU time of the processes, and that of their decoders."""
        stats = [
            (d / "stat").read_text().rpartition(")")[2].split() for d in self._list_directories()
        ]
        seconds = [sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK") for fields in stats]
        count = len(self._processes)
        return np.array([sum(seconds[:count]), sum(seconds[count:])])

    def stop(self):
        for process in self._processes:
            process.terminate()
        for process in self._processes:
            process.wait()

    def close(self):
        self.stop()
        self._stack.close()

    def _list_directories(self):
        pids = [process.pid for process in self._processes]
        pids += [decoder for pid in pids for decoder in list_decoder_pids(pid)]
        return [Path("/proc", str(pid)) for pid in pids]


def encode_file(name, path, *options):
    source = data.require_data(f"data/video/{name}.mp4")
    return run_ffmpeg("-r", 30, "-i", source, *H264_OPTIONS, *options, path)


def encode_frames(frames, size, path, *options):
    source = f"ffmpeg -v error -f rawvideo -pix_fmt rgb24 -r 30 -s {size[0]}x{size[1]} -i -".split()
    with subprocess.Popen(
        [*source, *H264_OPTIONS, *options, path], stdin=subprocess.PIPE
    ) as ffmpeg:
        ffmpeg.stdin.writelines(frame.tobytes() for frame in frames)
    return path


def measure_throughput(commands):
    with closing(ProcessGroup(commands)) as group:
        group.wait_for_sources(CAMERA_COUNT)
        time.sleep(2)
        first_index, start = len(group.read_records()), time.monotonic()
        time.sleep(MEASUREMENT_SECONDS)
        records = [record for record in group.read_records()[first_index:] if "index" in record]
        fps = len(records) / (time.monotonic() - start)
        assert statistics.mode(record["index"] for record in records) == 89  # the cockatoo
        return fps, group.measure_resources()[0]


def benchmark_cameras(directory):
    clip = encode_file("cockatoo", directory / "cameras.h264", "-t", "2", "-b:v", "2M")
    with lcsdk.Recognizer(device="cpu") as recognizer:
        (directory / "model.onnx").write_bytes(recognizer.model.graph.read())
    table = Table(
        f"{CAMERA_COUNT} RTSP cameras, 720p H.264 at 30 fps and 2 Mbit/s, without reuse",
        *("program", "frames a second", "MB", "rate against the first", "memory against the first"),
    )
    with Camera("rtsp", clip=clip) as camera:
        urls = [f"{camera.url}?{index}" for index in range(CAMERA_COUNT)]
        baseline = (
            sys.executable,
            "-m",
            "benchmarks.baselines.camera_process",
            directory / "model.onnx",
        )
        watch = [*WATCH, "--no-reuse", *(f"{index}={url}" for index, url in enumerate(urls))]
        programs = {
            "OpenCV + ONNX Runtime fp32, latest frame": [[*baseline, u, "latest"] for u in urls],
            "the same, every frame, falling behind": [[*baseline, u, "every"] for u in urls],
            "lcsdk watch": [watch],
            "lcsdk watch --precision fp32": [[*watch, "--precision", "fp32"]],
        }
        rows = []
        for name, commands in programs.items():
            rows.append(measure_throughput(commands))
            speed, memory = np.divide(rows[-1], rows[0])
            ratios = f"{speed:.2f}x", f"{memory:.2f}x"
            if commands == [watch]:
                ratios = format_min_target(speed, 2), format_max_target(memory, 1 / 3, "{:.2f}x")
            table.print_row(name, *(f"{value:.0f}" for value in rows[-1]), *ratios)


def list_event_labels(clip, flag):
    """From the file, because two live runs drop different frames."""
    command = [*WATCH, clip, "--events", flag]
    stdout = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return [(event["event"], event["label"]) for event in parse_json_lines(stdout)]


def compare_reuse(title, clip, frame_count):
    """Both programs run at once, on one thread each, and so under the same load."""
    with Camera("rtsp", clip=clip) as camera, ExitStack() as stack:
        commands = (
            [*WATCH, "--threads", 1, camera.url, flag] for flag in ("--no-reuse", "--reuse")
        )
        groups = [stack.enter_context(closing(ProcessGroup([command]))) for command in commands]
        for group in groups:
            group.wait_for_sources(1)
        starts = [(len(group.read_records()), group.measure_cpu_seconds()) for group in groups]
        time.sleep(frame_count / 30)
        ends = [(group.read_records(), group.measure_cpu_seconds()) for group in groups]
    table = Table(
        f"CPU time a frame: {title}",
        *("reuse", "inferred", "lcsdk's process", "with its decoder", "events"),
    )
    times, events = [], []
    for name, (start_index, start), (records, end) in zip(("off", "on"), starts, ends, strict=True):
        times.append(np.cumsum(end - start) / (len(records) - start_index))
        events.append(list_event_labels(clip, "--reuse" if name == "on" else "--no-reuse"))
        inferred = np.mean([not record.get("reused") for record in records])
        cells = (f"{1e3 * seconds:.1f} ms" for seconds in times[-1])
        table.print_row(name, f"{inferred:.0%}", *cells, len(events[-1]))
    ratios = (format_max_target(ratio, 1 / 3, "{:.2f}x") for ratio in times[1] / times[0])
    table.print_row("ratio", "", *ratios, "same" if events[0] == events[1] else f"DIFFER: {events}")


def benchmark_static(directory, names=("coffee", "gravel", "coffee")):
    size = camera_frames.SIZES["720p"]

    def generate_frames():
        """Each scene slides in for a third of a second, and stays for the rest of 6 seconds."""
        for name in names:
            noisy_frames = [camera_frames.create_rgb_image(size, name, seed) for seed in range(7)]
            for index in range(180):
                yield np.roll(noisy_frames[index % 7], 40 * max(0, 10 - index), axis=1)

    clip = encode_frames(generate_frames(), size, directory / "static.h264", "-b:v", "2M", "-y")
    compare_reuse(f"720p stills with synthetic noise ({', '.join(names)}), 6% motion", clip, 540)


def benchmark_bottles(directory):
    clip = encode_file("bottle-detection", directory / "bottles.h264")
    compare_reuse("360p, bottles that a hand moves", clip, 1189)


def benchmark_soak(directory):
    frames = (
        synthetic.create_frame(("red", "gray")[index // 30], 96, 128) + index % 3
        for index in range(60)
    )
    clip = encode_frames((frame[..., ::-1] for frame in frames), (128, 96), directory / "a.h264")
    model = synthetic.save_model(synthetic.build_color_model(), directory / "colors.onnx")
    with (
        Camera("rtsp", clip=clip) as camera,
        Broker(directory) as broker,
        Subscriber(broker) as subscriber,
    ):
        sources = [f"{index}={camera.url}" for index in range(SOAK_SOURCE_COUNT)]
        outputs = "--events", "--mqtt", broker.url, "--metrics-port", 0
        command = [*WATCH, "--model", model, *synthetic.COLOR_FLAGS, *outputs, *sources]
        with closing(ProcessGroup([command])) as group:
            group.wait_for_sources(SOAK_SOURCE_COUNT)
            port = int(re.search(r":(\d+)/metrics", group.stderr.read_text())[1])
            samples = []
            for step in range(1, 6):
                if step > 1:  # the broker stops first, so that events queue up
                    for action in broker.kill, camera.kill, camera.start, broker.start:
                        action()
                        time.sleep(2)
                while sum_metric(port, "frames_total") < step * FRAME_COUNT / 5 or (
                    sum_metric(port, "connected") < SOAK_SOURCE_COUNT
                ):
                    time.sleep(1)
                # Without libraries, whose share depends on what else runs on the machine.
                samples.append(group.measure_resources("Pss_Anon"))
            reconnect_count = sum_metric(port, "reconnects_total")
            group.stop()
            printed = group.read_records()
        wait_until(lambda: subscriber.list_availability()[-1] == "offline")
        received = subscriber.list_events()
    table = Table(
        f"{SOAK_SOURCE_COUNT} RTSP sources of 128 x 96 for {FRAME_COUNT:,} frames, with a "
        "synthetic color classifier; 4 restarts of the server and the broker, "
        f"{reconnect_count:.0f} reconnects",
        *("with the decoders'", "at each fifth", "greatest growth"),
    )
    for name, column in zip(
        ("anonymous MB", "threads", "descriptors"), np.transpose(samples), strict=True
    ):
        growth = format_max_target(column.max() / column[0] - 1, 0.02 if "MB" in name else 0)
        table.print_row(name, " ".join(f"{value:.0f}" for value in column), growth)
    expected = [event | {"sequence": index} for index, event in enumerate(printed)]
    verdict = "all, in order" if received == expected else "LOST OR REORDERED"
    table.print_row("events", f"{len(printed)} printed, {len(received)} received", verdict)


def sum_metric(port, name):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        text = connection.getresponse().read().decode()
    return sum(map(float, re.findall(rf"^lcsdk_{name}{{.*}} (\S+)$", text, re.MULTILINE)))


def count_alarms(baseline, rows, frame_count, random):
    """Return the frame index and cause of each alarm. 10% of the frames count as rejected."""
    monitor = lcsdk.DriftMonitor.from_baseline(baseline)
    results = (
        lcsdk.Result(random.random() > 0.1, "", 0, 0, 0, image_statistics=row)
        for row in random.choice(rows, frame_count)
    )
    reports = enumerate(map(monitor.add_result, results))
    return [(index, report.cause) for index, report in reports if report]


def benchmark_drift(_):
    def compute_rows(paths, change_image=lambda image: image):
        images = (change_image(Image.open(path).convert("RGB")) for path in paths)
        return compute_baseline(Frame(np.asarray(image), "rgb") for image in images)

    def apply_gain(gain, image):
        return (np.asarray(image) * gain).clip(0, 255).astype(np.uint8)

    def list_images(pattern):
        return sorted(data.require_data("data").glob(f"{pattern}/*.jpg"))

    random = np.random.default_rng(0)
    baseline = compute_rows(select_baseline_items(list_images("grocery/calibration/*")))
    table = Table("DriftMonitor on grocery images in random order", "frames", "count", "alarms")
    changes = {
        "Gaussian blur, 1 pixel": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
        "Gaussian blur, 2 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
        **{
            f"RGB gain {gain}": partial(apply_gain, gain)
            for gain in (0.8, 0.7, 0.5, (1.1, 1, 0.9), (1.2, 1, 0.8), (0.8, 1, 1.2), (0.8, 1, 0.8))
        },
    }
    for name, change_image in changes.items():
        rows = compute_rows(list_images("grocery/test/*"), change_image)
        table.print_row(name, 300, count_alarms(baseline, rows, 300, random))
    for pattern in "grocery/test", "grocery/unknown", "imagenet/unknown/flowers":
        paths = list_images(f"{pattern}/**")
        rows, classes = compute_rows(paths), np.array([path.parent.name for path in paths])
        runs = [rows, *(rows[classes == name] for name in np.unique(classes))]
        alarms = [a for run in runs for a in count_alarms(baseline, run, FRAME_COUNT // 10, random)]
        name = f"{pattern}: mixed, and a run of each class"
        table.print_row(
            name, len(runs) * FRAME_COUNT // 10, format_max_target(len(alarms), 0, "{}")
        )


def main():
    parts = {
        "cameras": benchmark_cameras,
        "static": benchmark_static,
        # The cat is a near tie between two classes.
        "flicker": partial(benchmark_static, names=("coffee", "gravel", "cat")),
        "bottles": benchmark_bottles,
        "soak": benchmark_soak,
        "drift": benchmark_drift,
    }
    with tempfile.TemporaryDirectory() as directory:
        for name in sys.argv[1:] or parts:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
