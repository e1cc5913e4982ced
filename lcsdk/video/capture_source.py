"""The `FrameSource` of a file, camera, URL or pipeline, with timeouts and reconnection."""

import math
import time
from pathlib import Path
from typing import Any

from lcsdk.errors import SettingError, SourceError
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import is_batch_full
from lcsdk.video.decoder import Decoder
from lcsdk.video.frame_source import EndOfStream, Status, TimestampedFrame, format_timeout_message
from lcsdk.video.reader import count_bytes
from lcsdk.video.source_uri import SourceUri

# Timeout for the decoder process to start. It does not count against the source's `timeout`.
_START_TIMEOUT_SECONDS = 60
# Added to `timeout` for the handshake and the first key frame.
_HANDSHAKE_SECONDS = 2
_RESTART_DELAY_SECONDS = 0.5
# Delay for the decoder to skip the frames that were buffered while it opened the source.
_CATCH_UP_SECONDS = 0.15
# A file's frames are batched unless they arrive slower than this, as from a camera through a pipe.
_BATCH_TIMEOUT_SECONDS = 0.005


class CaptureSource:
    def __init__(
        self,
        source_uri: SourceUri,
        timeout: float,
        pixels: str | None,
        output_bgr: bool,
        wait: bool,
    ) -> None:
        """Without `wait`, `read` completes the connection, and reports a failure as an outage."""
        if pixels not in (None, "bgr") and source_uri.kind != "pipeline":
            raise SettingError(
                f"pixels={pixels!r} is invalid: {source_uri.name} is decoded to BGR. Omit `pixels`"
            )
        self.name = source_uri.name
        self._source_uri, self._timeout, self._pixels = source_uri, timeout, pixels
        self._output_bgr = output_bgr
        # A regular file cannot have an outage, however slowly it decodes.
        if source_uri.kind == "file" and Path(str(source_uri.target)).is_file():
            self._timeout = math.inf
        self._next_index = self._first_index = 0
        self._last_timestamp = self._deadline = 0.0
        self._connected = self._is_request_pending = False
        self._decoder: Decoder | None = None
        self._has_opened = self._is_outage = False
        self._frame_count = 0
        self.live = source_uri.kind != "file"  # until the decoder has opened the source
        self.fps: float | None = None
        decoder = self._start_decoder(retry=False)
        if not wait:
            return
        try:
            while (message := self._receive_message(decoder, _START_TIMEOUT_SECONDS)) is None:
                pass
            if message["type"] != "opened":
                raise source_uri.create_error(message["reason"])
        except BaseException:
            self.close()
            raise
        self._handle_opened(message)

    def read(self, timeout: float) -> list[TimestampedFrame] | Status | None:
        if self._decoder is None:
            time.sleep(max(0, min(timeout, self._deadline - time.monotonic())))
            if time.monotonic() >= self._deadline:
                self._start_decoder(retry=True)
            return None
        decoder = self._decoder
        if self._connected and not self._is_request_pending:
            self._is_request_pending, self._deadline = True, time.monotonic() + self._timeout
            if self.live:
                decoder.request_frame()  # on demand, so that the reply is the latest frame
        message = self._receive_message(decoder, timeout)
        if message is None:
            return None
        if message["type"] == "opened":
            return self._handle_opened(message)
        if message["type"] == "frame":
            return self._collect_frames(decoder, message)
        if self.live:
            return self._disconnect(message.get("reason", "the stream ended"))
        if not self._has_opened:
            raise self._source_uri.create_error(message["reason"])
        raise self._create_end_exception(decoder, message)

    def close(self) -> None:
        decoder, self._decoder = self._decoder, None
        if decoder:
            decoder.close()

    def _handle_opened(self, message: dict[str, Any]) -> Status | None:
        if not self._has_opened:
            self.live, self._frame_count = message["live"], message["frame_count"]
            self.fps = message["fps"] if 0 < message["fps"] <= 1000 else None
        status = Status(True, time.time()) if self._is_outage else None
        self._connected, self._has_opened, self._is_outage = True, True, False
        return status

    def _start_decoder(self, retry: bool) -> Decoder:
        self._connected = self._is_request_pending = False
        self._first_index = self._next_index
        self._deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        try:
            self._decoder = Decoder(self._source_uri, retry, self._has_opened, self._output_bgr)
        except OSError as error:
            raise self._source_uri.create_error(f"cannot start its decoder: {error}") from error
        return self._decoder

    def _receive_message(self, decoder: Decoder, timeout: float) -> dict[str, Any] | None:
        """Return the decoder's next message, or a "failed" message once the deadline has passed."""
        message = decoder.receive_message(max(0, min(timeout, self._deadline - time.monotonic())))
        if message is None and time.monotonic() >= self._deadline:
            # Poll again, in case this process was suspended and the decoder was not.
            message = decoder.receive_message(0) or {
                "type": "failed",
                "reason": format_timeout_message(self._timeout),
            }
        if message and message["type"] == "started":
            self._deadline = time.monotonic() + self._timeout + _HANDSHAKE_SECONDS
            return None
        if message and message["type"] == "connected":
            # Converting the first HDR frame takes seconds, to build the tone mapping table.
            self._deadline = time.monotonic() + self._timeout + _START_TIMEOUT_SECONDS
            return None
        if message and message["type"] == "opened" and message["live"]:
            time.sleep(_CATCH_UP_SECONDS)
            decoder.clear_stderr()
        if message and message["type"] == "failed" and (stderr := decoder.read_stderr()):
            message["reason"] += f" ({stderr})"
        return message

    def _collect_frames(
        self, decoder: Decoder, message: dict[str, Any]
    ) -> list[TimestampedFrame] | Status | None:
        self._is_request_pending = False
        if self.live and time.monotonic() - message["arrived"] > self._timeout:
            # The source stalled while the application was busy.
            return self._disconnect(format_timeout_message(self._timeout))
        frames = [self._copy_frame(decoder, message)]
        frame_bytes = count_bytes(message["shapes"])
        while not self.live and not is_batch_full(len(frames), len(frames) * frame_bytes):
            if (next_message := decoder.receive_frame(_BATCH_TIMEOUT_SECONDS)) is None:
                break
            frames.append(self._copy_frame(decoder, next_message))
        return frames

    def _copy_frame(self, decoder: Decoder, message: dict[str, Any]) -> TimestampedFrame:
        planes, pixels = decoder.copy_planes(message), message["pixels"] or self._pixels
        if pixels is None and planes[0].shape[2:] != (3,):  # YUV is shaped like gray
            raise SourceError(
                f"{self.name} does not output BGR frames: put 'videoconvert ! "
                "video/x-raw,format=BGR' before its appsink or, in Python, pass `pixels`"
            )
        index, timestamp = self._first_index + message["index"], message["time"]
        if not self.live:
            decoder.request_frame()
            if timestamp <= self._last_timestamp:  # raw bitstreams have no timestamps
                timestamp = self._last_timestamp + 1 / (self.fps or 30) if index else 0.0
        self._next_index, self._last_timestamp = index + 1, timestamp
        return TimestampedFrame(
            Frame.wrap_array(tuple(planes) if planes[1:] else planes[0], pixels), index, timestamp
        )

    def _disconnect(self, reason: str) -> Status | None:
        status = None if self._is_outage else Status(False, time.time(), reason)
        self.close()
        self._connected, self._is_outage = False, True
        self._deadline = time.monotonic() + (0 if status is not None else _RESTART_DELAY_SECONDS)
        return status

    def _create_end_exception(self, decoder: Decoder, message: dict[str, Any]) -> Exception:
        read_count = self._next_index
        if message["type"] == "failed":
            return SourceError(f"{self.name} failed after {read_count} frames: {message['reason']}")
        # Require both conditions: `frame_count` can be an estimate, and FFmpeg also logs warnings
        # for valid files.
        if read_count < self._frame_count and (stderr := decoder.read_stderr()):
            return SourceError(
                f"{self.name} is truncated or corrupt: only {read_count} of its "
                f"{self._frame_count:.0f} frames could be read ({stderr})"
            )
        return EndOfStream()
