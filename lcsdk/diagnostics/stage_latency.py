"""Latency of each stage of a call, for the user's model and machine."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.images.frame import Frame
from lcsdk.images.samples import generate_synthetic_images
from lcsdk.recognizer import Recognizer
from lcsdk.timing import Timing, collect_timings

_BATCH_SIZE = 16


class StageTimings(NamedTuple):
    call: Timing
    parts: dict[str, Timing]
    """Empty on a GPU, where the stages are one graph launch."""
    per_batched_frame: Timing

    @property
    def overhead_seconds(self) -> float:
        """Seconds of the call outside the engine and the two kernels."""
        return self.call.median - sum(part.median for part in self.parts.values())


def time_stages(
    recognizer: Recognizer, width: int, height: int, seconds: float = 2
) -> StageTimings:
    (tile,) = generate_synthetic_images(1, 512)
    frame = np.tile(tile, (height // 512 + 1, width // 512 + 1, 1))[:height, :width].copy()
    samples: defaultdict[str, list[float]] = defaultdict(list)
    backend = recognizer._get_backend()
    parts = (
        backend.get_stage_functions(Frame(frame, "bgr")) if isinstance(backend, CpuBackend) else {}
    )
    # Stages are interleaved in pipeline order, so that each sees a realistic CPU cache state.
    steps = {"call": lambda: recognizer(frame), **parts}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples["call"]) < 5:
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            samples[name].append(time.perf_counter() - start)
    timings = {name: Timing.from_samples(times[2:]) for name, times in samples.items()}
    batches = collect_timings(lambda: recognizer.batch([frame] * _BATCH_SIZE), seconds / 4)
    return StageTimings(
        timings.pop("call"), timings, Timing.from_samples([t / _BATCH_SIZE for t in batches])
    )
