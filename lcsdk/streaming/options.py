"""The options of a stream, and of each of its sources."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real

from lcsdk.errors import SettingError
from lcsdk.images.decoding import ImageLike
from lcsdk.images.regions import BoxLike
from lcsdk.storage.filesystem import StrPath

Source = int | StrPath | Iterable[ImageLike]


@dataclass(frozen=True)
class SourceConfig:
    """A source with options of its own, for `Recognizer.open_streams`."""

    source: Source
    roi: BoxLike | None = None
    """Replaces the `roi` of `open_streams`."""
    hold: float | None = None
    """Replaces the `hold` of `StreamGroup.events`."""

    def __repr__(self) -> str:  # `source` can contain a password
        return f"SourceConfig(..., roi={self.roi}, hold={self.hold})"


@dataclass(frozen=True)
class StreamOptions:
    """The arguments of `Recognizer.stream` that apply to every source."""

    timeout: float = 5
    reconnect: bool = True
    pixels: str | None = None
    roi: BoxLike | None = None
    reuse: bool | None = None
    freeze_timeout: float | None = None
    output_bgr: bool = True
    """If False, files and URLs are classified as YUV: use `read_frames`."""

    def __post_init__(self) -> None:
        timeout, freeze_timeout = self.timeout, self.freeze_timeout
        if not (isinstance(timeout, Real) and 0 < timeout < math.inf):
            raise SettingError(f"timeout must be a number of seconds above 0; got {timeout!r}")
        if freeze_timeout is not None and not (
            isinstance(freeze_timeout, Real) and freeze_timeout > 0
        ):
            raise SettingError(
                f"freeze_timeout must be seconds above 0, or inf; got {freeze_timeout!r}"
            )
