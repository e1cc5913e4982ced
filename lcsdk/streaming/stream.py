"""A classifier applied to one or more sources of frames."""

import logging
import os
import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from lcsdk.errors import Error, InputError, SettingError, SourceError
from lcsdk.images.frame import Frame
from lcsdk.result import Result
from lcsdk.streaming.batcher import POLL_INTERVAL_SECONDS, DynamicBatcher, SourceUpdate
from lcsdk.streaming.classifier import BatchClassifier, SupportsDrift
from lcsdk.streaming.events import DEFAULT_HOLD_SECONDS, Event, EventTracker
from lcsdk.streaming.options import Source, SourceConfig, StreamOptions
from lcsdk.streaming.source_state import PreparedFrame, SourceState, open_source
from lcsdk.terminal import escape_control_characters
from lcsdk.video.frame_source import EndOfStream, Status

if TYPE_CHECKING:
    from typing_extensions import Self

log = logging.getLogger("lcsdk")

MAX_SOURCE_COUNT = 64
MAX_NAME_LENGTH = 100

Sources = Mapping[str, Source | SourceConfig] | Iterable[Source | SourceConfig]
NamedSources = list[tuple[str | None, SourceConfig]]
"""A source without a name is named after its path or URL."""
ClassifiedImage = tuple[NDArray[np.uint8], Result]
ClassifiedFrame = tuple[Frame, Result]
"""The frame's `box` is the ROI that was classified."""


class StreamGroup:
    """Yields `(frame, result)` for several sources. `Recognizer.open_streams` creates it.

    One thread at a time may iterate. It closes at the end of its `with` block or, without one, of
    its loop. `on_status` is called in the iterating thread, so no stale result can follow the
    report of an outage.
    """

    def __init__(
        self,
        classifier: BatchClassifier,
        sources: NamedSources,
        options: StreamOptions,
        on_status: Callable[[Status], object] | None,
        create_drift_monitor: Callable[[], SupportsDrift] | None,
    ) -> None:
        validate_sources(sources)
        self._threshold = classifier.threshold  # fails now if the classifier cannot decide
        self._classifier, self._reconnect = classifier, options.reconnect
        self._on_status = on_status
        self.sources: dict[str, SourceState] = {}
        """By name."""
        with ExitStack() as stack:
            opened = []
            for _, config in sources:
                opened.append(open_source(config.source, options, wait=len(sources) == 1))
                stack.callback(opened[-1].close)
            name_counts = Counter(
                name or source.name for (name, _), source in zip(sources, opened, strict=True)
            )
            for index, ((name, config), source) in enumerate(zip(sources, opened, strict=True)):
                name = name or source.name + (f"#{index}" if name_counts[source.name] > 1 else "")
                monitor = create_drift_monitor() if create_drift_monitor else None
                self.sources[name] = SourceState(
                    name, source, config, options, classifier.model.roi, monitor
                )
            if any(source.live for source in opened):
                _warm_up_classifier(classifier, len(opened))
            self._batcher = DynamicBatcher(list(self.sources.values()), options.reconnect)
            stack.pop_all()
        self._finalizer = weakref.finalize(self, self._batcher.close)
        self._read_lock = threading.Lock()
        self._closed = self._in_context = False
        self._open_sources = deque(self.sources.values())
        self._pending: deque[tuple[SourceState, SourceUpdate, Result | None]] = deque()
        self._first_error: BaseException | None = None

    @property
    def dropped(self) -> int:
        """The number of live frames that were replaced by a newer one."""
        return sum(source.dropped for source in self.sources.values())

    def __iter__(self) -> Iterator[ClassifiedImage]:
        return (update for update in self.updates() if not isinstance(update, Status))

    def __next__(self) -> ClassifiedImage:
        while isinstance(update := self._read_update(), Status):
            pass
        if update is None:
            raise StopIteration
        return update[0].array, update[1]

    def updates(self) -> Iterator[ClassifiedImage | Status]:
        """Iterate without blocking.

        Yields:
            `(frame, result)`, or a source's `Status`: when it changes, and ten times a second
            while no frame arrives.

        Raises:
            SourceError: A source has failed permanently, and all others have ended.
        """
        for update in self.read_frames():
            yield update if isinstance(update, Status) else (update[0].array, update[1])

    def read_frames(self) -> Iterator[ClassifiedFrame | Status]:
        """As `updates`, but yield each `Frame` with its pixel format and ROI."""
        try:
            yield from iter(self._read_update, None)
        finally:
            if not self._in_context:
                self.close()

    def events(self, hold: float = DEFAULT_HOLD_SECONDS) -> Iterator[Event]:
        """Iterate over the debounced changes, faults and drift alarms of every source.

        Args:
            hold: Seconds that a decision must last, for sources with no `hold` of their own.

        Returns:
            An iterator of `Event`.

        Raises:
            SettingError: `hold` is negative or not finite.
        """
        trackers = self.create_trackers(hold)
        events = (
            trackers[(update if isinstance(update, Status) else update[1]).source].update(update)
            for update in self.updates()
        )
        return filter(None, events)

    def create_trackers(self, hold: float) -> dict[str | None, EventTracker]:
        """Return an `EventTracker` for each source name. `hold` is as for `events`."""
        return {
            name: EventTracker(hold if source.hold is None else source.hold)
            for name, source in self.sources.items()
        }

    def close(self) -> None:
        """Close every source. Any thread or signal handler may call it, any number of times."""
        self._closed = True
        # If a read is in progress, as in a signal handler, the reader closes the sources after it.
        if self._read_lock.acquire(timeout=2 * POLL_INTERVAL_SECONDS):
            try:
                self._finalizer()
            finally:
                self._read_lock.release()

    def __enter__(self) -> "Self":
        self._in_context = True
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _read_update(self) -> ClassifiedFrame | Status | None:
        """Return the next update, or None at the end of the stream."""
        try:
            while self._open_sources and not self._closed:
                if not self._pending:
                    with self._read_lock:
                        batch = [] if self._closed else self._batcher.collect_batch()
                    if self._closed:
                        break
                    if not batch:
                        self._open_sources.rotate()
                        return self._open_sources[0].status
                    self._classify_batch(batch)
                if (update := self._deliver_update(*self._pending.popleft())) is not None:
                    return update
            if self._first_error and not self._closed:
                raise self._first_error
        except BaseException:
            self.close()
            raise
        self.close()
        return None

    def _classify_batch(self, batch: list[tuple[SourceState, SourceUpdate]]) -> None:
        frames, reusable = [], {}
        for index, (source, item) in enumerate(batch):
            if isinstance(item, PreparedFrame) and not item.error:
                if (result := source.find_reusable_result(item)) is None:
                    frames.append(item.frame)
                else:
                    reusable[index] = result
        classifier = self._classifier
        results = iter(classifier.batch(frames) if frames[1:] else map(classifier, frames))
        for index, (source, item) in enumerate(batch):
            result = reusable.get(index)
            if isinstance(item, PreparedFrame):
                if item.error:
                    result = Result.from_error(item.error, self._threshold)
                result = next(results) if result is None else result
                result = source.complete_result(item, result, index in reusable)
            self._pending.append((source, item, result))

    def _deliver_update(
        self, source: SourceState, item: SourceUpdate, result: Result | None
    ) -> ClassifiedFrame | Status | None:
        if isinstance(item, PreparedFrame):
            assert result is not None
            source.latency = max(0, time.time() - item.arrival_time)
            return item.frame, result
        if isinstance(item, Status):
            self._report_status(source, item)
            if item.connected:
                log.info("reconnected to %s", escape_control_characters(source.name))
            elif self._reconnect:
                _log_warning(f"lost {source.name}: {item.reason}; reconnecting")
            else:
                self._end_source(source, SourceError(f"lost {source.name}: {item.reason}"))
                return item if self._open_sources else None
            return item
        if isinstance(item, EndOfStream):
            self._open_sources.remove(source)
            return None
        if not isinstance(item, Exception):  # such as KeyboardInterrupt
            raise item
        self._end_source(source, item)
        if len(self.sources) == 1:
            return None
        reason = str(item) if isinstance(item, Error) else repr(item)
        self._report_status(source, Status(False, time.time(), reason, source.name))
        return source.status

    def _report_status(self, source: SourceState, status: Status) -> None:
        source.set_status(status)
        if self._on_status:
            self._on_status(status)

    def _end_source(self, source: SourceState, error: Exception) -> None:
        """The other sources continue, and the first error is raised after the last of them."""
        self._open_sources.remove(source)
        self._first_error = self._first_error or error
        if len(self.sources) > 1:
            _log_warning(f"{source.name} has stopped: {error}")


