"""The entry point of a decoder process, which `decoder.Decoder` starts.

Pixels are passed in slots of shared memory. Messages are JSON, and each has a "type":
started, connected, opened, then any number of frame, then ended; or failed at any point.
Each message from the parent frees the oldest slot that it holds, and requests a frame.

There is one such process per source, so it does not import NumPy, which would add 8 MB to each.
"""

import itertools
import json
import mmap
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from lcsdk.adapters.opencv import import_opencv
from lcsdk.errors import SourceError
from lcsdk.video.opencv_reader import OpenCvReader
from lcsdk.video.reader import VideoReader

SLOT_COUNT = 8  # one batch
# Enough for an 8K frame. Only the pages that are written use memory.
SLOT_BYTES = 128 << 20
# Seconds allowed for `reader.close()` (device close, RTSP TEARDOWN) before the worker exits.
SHUTDOWN_TIMEOUT_SECONDS = 0.3

_RETRY_DELAY_SECONDS = 0.5


def view_slot(memory: mmap.mmap, slot: int) -> memoryview:
    return memoryview(memory)[slot * SLOT_BYTES : (slot + 1) * SLOT_BYTES]


class _FrameSlotPool:
    """Pool of `SLOT_COUNT` shared-memory frame buffers.

    Sends only the latest frame if `live` is True, else every frame.
    """

    def __init__(self, connection: Connection) -> None:
        self.live = False
        self._connection = connection
        self._condition = threading.Condition()
        self._free_slots = list(range(SLOT_COUNT))
        self._sent_slots: deque[int] = deque()
        self._latest_frame: dict[str, Any] | None = None
        self._is_requested = self._is_disconnected = False

    def send_message(self, **message: Any) -> None:
        with self._condition:
            self._connection.send_bytes(json.dumps(message).encode())

    def acquire_slot(self) -> int:
        with self._condition:
            self._condition.wait_for(lambda: self._free_slots or self._is_disconnected)
            if self._is_disconnected:
                raise BrokenPipeError
            return self._free_slots.pop()

    def publish_frame(self, **frame: Any) -> None:
        with self._condition:
            if self._latest_frame:
                self._free_slots.append(self._latest_frame["slot"])
            self._latest_frame = frame
            self._send_latest_frame()

    def wait_for_disconnect(self) -> None:
        with self._condition:
            self._condition.wait_for(lambda: self._is_disconnected)

    def handle_requests(self) -> None:
        """Handle frame requests. Exit when the parent disconnects, even if the reader blocks."""
        with suppress(EOFError, OSError):
            while True:
                self._connection.recv_bytes()
                with self._condition:
                    if self._sent_slots:
                        self._free_slots.append(self._sent_slots.popleft())
                    self._is_requested = True
                    self._send_latest_frame()
                    self._condition.notify()
        with self._condition:
            self._is_disconnected = True
            self._condition.notify()
        time.sleep(SHUTDOWN_TIMEOUT_SECONDS)
        os._exit(0)

    def _send_latest_frame(self) -> None:
        if self._latest_frame and (self._is_requested or not self.live):
            self._sent_slots.append(self._latest_frame["slot"])
            self.send_message(type="frame", **self._latest_frame)
            self._latest_frame, self._is_requested = None, False


def _load_reader(kind: str, target: str | int, output_bgr: bool) -> Callable[[], VideoReader]:
    """Import the library that reads `kind`, and return a function that opens `target`."""
    if kind in ("camera", "pipeline"):
        import_opencv()
        return partial(OpenCvReader, target, kind == "pipeline")
    from lcsdk.video.pyav_reader import PyAvReader, enable_error_log

    enable_error_log()
    return partial(PyAvReader, str(target), kind == "url", output_bgr)


def _open_with_retry(open_reader: Callable[[], VideoReader]) -> VideoReader:
    while True:
        with suppress(SourceError):
            return open_reader()
        time.sleep(_RETRY_DELAY_SECONDS)


def _send_frames(reader: VideoReader, pool: _FrameSlotPool, memory: mmap.mmap) -> None:
    for index in itertools.count():
        arrived = time.monotonic()
        timestamp = time.time() if pool.live else reader.get_timestamp()
        slot = pool.acquire_slot()
        layout = reader.write_frame(view_slot(memory, slot))
        if index == 0:
            pool.send_message(
                type="opened", live=pool.live, fps=reader.fps, frame_count=reader.frame_count
            )
        pool.publish_frame(
            slot=slot, index=index, time=timestamp, arrived=arrived, **layout._asdict()
        )
        if not reader.grab_frame():
            return


def _decode_source(
    pool: _FrameSlotPool,
    memory: mmap.mmap,
    kind: str,
    target: str | int,
    retry: bool,
    live: bool,
    output_bgr: bool,
) -> None:
    open_reader = _load_reader(kind, target, output_bgr)
    pool.send_message(type="started")
    with closing(_open_with_retry(open_reader) if retry else open_reader()) as reader:
        pool.live = live or reader.live
        pool.send_message(type="connected")
        _send_frames(reader, pool, memory)
        pool.send_message(type="ended")


def main(socket_descriptor: int, memory_descriptor: int) -> None:
    connection = Connection(socket_descriptor)
    pool = _FrameSlotPool(connection)
    with suppress(ConnectionError, EOFError):
        job = json.loads(connection.recv_bytes())
        threading.Thread(target=pool.handle_requests, daemon=True).start()
        try:
            _decode_source(pool, mmap.mmap(memory_descriptor, 0), **job)
        except SourceError as error:
            pool.send_message(type="failed", reason=str(error))
        # Exiting with unread requests would reset the socket and discard the last messages.
        pool.wait_for_disconnect()
    os._exit(0)
