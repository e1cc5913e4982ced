"""One connection to a source, decoded in a process of its own.

In a thread, FFmpeg and OpenCV could not be interrupted while they wait for a camera, and would
write unmasked URLs to standard error. A crash or a leak in a codec also ends with the process.
"""

import ctypes
import json
import logging
import mmap
import os
import re
import subprocess
import sys
from collections import deque
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lcsdk.video import worker
from lcsdk.video.redaction import redact_message
from lcsdk.video.source_uri import SourceUri

log = logging.getLogger("lcsdk")

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[3:]; "
    f"from {worker.__name__} import main; main(*map(int, sys.argv[1:3]))"
)
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    "OPENCV_LOG_LEVEL": "WARNING",
    "PYTHONWARNINGS": "ignore",  # PyAV warns of RTSP options on other protocols
    "AV_LOG_FORCE_NOCOLOR": "1",
    # OpenCV does not report a pipeline's missing element.
    "GST_DEBUG": "GST_PIPELINE:1",
    "GST_DEBUG_NO_COLOR": "1",
}
_LOG_PREFIX = re.compile(r"^(\[[^\]]*\]\s*)+(global \S+ (\(\d+\) )?\S+ )?|.* GST_PIPELINE \S+ ")
_IGNORED_MESSAGES = re.compile(r"can't be used to capture by|link has no|Last message repeated")


class Decoder:
    def __init__(self, source_uri: SourceUri, retry: bool, live: bool, output_bgr: bool) -> None:
        """With `retry`, retry until the source opens. With `live`, skip the detection of a file.

        Without `output_bgr`, output YUV planes.
        """
        self._source_uri = source_uri
        self._stderr_lines: deque[str] = deque(maxlen=3)
        self._partial_line = b""
        self._deferred_message: dict[str, Any] | None = None
        with ExitStack() as parent_resources, ExitStack() as child_resources:
            memory_descriptor = _create_shared_memory()
            child_resources.callback(os.close, memory_descriptor)
            os.ftruncate(memory_descriptor, worker.SLOT_COUNT * worker.SLOT_BYTES)
            self._memory = mmap.mmap(memory_descriptor, 0, access=mmap.ACCESS_READ)
            parent_resources.callback(self._memory.close)
            self._stderr, child_stderr = os.pipe()
            parent_resources.callback(os.close, self._stderr)
            child_resources.callback(os.close, child_stderr)
            os.set_blocking(self._stderr, False)
            os.set_blocking(child_stderr, False)  # drop output rather than block the child
            self._connection, child_connection = Pipe()
            child_resources.enter_context(child_connection)
            descriptors = child_connection.fileno(), memory_descriptor
            self._process = subprocess.Popen(
                [sys.executable, "-uc", _PROGRAM, *map(str, (*descriptors, *sys.path))],
                stdout=child_stderr,
                stderr=child_stderr,
                pass_fds=descriptors,
                env={**os.environ, **_ENVIRONMENT},
                start_new_session=True,  # only the application receives Ctrl-C
            )
            parent_resources.callback(self._stop_process)
            parent_resources.enter_context(self._connection)
            # Sent through the socket, because every local user can read a command line.
            job = {
                "kind": source_uri.kind,
                "target": source_uri.target,
                "retry": retry,
                "live": live,
                "output_bgr": output_bgr,
            }
            self._connection.send_bytes(json.dumps(job).encode())
            self._resources = parent_resources.pop_all()

    def receive_message(self, timeout: float) -> dict[str, Any] | None:
        """Return the worker's next message, or None after `timeout` seconds."""
        if self._deferred_message:
            deferred_message, self._deferred_message = self._deferred_message, None
            return deferred_message
        ready = wait([self._connection, self._stderr], timeout)
        if self._stderr in ready:
            self._collect_stderr()
        if self._connection not in ready:
            return None
        try:
            message: dict[str, Any] = json.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            status = self._stop_process()
            return {"type": "failed", "reason": f"the decoder process exited with status {status}"}
        return message

    def receive_frame(self, timeout: float) -> dict[str, Any] | None:
        """Return the next message if it is a frame; else leave it for `receive_message`."""
        message = self.receive_message(timeout)
        if message and message["type"] != "frame":
            self._deferred_message, message = message, None
        return message

    def copy_planes(self, message: dict[str, Any]) -> list[NDArray[np.uint8]]:
        slot = worker.view_slot(self._memory, message["slot"])
        return [
            plane.copy() for plane in split_planes(slot, message["shapes"], message["row_sizes"])
        ]

    def request_frame(self) -> None:
        with suppress(OSError):  # `receive_message` reports a worker that has died
            self._connection.send_bytes(b"")

    def read_stderr(self) -> str:
        """Return the last lines of the worker's standard error, masked."""
        self._collect_stderr()
        return "; ".join(self._stderr_lines)

    def clear_stderr(self) -> None:
        self._collect_stderr()
        self._stderr_lines.clear()

    def close(self) -> None:
        self._resources.close()

    def _collect_stderr(self) -> None:
        with suppress(BlockingIOError):
            text = self._partial_line + os.read(self._stderr, 1 << 16)
            # Only complete lines, because a partial password would not be masked.
            *lines, self._partial_line = text.split(b"\n")
            for line in (line.decode(errors="replace") for line in lines):
                message = _LOG_PREFIX.sub(
                    "", redact_message(line, str(self._source_uri.target))
                ).strip()
                if (
                    message
                    and message not in self._stderr_lines
                    and not _IGNORED_MESSAGES.search(line)
                ):
                    log.debug("%s: %s", self._source_uri.name, message)
                    self._stderr_lines.append(message)

    def _stop_process(self) -> int:
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(worker.SHUTDOWN_TIMEOUT_SECONDS)
        finally:
            self._process.kill()
            status = self._process.wait()
        return status


def split_planes(
    buffer: memoryview, shapes: list[tuple[int, ...]], row_sizes: list[int]
) -> list[NDArray[np.uint8]]:
    """Return unpadded views of the planes that `write_planes` has put in `buffer`."""
    planes, offset = [], 0
    for shape, row_size in zip(shapes, row_sizes, strict=True):
        strides = row_size, *shape[2:], 1
        planes.append(np.ndarray(shape, np.uint8, buffer, offset, strides))
        offset += shape[0] * row_size
    return planes


def _create_shared_memory() -> int:
    """conda's and uv's Pythons lack os.memfd_create, and a container's /dev/shm is too small."""
    close_on_exec = 1
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"lcsdk-frames", close_on_exec)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