class Stream(StreamGroup):
    """A `StreamGroup` of one source. `Recognizer.stream` creates it."""

    @property
    def connected(self) -> bool:
        return self._source.connected and not self._closed

    @property
    def name(self) -> str:
        """The source, with passwords and query values masked."""
        return self._source.name

    @property
    def live(self) -> bool:
        return self._source.live

    @property
    def fps(self) -> float | None:
        """The frame rate that the source states, if it does."""
        return self._source.fps

    @property
    def _source(self) -> SourceState:
        return next(iter(self.sources.values()))


def list_sources(sources: Sources) -> NamedSources:
    """Convert the `sources` argument of `open_streams`."""
    pairs: Iterable[tuple[str | None, Any]]
    if isinstance(sources, Mapping):
        pairs = sources.items()
    elif isinstance(sources, str | bytes | os.PathLike) or not isinstance(sources, Iterable):
        raise InputError(
            f"sources must be a dict or a list of sources; got {type(sources).__name__}. For one "
            "source, use stream()"
        )
    else:
        pairs = ((None, source) for source in sources)
    return [(name, s if isinstance(s, SourceConfig) else SourceConfig(s)) for name, s in pairs]


def validate_sources(sources: NamedSources) -> None:
    if not 1 <= len(sources) <= MAX_SOURCE_COUNT:
        raise SettingError(f"there must be 1 to {MAX_SOURCE_COUNT} sources; got {len(sources)}")
    for name, count in Counter(name for name, _ in sources if name is not None).items():
        if not (isinstance(name, str) and 1 <= len(name) <= MAX_NAME_LENGTH):
            raise SettingError(
                f"a source name must be a string of 1 to {MAX_NAME_LENGTH} characters; got {name!r}"
            )
        if count > 1:
            raise SettingError(f"duplicate source name {name!r}: give each source its own")


def _warm_up_classifier(classifier: BatchClassifier, batch_size: int) -> None:
    """An engine's first call is slow, and would make the first result stale."""
    classifier.regions(np.zeros((64, 64, 3), np.uint8), [(0, 0, 64, 64)] * batch_size)


def _log_warning(message: str) -> None:
    log.warning("%s", escape_control_characters(message))
