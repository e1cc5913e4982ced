"""Collects the frames of several sources into batches."""

import threading
import time
from collections import deque
from collections.abc import Sequence

from lcsdk.images.prefetch import MIN_BATCH_SIZE
from lcsdk.streaming.source_state import PreparedFrame, SourceState
from lcsdk.video.frame_source import Status

POLL_INTERVAL_SECONDS = 0.1
"""The longest time that one read of a source blocks."""

# The time for requested sources to join a batch is this fraction of the previous batch's duration,
# within these limits. On busy cores, replies are slow and full batches matter most.
_DELAY_FRACTION, _MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.15, 0.002, 0.015
_JOIN_TIMEOUT_SECONDS = 2

SourceUpdate = PreparedFrame | Status | BaseException
"""An exception, such as `EndOfStream`, is a source's last update."""


class _Reader:
    def __init__(self, source: SourceState, lock: threading.RLock) -> None:
        self.source = source
        self.queue: deque[SourceUpdate] = deque()
        self.wakeup = threading.Condition(lock)
        self.is_requested = self.has_ended = False


class DynamicBatcher:
    """Reads each source in a thread of its own, so that none can delay another.

    A batch takes the same number of frames from every source that has one ready. Sources are read
    on demand, so that a live source supplies its latest frame. A single source needs no thread.
    """

    def __init__(self, sources: Sequence[SourceState], reconnect: bool) -> None:
        self._lock = threading.RLock()
        self._ready = threading.Condition(self._lock)
        self._readers = [_Reader(source, self._lock) for source in sources]
        self._reconnect, self._closed = reconnect, False
        self._batch_start = time.monotonic()
        self._threads = [
            threading.Thread(target=self._run_reader, args=(r,), name="lcsdk-source", daemon=True)
            for r in (self._readers if len(sources) > 1 else ())
        ]
        for thread in self._threads:
            thread.start()

    def collect_batch(self) -> list[tuple[SourceState, SourceUpdate]]:
        """Return the next updates, each source's in order; none after `POLL_INTERVAL_SECONDS`."""
        readers = self._readers
        if not self._threads and not readers[0].queue:
            self._read_source(readers[0])
        with self._lock:
            if self._threads:
                self._wait_for_updates()
            # A longer batch of a file would delay a live source. Reuse needs the previous result.
            is_serial = any(r.source.live or r.source.reuses_results for r in readers)
            ready = [reader for reader in readers if reader.queue]
            limit = 1 if is_serial else -(-MIN_BATCH_SIZE // max(1, len(ready)))
            batch = [
                (reader.source, reader.queue.popleft())
                for _ in range(limit)
                for reader in ready
                if reader.queue
            ]
            self._readers = [r for r in readers if r.queue or not r.has_ended] or readers
            self._batch_start = time.monotonic()
            return batch

    def close(self) -> None:
        """Close every source. With one source, no `collect_batch` may be in progress."""
        with self._lock:
            self._closed = True
            self._ready.notify()
            for reader in self._readers:
                reader.wakeup.notify()
        if not self._threads:
            self._readers[0].source.close()
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _wait_for_updates(self) -> None:
        requested = [r for r in self._readers if not (r.queue or r.is_requested or r.has_ended)]
        for reader in requested:
            reader.is_requested = True
            reader.wakeup.notify()
        delay = _DELAY_FRACTION * (time.monotonic() - self._batch_start)
        delay = min(max(delay, _MIN_DELAY_SECONDS), _MAX_DELAY_SECONDS)
        # Only a new request can have a frame waiting: an older one is waiting for its source.
        self._ready.wait_for(lambda: all(r.queue for r in requested), delay)
        self._ready.wait_for(
            lambda: self._closed or any(r.queue for r in self._readers), POLL_INTERVAL_SECONDS
        )

    def _run_reader(self, reader: _Reader) -> None:
        try:
            while not reader.has_ended and self._wait_for_request(reader):
                self._read_source(reader)
        finally:
            reader.source.close()

    def _wait_for_request(self, reader: _Reader) -> bool:
        """Wait for a request, or until a queued live frame is stale. Return False once closed."""
        with self._lock:
            while not (reader.is_requested or self._closed):
                is_timeout = not reader.wakeup.wait(POLL_INTERVAL_SECONDS)
                if is_timeout and _has_live_frame(reader):
                    break
            return not self._closed

    def _read_source(self, reader: _Reader) -> None:
        updates: Sequence[SourceUpdate]
        try:
            update = reader.source.read_frames(POLL_INTERVAL_SECONDS)
        except BaseException as error:  # raised again by the iterating thread
            updates, has_ended = [error], True
        else:
            if update is None:
                return
            updates = [update] if isinstance(update, Status) else update
            has_ended = isinstance(update, Status) and not (update.connected or self._reconnect)
        with self._lock:
            if _has_live_frame(reader) and not isinstance(updates[0], BaseException):
                reader.queue.pop()
            reader.queue.extend(updates)
            reader.is_requested, reader.has_ended = False, has_ended
            self._ready.notify()


def _has_live_frame(reader: _Reader) -> bool:
    return reader.source.live and bool(reader.queue) and isinstance(reader.queue[-1], PreparedFrame)
