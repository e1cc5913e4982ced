"""Encodes the overlay into a video file that is playable while it is being written."""

import itertools
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps

from lcsdk.errors import SettingError, StorageError
from lcsdk.storage.filesystem import StrPath, expand_path
from lcsdk.terminal import escape_control_characters
from lcsdk.video.redaction import redact_source

log = logging.getLogger("lcsdk")


class _Format(NamedTuple):
    muxer: str
    options: dict[str, str]
    codec: str = "mpeg4"
    pixel_format: str = "yuv420p"


# Each fragment or cluster of 0.2 s has its own index, so the file needs no trailer to be playable.
_FRAGMENTED = {"movflags": "empty_moov+default_base_moof", "frag_duration": "200000"}
_FORMATS = {
    ".mp4": _Format("mp4", _FRAGMENTED),
    ".mov": _Format("mov", _FRAGMENTED),
    ".mkv": _Format("matroska", {"cluster_time_limit": "200"}),
    ".avi": _Format("avi", {}, "mjpeg", "yuvj420p"),
}
# A constant quantizer, so that the bit rate follows the frame size.
_ENCODER_OPTIONS = {"qmin": "3", "qmax": "3"}
# Limits of MPEG-4.
_MAX_TIME_BASE_DENOMINATOR, _MAX_DIMENSION = 65535, 8191
# A longer interval between images, such as an outage, is omitted.
_MAX_GAP_SECONDS = 2


class AsyncVideoWriter:
    """Encodes in a thread. Creates the file at the first image, under a name that is not in use."""

    def __init__(self, path: StrPath) -> None:
        self._path = expand_path(path)
        if self._path.suffix.lower() not in _FORMATS:
            raise SettingError(
                f"cannot save {redact_source(os.fspath(path))}: its name must end in "
                f"{', '.join(_FORMATS)}"
            )
        self._executor = ThreadPoolExecutor(1, "lcsdk-encode")
        self._pending: Future[None] | None = None
        self._writer: _VideoWriter | None = None
        self._written_until: float | None = None

    def write(self, image: NDArray[np.uint8], fps: float, time: float | None = None) -> None:
        """Append the BGR `image` once or, given its `time`, as often as real-time playback needs.

        With a `time`, the image is skipped if the encoder is busy.
        """
        if self._pending:
            if time is not None and not self._pending.done():
                return
            self._pending.result()
        frame_count = 1 if time is None else self._count_due_frames(time, fps)
        self._pending = self._executor.submit(self._encode_image, image, fps, frame_count)

    def close(self) -> None:
        self._executor.shutdown()
        try:
            if self._pending:
                self._pending.result()
        except BaseException:
            if self._writer:
                with suppress(OSError, av.FFmpegError):  # the first error is the cause
                    self._writer.close()
            raise
        if self._writer:
            try:
                self._writer.close()
            except (OSError, av.FFmpegError) as error:
                raise self._convert_error(error) from error

    def _count_due_frames(self, time: float, fps: float) -> int:
        if self._written_until is None or abs(time - self._written_until) > _MAX_GAP_SECONDS:
            self._written_until = time - 1 / fps
        frame_count = max(0, round((time - self._written_until) * fps))
        self._written_until += frame_count / fps
        return frame_count

    def _encode_image(self, image: NDArray[np.uint8], fps: float, frame_count: int) -> None:
        try:
            if self._writer is None:
                height, width = image.shape[:2]
                if max(width, height) > _MAX_DIMENSION:
                    raise StorageError(
                        f"cannot write {self._path}: the frame size is {width} x {height}, and "
                        f"the limit is {_MAX_DIMENSION} pixels in each dimension"
                    )
                self._path = _create_unique_file(self._path)
                self._writer = _VideoWriter(self._path, width, height, fps)
                log.info("recording to %s", escape_control_characters(str(self._path)))
            self._writer.write_image(image, frame_count)
        except (OSError, av.FFmpegError) as error:
            raise self._convert_error(error) from error

    def _convert_error(self, error: "OSError | av.FFmpegError") -> StorageError:
        return StorageError(f"cannot write {self._path}: {error.strerror}")


class _VideoWriter:
    def __init__(self, path: Path, width: int, height: int, fps: float) -> None:
        muxer, options, codec, self._pixel_format = _FORMATS[path.suffix.lower()]
        self._path, self._size = path.absolute(), (width, height)
        self._container = av.open(
            str(self._path), "w", muxer, container_options={**options, "flush_packets": "1"}
        )
        rate = 1 / Fraction(1 / fps).limit_denominator(_MAX_TIME_BASE_DENOMINATOR)
        stream = self._container.add_stream(codec, rate, dict(_ENCODER_OPTIONS))
        assert isinstance(stream, av.VideoStream)
        self._stream = stream
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = width, height, self._pixel_format
        self._reformatter = VideoReformatter()
        self._timestamps = itertools.count()

    def write_image(self, image: NDArray[np.uint8], frame_count: int) -> None:
        if image.shape[1::-1] != self._size:
            image = np.asarray(ImageOps.pad(Image.fromarray(image), self._size))
        frame = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "bgr24")
        frame = self._reformatter.reformat(frame, format=self._pixel_format, threads=1)
        for frame.pts in itertools.islice(self._timestamps, frame_count):
            self._container.mux(self._stream.encode(frame))

    def close(self) -> None:
        with self._container:
            self._container.mux(self._stream.encode(None))
        with self._path.open("rb") as file:
            os.fsync(file.fileno())


def _create_unique_file(path: Path) -> Path:
    """Create `path` or, if it exists, the first of NAME-1, NAME-2, ... that does not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate, number = path, 0
    while True:
        with suppress(FileExistsError):
            candidate.touch(exist_ok=False)
            return candidate
        number += 1
        candidate = path.with_stem(f"{path.stem}-{number}")
