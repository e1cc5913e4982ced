"""The `FrameSource` of an iterable of images, prefetched by a thread."""

import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from PIL import Image

from lcsdk.errors import ImageError
from lcsdk.images.decoding import ImageLike, load_frame, needs_decoding
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import require_image_iterable
from lcsdk.video.frame_source import EndOfStream, Status, TimestampedFrame, format_timeout_message

_PREFETCH_COUNT = 2
# A blocked iterator cannot be interrupted. Its thread exits when the iterator returns.
_JOIN_TIMEOUT_SECONDS = 0.2
_EMPTY_FRAME = Frame(np.zeros((0, 0, 3), np.uint8), "bgr")


@dataclass(frozen=True)
class Live:
    """Marks `frames` as a live source: a stream reads its latest frame and drops older ones."""

    frames: Iterable[ImageLike]

    def __iter__(self) -> Iterator[ImageLike]:
        return iter(self.frames)


class IterableSource:
    name = "the frames"
    fps: float | None = None

    def __init__(self, images: Iterable[ImageLike], timeout: float, pixels: str | None) -> None:
        require_image_iterable(images)
        self.live = isinstance(images, Live)
        self._timeout, self._pixels = timeout, pixels
        # Any other iterable can reuse its buffer, so its frames are copied.
        self._is_materialized = isinstance(images, list | tuple | np.ndarray)
        self._condition = threading.Condition()
        self._queue: deque[TimestampedFrame] = deque(maxlen=1 if self.live else _PREFETCH_COUNT)
        self._end_exception: BaseException | None = None
        self._closed = self._stalled = False
        self._last_arrival = time.monotonic()
        self._thread = threading.Thread(
            target=self._prefetch_frames, args=(iter(images),), name="lcsdk-frames", daemon=True
        )
        self._thread.start()

    def read(self, timeout: float) -> list[TimestampedFrame] | Status | None:
        with self._condition:
            if self.live and time.monotonic() - self._last_arrival > self._timeout:
                self._queue.clear()
            self._condition.wait_for(lambda: self._queue or self._end_exception, timeout)
            if self._queue and self._stalled:
                self._stalled = False
                return Status(True, time.time())
            if self._queue:
                if not self.live:
                    self._last_arrival = time.monotonic()  # the thread may have been blocked
                    self._condition.notify()
                return [self._queue.popleft()]
            if self._end_exception:
                raise self._end_exception
            if self._stalled or time.monotonic() - self._last_arrival < self._timeout:
                return None
            self._stalled = True
            return Status(False, time.time(), format_timeout_message(self._timeout))

    def close(self) -> None:
        with self._condition:
            self._closed = True
            self._queue.clear()
            self._condition.notify()
        if self._thread is not threading.current_thread():
            self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _prefetch_frames(self, images: Iterator[ImageLike]) -> None:
        end_exception: BaseException = EndOfStream()
        try:
            for index, image in enumerate(images):
                frame = self._load_frame(image, index)
                with self._condition:
                    self._queue.append(frame)
                    self._last_arrival = time.monotonic()
                    self._condition.notify()
                    self._condition.wait_for(self._can_prefetch)
                    if self._closed:
                        return
        except BaseException as error:  # raised again by `read`
            end_exception = error
        with self._condition:
            self._end_exception = end_exception
            self._condition.notify()

    def _can_prefetch(self) -> bool:
        return self._closed or self.live or len(self._queue) < _PREFETCH_COUNT

    def _load_frame(self, image: ImageLike, index: int) -> TimestampedFrame:
        now = time.time()
        try:
            frame = load_frame(image, self._pixels)
        except ImageError as error:
            return TimestampedFrame(_EMPTY_FRAME, index, now, str(error))
        if needs_decoding(image) or isinstance(image, Image.Image):
            # Yield it to the application as BGR, as OpenCV would read it.
            channels = [0, 0, 0] if frame.pixels == "gray" else [2, 1, 0]
            return TimestampedFrame(
                Frame(np.atleast_3d(frame.array).take(channels, 2), "bgr"), index, now
            )
        return TimestampedFrame(frame if self._is_materialized else frame.copy(), index, now)
