"""Everything that a stream does for one source, before and after inference."""

import logging
import os
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lcsdk.array_types import Float32Array
from lcsdk.errors import InputError
from lcsdk.images.frame import Frame
from lcsdk.images.regions import Roi
from lcsdk.images.statistics import Thumbnail, compute_statistics, create_thumbnail
from lcsdk.result import DriftCause, Result
from lcsdk.streaming.classifier import SupportsDrift
from lcsdk.streaming.options import SourceConfig, StreamOptions
from lcsdk.streaming.static_scene import FreezeDetector, ResultCache
from lcsdk.terminal import escape_control_characters
from lcsdk.video import source_uri
from lcsdk.video.frame_source import FrameSource, Status, TimestampedFrame
from lcsdk.video.iterable_source import IterableSource

log = logging.getLogger("lcsdk")


class PreparedFrame(NamedTuple):
    """A `TimestampedFrame` with its ROI applied."""

    frame: Frame
    frame_index: int
    time: float
    error: str | None
    arrival_time: float
    """Unix time."""
    thumbnail: Thumbnail | None
    """None unless a result may be reused for the frame."""


class SourceState:
    """One source of a stream, and its counters.

    A reader thread may call `read_frames` and `close`; the iterating thread calls the rest.
    """

    def __init__(
        self,
        name: str,
        source: FrameSource,
        config: SourceConfig,
        options: StreamOptions,
        model_roi: Roi | None,
        drift_monitor: SupportsDrift | None,
    ) -> None:
        self.name, self.hold, self._drift_monitor = name, config.hold, drift_monitor
        self.status = Status(True, time.time(), source=name)
        self.dropped = 0
        """The number of live frames that were replaced by a newer one."""
        self.reconnect_count = 0
        self.latency = 0.0
        """Seconds from the arrival of the last yielded frame to its result."""
        self._source, self._options = source, options
        self._requested_box = options.roi if config.roi is None else config.roi
        self._roi = model_roi if self._requested_box is None else None
        self._freeze_timeout = options.freeze_timeout or options.timeout
        self._freeze_detector = FreezeDetector(self._freeze_timeout)
        self._cache = ResultCache()
        self._statistics: Float32Array | None = None
        self._next_index = 0

    @property
    def connected(self) -> bool:
        return self.status.connected

    @property
    def drift_causes(self) -> tuple[DriftCause, ...]:
        return self._drift_monitor.causes if self._drift_monitor else ()

    @property
    def live(self) -> bool:
        return self._source.live

    @property
    def fps(self) -> float | None:
        return self._source.fps

    @property
    def reuses_results(self) -> bool:
        return self.live if self._options.reuse is None else self._options.reuse

    def read_frames(self, timeout: float) -> list[PreparedFrame] | Status | None:
        """As `FrameSource.read`."""
        update = self._source.read(timeout)
        if isinstance(update, Status):
            self._freeze_detector = FreezeDetector(self._freeze_timeout)
            return replace(update, source=self.name)
        return [self._prepare_frame(item) for item in update] if update else None

    def close(self) -> None:
        self._source.close()

    def set_status(self, status: Status) -> None:
        self.status, self._cache = status, ResultCache()
        self.reconnect_count += status.connected

    def find_reusable_result(self, item: PreparedFrame) -> Result | None:
        if item.thumbnail is None:
            return None
        return self._cache.find_result(item.thumbnail, item.time)

    def complete_result(self, item: PreparedFrame, result: Result, reused: bool) -> Result:
        """Return `result` with the fields that a stream adds."""
        self.dropped += item.frame_index - self._next_index
        self._next_index = item.frame_index + 1
        if not reused:
            self._cache.store_result(result, item.thumbnail, item.time)
            self._statistics = None
        monitor = self._drift_monitor
        if monitor and monitor.needs_sample and self._statistics is None and not item.error:
            thumbnail = create_thumbnail(item.frame) if item.thumbnail is None else item.thumbnail
            self._statistics = compute_statistics(thumbnail)
        result = replace(
            result,
            frame=item.frame_index,
            time=item.time,
            source=self.name,
            reused=reused,
            image_statistics=result.image_statistics if monitor is None else self._statistics,
        )
        if monitor and (drift := monitor.add_result(result)):
            log.warning("%s", escape_control_characters(f"drift on {self.name}: {drift.message}"))
            return replace(result, drift=drift)
        return result

    def _prepare_frame(self, item: TimestampedFrame) -> PreparedFrame:
        frame, frame_index, timestamp, error = item
        arrival_time = timestamp if self.live else time.time()
        # Copying every CUDA frame to the host would cost more than classifying it.
        is_on_host = not error and isinstance(frame.first_plane, np.ndarray)
        if self.live and is_on_host and self._freeze_detector.is_frozen(frame, timestamp):
            error = f"the image is frozen: frames are identical for {self._freeze_timeout:g} s"
        if not error and self._roi is None and self._requested_box is not None:
            self._roi = Roi.from_frame(frame, self._requested_box)
        if not error and self._roi is not None:
            try:
                frame = self._roi.crop_frame(frame)
            except InputError as roi_error:  # the source can return to the ROI's aspect ratio
                error = str(roi_error)
        can_reuse = is_on_host and not error and self.reuses_results
        thumbnail = create_thumbnail(frame) if can_reuse else None
        return PreparedFrame(frame, frame_index, timestamp, error, arrival_time, thumbnail)


def open_source(source: Any, options: StreamOptions, wait: bool) -> FrameSource:
    """Open a `Source`. Without `wait`, a failure to connect is reported by `FrameSource.read`."""
    if isinstance(source, str | os.PathLike | int | np.integer):
        from lcsdk.video.capture_source import CaptureSource

        uri = source_uri.parse_source(int(source) if isinstance(source, np.integer) else source)
        return CaptureSource(uri, options.timeout, options.pixels, options.output_bgr, wait)
    if not isinstance(source, Iterable) or isinstance(source, bytes):
        raise InputError(
            "source must be a video path, a camera index, a URL, a GStreamer pipeline or an "
            f"iterable of frames; got {type(source).__name__}"
        )
    return IterableSource(source, options.timeout, options.pixels)
