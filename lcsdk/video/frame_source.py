"""The `FrameSource` protocol and the values that it returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from lcsdk.images.frame import Frame


class EndOfStream(Exception):
    """Raised by `FrameSource.read` after the last frame."""


class TimestampedFrame(NamedTuple):
    frame: Frame
    """The receiver owns its array."""
    frame_index: int
    time: float
    error: str | None = None
    """The reason that the frame cannot be classified. For an unreadable image, `frame` is empty."""


@dataclass(frozen=True, slots=True)
class Status:
    """The connection status of a source. Its truth value is `connected`."""

    connected: bool
    time: float
    """Unix time of the change."""
    reason: str | None = None
    source: str | None = None
    """The name of the source."""

    def __bool__(self) -> bool:
        return self.connected


def format_timeout_message(timeout: float) -> str:
    return f"no frame arrived within the timeout of {timeout:g} s"


class FrameSource(Protocol):
    name: str
    """The source for display, with its secrets masked."""
    live: bool
    fps: float | None

    def read(self, timeout: float) -> list[TimestampedFrame] | Status | None:
        """Return the next frames or status change, or None on timeout. Raise `EndOfStream`."""

    def close(self) -> None: ...
