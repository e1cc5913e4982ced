"""Debounces per-frame decisions into events."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk.errors import SettingError
from lcsdk.result import DriftCause, Result
from lcsdk.video.frame_source import Status

DEFAULT_HOLD_SECONDS = 0.5

EventKind = Literal["known", "unknown", "background", "fault", "drift"]

_MIN_FRAME_COUNT = 3
# A mismatching frame cancels this many matching frames, so a label needs over 3 frames in 4.
_MISMATCH_PENALTY = 3
# Emit "unknown" if no label is stable and the current label is absent for this multiple of `hold`.
_UNSTABLE_TIMEOUT_HOLDS = 4


@dataclass(frozen=True, slots=True)
class Event:
    """A stable change of a source's decision, a fault or a drift alarm."""

    kind: EventKind
    time: float
    """The start of the change, on the clock of `Result.time`."""
    label: str | None = None
    """The class, if `kind` is "known"."""
    reason: str | None = None
    """The message, if `kind` is "fault" or "drift"."""
    result: Result | None = None
    """The result of the frame that triggered the event. For an outage, it and `image` are None."""
    image: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)
    source: str | None = None
    """The name of the source."""

    @property
    def cause(self) -> DriftCause | None:
        """What has changed, if `kind` is "drift"."""
        return None if self.result is None or self.result.drift is None else self.result.drift.cause

    def to_dict(self) -> dict[str, Any]:
        """Return the event as JSON values, with the keys of `lcsdk watch --events --json`."""
        record: dict[str, Any] = {"source": self.source, "event": self.kind, "time": self.time}
        record |= {"known": self.kind == "known", "label": self.label}
        if self.result is not None:
            record["frame"] = self.result.frame
            if math.isfinite(self.result.score):
                record["score"] = self.result.score
        if self.kind == "drift":
            record |= {"cause": self.cause, "message": self.reason}
        elif self.reason is not None:
            record["error"] = self.reason
        return record


class _Evidence(NamedTuple):
    """The evidence for one decision. It accumulates time, because the scales of scores differ."""

    start_time: float
    fraction: float
    """The fraction of the evidence that an event requires."""


class EventTracker:
    """Debounces the results of one source into events.

    Args:
        hold: Seconds that a decision must last to become an event.

    Raises:
        SettingError: `hold` is negative or not finite.
    """

    def __init__(self, hold: float = DEFAULT_HOLD_SECONDS) -> None:
        if not 0 <= hold < math.inf:
            raise SettingError(f"hold must be a finite number of seconds, 0 or more; got {hold!r}")
        self._hold = hold
        self._state: tuple[str, str | None] | None = None
        self._evidence: dict[tuple[EventKind, str | None], _Evidence] = {}
        self._unstable: _Evidence | None = None
        self._last_time: float | None = None

    def update(self, update: tuple[NDArray[np.uint8] | None, Result] | Status) -> Event | None:
        """Process the source's next update.

        Args:
            update: A `(frame, result)` pair or a `Status`, as `Stream.updates` yields them.

        Returns:
            The event that this update triggers, or None.
        """
        if isinstance(update, Status):
            if update.connected:
                return None
            return self._emit_fault(
                Event("fault", update.time, None, update.reason, source=update.source)
            )
        image, result = update
        now = time.time() if result.time is None else result.time

        def create_event(kind: EventKind, start_time: float, reason: str | None = None) -> Event:
            label = result.label if kind == "known" else None
            return Event(kind, start_time, label, reason, result, image, result.source)

        if result.error is not None:
            return self._emit_fault(create_event("fault", now, result.error))
        if result.drift is not None:  # an event that this frame would trigger follows with the next
            return create_event("drift", now, result.drift.message)

        kind: EventKind = "background" if result.background else "unknown"
        decision = "known" if result.known else kind, result.label
        step = self._compute_step(now)
        start_time, fraction = self._evidence.pop(decision, _Evidence(now, 0))
        self._evidence = {
            other: _Evidence(evidence.start_time, evidence.fraction - _MISMATCH_PENALTY * step)
            for other, evidence in self._evidence.items()
            if evidence.fraction > _MISMATCH_PENALTY * step
        }
        self._evidence[decision] = _Evidence(start_time, min(1, fraction + step))
        if self._state == decision:
            self._unstable = None
            return None
        if fraction + step > 1 - 1e-6:
            return self._emit_if_changed(create_event(decision[0], start_time))
        start_time, fraction = self._unstable or _Evidence(now, 0)
        self._unstable = _Evidence(start_time, fraction + step)
        if fraction >= _UNSTABLE_TIMEOUT_HOLDS:
            return self._emit_if_changed(create_event("unknown", start_time))
        return None

    def _compute_step(self, now: float) -> float:
        """Return this frame's duration as a fraction of `hold`. The clock can jump either way."""
        elapsed = 0 if self._last_time is None else max(0, now - self._last_time)
        self._last_time = now
        return min(1 / _MIN_FRAME_COUNT, elapsed / self._hold if self._hold else 1)

    def _emit_fault(self, event: Event) -> Event | None:
        self._evidence, self._last_time = {}, None
        return self._emit_if_changed(event)

    def _emit_if_changed(self, event: Event) -> Event | None:
        previous_state, self._state = self._state, (event.kind, event.label or event.reason)
        self._unstable = None
        return None if previous_state == self._state else event
