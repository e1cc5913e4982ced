"""The Python end of driver.cpp, which runs `lcsdk::Recognizer` under AddressSanitizer."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np

PRECISIONS = "automatic", "fp32", "fp16", "int8"
PIXELS = "bgr", "rgb", "bgra", "rgba", "gray", "nv12", "i420", "yuyv", "uyvy"
_SUPPRESSIONS = Path(__file__).with_name("leak_suppressions.txt")
_SANITIZER_OPTIONS = {
    "ASAN_OPTIONS": "detect_stack_use_after_return=0",  # the emulated GPU switches stacks
    "LSAN_OPTIONS": f"suppressions={_SUPPRESSIONS}:print_suppressions=0",
}


class ModelError(Exception):
    """`lcsdk::ModelError`. `std::invalid_argument` becomes `ValueError`."""


class Loaded(NamedTuple):
    precision: str
    threshold: float
    fallback_reason: str


class Driver:
    def __init__(self, program, directory):
        self._frame_path, self.allocation_count = directory / "frames", 0
        self._process = subprocess.Popen(
            [program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | _SANITIZER_OPTIONS,
        )

    def load_bundle(
        self, path, precision="automatic", score="", threshold="", batch=8, threads=1, engine=""
    ):
        """`engine` selects the fake GPU engine, and is the error that it adds to one logit."""
        options = PRECISIONS.index(precision), score, threshold, batch, threads, engine
        index, threshold, reason = self._run_command("load", path, *options)[:3]
        return Loaded(PRECISIONS[int(index)], float(threshold), reason)

    def classify_frames(self, frames, pixels="bgr", mode="batch", boxes=()):
        """Return a row for each frame, or for each of `boxes`: (x1, y1, x2, y2)."""
        self._frame_path.write_bytes(np.array(frames).tobytes())
        height, width = frames[0].shape[:2]
        size = width, height * 2 // 3 if pixels in ("nv12", "i420") else height
        corners = [n for x1, y1, x2, y2 in boxes for n in (x1, y1, x2 - x1, y2 - y1)]
        arguments = self._frame_path, len(frames), PIXELS.index(pixels), *size, *corners
        count, *rows = self._run_command("classify", "regions" if boxes else mode, *arguments)
        self.allocation_count = int(count)
        return rows

    def close(self):
        self._process.communicate(timeout=60)
        assert self._process.returncode == 0, "the sanitizer reported an error or a leak"

    def _run_command(self, *arguments):
        self._process.stdin.write(("\t".join(map(str, arguments)) + "\tend\n").encode())
        self._process.stdin.flush()
        status, *fields = self._process.stdout.readline().decode(errors="replace")[:-1].split("\t")
        assert status, f"the driver crashed in {arguments}"
        if status != "ok":
            raise (ModelError if status == "ModelError" else ValueError)("\t".join(fields))
        return fields


def assert_results_match(rows, expected_results, tolerance=1e-4):
    """Compare the rows of `Driver.classify_frames` with Python's results."""
    for row, expected in zip(rows, expected_results, strict=True):
        known, label, closest, index, score, blank, background, p_value, error = row.split("|")
        assert (known, blank) == (f"{expected.known:d}", f"{expected.blank:d}")
        assert (label, closest) == (expected.label or "", expected.closest or "")
        assert int(index) == (-1 if expected.index is None else expected.index)
        assert background == f"{expected.background:d}"
        assert abs(float(p_value) - (-1 if expected.p_value is None else expected.p_value)) < 0.02
        assert bool(error) == bool(expected.error)
        np.testing.assert_allclose(float(score), expected.score, tolerance, tolerance)
