"""Interleaved timing, so that variations in machine load affect all implementations equally."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

_ROUND_COUNT = 7
# Long enough for the previous implementation's thread pool to stop spinning on the cores.
_SETTLE_SECONDS = 0.06
# Calls shorter than this are timed in groups, or the clock itself would be measured.
_MIN_SAMPLE_SECONDS = 50e-6


class Timing(NamedTuple):
    """Seconds for one call."""

    median: float
    p99: float

    @classmethod
    def from_samples(cls, samples: list[float]) -> "Timing":
        return cls(*np.percentile(samples, [50, 99]).tolist())


def time_interleaved(
    implementations: Mapping[str, Callable[[], object]],
    seconds: float = 1,
    settle_seconds: float = _SETTLE_SECONDS,
) -> dict[str, Timing]:
    """Time each implementation for about `seconds` in total."""
    samples: dict[str, list[float]] = {name: [] for name in implementations}
    for _ in range(_ROUND_COUNT):
        for name, call in implementations.items():
            time.sleep(settle_seconds)
            samples[name] += collect_timings(call, seconds / _ROUND_COUNT)
    return {name: Timing.from_samples(times) for name, times in samples.items()}


def collect_timings(call: Callable[[], object], seconds: float) -> list[float]:
    """Return the durations of the calls that fit in `seconds`, after two warm-up calls."""
    group_size = max(
        1, int(_MIN_SAMPLE_SECONDS / min(_measure_seconds(call, 1), _measure_seconds(call, 1)))
    )
    deadline = time.perf_counter() + seconds
    times = [_measure_seconds(call, group_size)]
    while time.perf_counter() < deadline:
        times.append(_measure_seconds(call, group_size))
    return times


def _measure_seconds(call: Callable[[], object], repeat_count: int) -> float:
    start = time.perf_counter()
    for _ in range(repeat_count):
        call()
    return (time.perf_counter() - start) / repeat_count


def format_duration(seconds: float) -> str:
    """Format `seconds` with three significant digits, in s, ms or µs."""
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    value = seconds * scale
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
