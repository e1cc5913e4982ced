"""The interface of the decoder process's readers, and the layout of a frame in shared memory."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lcsdk.errors import SourceError


class Plane(NamedTuple):
    data: memoryview
    """Contiguous rows of bytes, which may be padded."""
    shape: tuple[int, ...]


class FrameLayout(NamedTuple):
    """Describes the consecutive planes of one frame."""

    shapes: list[tuple[int, ...]]
    row_sizes: list[int]
    """In bytes, with padding."""
    pixels: str | None
    """None if the reader does not know the pixel format."""


class VideoReader(Protocol):
    """An open source. The constructor grabs the first frame, or raises `SourceError`."""

    live: bool
    fps: float
    frame_count: float
    """As the source states it; 0 or less if unknown."""

    def grab_frame(self) -> bool:
        """Advance to the next frame. Return False at the end of the source."""

    def get_timestamp(self) -> float:
        """Return the current frame's offset in seconds, or 0 if it has none."""

    def write_frame(self, buffer: memoryview) -> FrameLayout: ...

    def close(self) -> None: ...


def count_bytes(shapes: Sequence[Sequence[int]]) -> int:
    return sum(map(math.prod, shapes))


def write_planes(buffer: memoryview, planes: Sequence[Plane], pixels: str | None) -> FrameLayout:
    """Copy `planes`, with their padding, to the start of `buffer`."""
    if sum(plane.data.nbytes for plane in planes) > len(buffer):
        raise SourceError(
            f"its frames have the shape {planes[0].shape}; the limit is {len(buffer) >> 20} MiB"
        )
    offset = 0
    for plane in planes:
        buffer[offset : offset + plane.data.nbytes] = plane.data.cast("B")
        offset += plane.data.nbytes
    row_sizes = [plane.data.nbytes // plane.shape[0] for plane in planes]
    return FrameLayout([plane.shape for plane in planes], row_sizes, pixels)
