"""Parses a `source` argument as a file, a camera, a URL or a GStreamer pipeline."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple
from urllib.parse import unquote, urlsplit

from lcsdk.errors import SourceError
from lcsdk.storage.filesystem import StrPath, expand_path
from lcsdk.video.redaction import redact_source

SourceKind = Literal["file", "camera", "url", "pipeline"]

_BGR_SINK = "videoconvert ! video/x-raw,format=BGR ! appsink sync=false max-buffers=2"
# nvvidconv has no three-byte output format, so the conversion to BGR runs on the CPU.
_CSI_PIPELINE = (
    "nvarguscamerasrc sensor-id={} ! video/x-raw(memory:NVMM),width=1280,height=720,framerate=30/1"
    f" ! nvvidconv ! video/x-raw,format=BGRx ! {_BGR_SINK}"
)


class SourceUri(NamedTuple):
    name: str
    """The source for display, with its secrets masked."""
    kind: SourceKind
    target: str | int
    """What the decoder opens, secrets included."""

    def __repr__(self) -> str:
        return f"SourceUri({self.name!r})"

    def create_error(self, reason: str) -> SourceError:
        return _create_open_error(self.name, reason)


def parse_source(source: int | StrPath) -> SourceUri:
    text = str(source) if isinstance(source, int) else os.fspath(source)
    if not isinstance(source, os.PathLike) and re.fullmatch(r"-?[0-9]+", text):
        if not 0 <= int(text) < 100:  # OpenCV reads the hundreds digit as a backend identifier
            raise _create_open_error(text, "a camera index must be from 0 to 99")
        _require_access(f"camera {text}", Path(f"/dev/video{int(text)}"))
        return SourceUri(text, "camera", int(text))
    if re.match(r"\s*[a-zA-Z][\w+.-]*://", text):
        return _parse_url(text.strip())
    if (
        "!" in text
        and not os.path.lexists(text)
        and re.match(r"\s*\w+(src\w*|bin\w*)\b|\s*\w+\s+[\w-]+=", text)
    ):
        pipeline = text if "appsink" in text else f"{text} ! {_BGR_SINK}"
        return SourceUri(redact_source(text), "pipeline", pipeline)
    # A mistyped URL is parsed as a path, with or without its scheme.
    return _parse_path(text, redact_source(f"x://{text}").removeprefix("x://"))


def _parse_url(url: str) -> SourceUri:
    name = redact_source(url)
    scheme, _, location = url.partition("://")
    scheme = scheme.lower()
    if scheme == "file":
        return _parse_path(unquote(location), unquote(redact_source(location)))
    if scheme == "csi":
        if not re.fullmatch(r"[0-9]+", location):
            raise _create_open_error(name, "a CSI camera must be csi://INDEX, such as csi://0")
        return SourceUri(name, "pipeline", _CSI_PIPELINE.format(location))
    try:
        _ = urlsplit(url).port
    except ValueError:
        # Not chained: the cause quotes the invalid port, which can be the password.
        raise _create_open_error(
            name,
            "its host or port is not valid. In a password, write / as %2F, ? as %3F, # as %23, "
            "[ as %5B and ] as %5D",
        ) from None
    return SourceUri(name, "url", f"{scheme}://{location}")


def _parse_path(text: str, masked_text: str) -> SourceUri:
    name = text if os.path.lexists(text) else masked_text
    path = expand_path(text)
    _require_access(name, path)
    if path.is_dir():
        raise _create_open_error(name, "it is a directory; for images, use lcsdk predict")
    if path.is_char_device():
        return SourceUri(name, "camera", str(path))
    if path.is_file() and path.stat().st_size == 0:
        raise _create_open_error(name, "the file is empty")
    # Absolute, or FFmpeg would read "12:30.mp4" as a protocol.
    return SourceUri(name, "file", str(path.absolute()))


def _require_access(name: str, path: Path) -> None:
    is_device = path.parts[:2] == ("/", "dev")
    try:
        path.stat()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        if is_device:
            cameras = ", ".join(sorted(map(str, Path("/dev").glob("video*")))) or "none"
            reason = f"{path}: {reason}. Available cameras: {cameras}"
        raise _create_open_error(name, reason) from None
    if not os.access(path, os.R_OK):
        hint = "; add this user to the group 'video'" if is_device else ""
        raise _create_open_error(name, f"permission denied{hint}")


def _create_open_error(name: str, reason: str) -> SourceError:
    return SourceError(f"cannot open {name}: {reason}")
