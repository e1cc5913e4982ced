"""Sends a stream's overlay to a window, a recording or both."""

import time
from collections import deque

from lcsdk.images.frame import Frame
from lcsdk.overlay.drawing import ImageArray, draw_error_overlay, draw_overlay
from lcsdk.overlay.video_writer import AsyncVideoWriter
from lcsdk.overlay.window import Window
from lcsdk.result import Result
from lcsdk.storage.filesystem import StrPath
from lcsdk.video.arrays import convert_to_bgr
from lcsdk.video.frame_source import Status

# A live source's stated rate is often wrong, so its recording is timed by the wall clock.
_DEFAULT_FPS = 30
_FPS_WINDOW_SIZE = 30


class OverlaySink:
    def __init__(self, window: Window | None, output_path: StrPath | None) -> None:
        self._window = window
        self._video_writer = AsyncVideoWriter(output_path) if output_path else None
        self._frame_times: deque[float] = deque(maxlen=_FPS_WINDOW_SIZE)
        self._frame: ImageArray | None = None
        self._overlay: ImageArray | None = None
        self._display_deadline = 0.0

    def update(self, update: tuple[Frame, Result] | Status, live: bool, fps: float | None) -> bool:
        """Draw and output `update`. Return False once the user has closed the window."""
        if isinstance(update, Status):
            if not update and self._frame is not None:
                self._overlay = draw_error_overlay(self._frame, "no signal", "reconnecting")
                self._frame = None
                self._frame_times.clear()
            return self._show_overlay(0)
        frame, result = update
        self._frame = convert_to_bgr(frame)
        self._overlay = draw_overlay(self._frame, result, self._measure_fps(), frame.box)
        if live:
            if self._video_writer:
                self._video_writer.write(self._overlay, _DEFAULT_FPS, result.time)
            return self._show_overlay(0)
        if self._video_writer:
            self._video_writer.write(self._overlay, fps or _DEFAULT_FPS)
        # Display a file no faster than its frame rate.
        now = time.monotonic()
        self._display_deadline = max(now, self._display_deadline + 1 / (fps or _DEFAULT_FPS))
        return self._show_overlay(self._display_deadline - now)

    def close(self) -> None:
        if self._video_writer:
            self._video_writer.close()

    def _show_overlay(self, seconds: float) -> bool:
        if self._window is None or self._overlay is None:
            return True
        return self._window.show(self._overlay, seconds)

    def _measure_fps(self) -> float:
        self._frame_times.append(time.perf_counter())
        elapsed = self._frame_times[-1] - self._frame_times[0]
        return (len(self._frame_times) - 1) / elapsed if elapsed else 0
