"""Reads a video file or a URL with PyAV."""

import ssl
import sys
import time
from collections.abc import Iterator
from typing import Any

import av
import av.logging

from lcsdk.errors import SourceError
from lcsdk.video.conversion import FrameConverter
from lcsdk.video.reader import FrameLayout, write_planes

# Before version 19, PyAV rejects a file whose metadata is not UTF-8.
_OPEN_ARGUMENTS: dict[str, Any] = (
    {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
# FFmpeg renders text files with these decoders.
_TEXT_CODECS = ("ansi", "bintext", "xbin", "idf")
# A live source gets frame threads if decoding takes this fraction of an interval of this length.
_MAX_DECODER_LOAD, _LOAD_INTERVAL_SECONDS = 0.8, 2
# The frame count that FFmpeg writes to a pipe, where it cannot correct the header.
_UNKNOWN_AVI_LENGTH = 1 << 30


def enable_error_log() -> None:
    """Send FFmpeg's errors to stderr, which the parent process reads and masks."""
    av.logging.restore_default_callback()
    av.logging.set_libav_level(av.logging.ERROR)


class PyAvReader:
    def __init__(self, target: str, is_url: bool, output_bgr: bool) -> None:
        summary = "it serves no video" if is_url else "it is not a video, or it is corrupt"
        try:
            options = _get_url_options() if is_url else {}
            self._container = av.open(target, "r", container_options=options, **_OPEN_ARGUMENTS)
        except av.FFmpegError as error:
            raise SourceError(f"{summary}: {error.strerror}") from None
        try:
            stream = self._container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or not stream.codec_context:
                raise SourceError(f"{summary}: it has no video stream that FFmpeg can decode")
            self._stream, self._codec = stream, stream.codec_context
            self.fps = float(stream.average_rate or stream.guessed_rate or 0)
            duration = (self._container.duration or 0) / av.time_base
            self.frame_count: float = stream.frames or round(duration * self.fps)
            # A file on a web server has a length. An RTSP camera can state a false one.
            self.live = is_url and (self.frame_count <= 0 or target.startswith("rtsp"))
            # Each frame thread adds one frame of latency.
            self._codec.thread_type = "SLICE" if self.live else "AUTO"
            # The container's sample aspect ratio, where it has its own, overrides the frames'.
            ratio = stream.sample_aspect_ratio
            overrides = ratio and ratio != self._codec.sample_aspect_ratio
            self._converter = FrameConverter(output_bgr, float(ratio) if overrides else None)
            self._frames = self._decode_frames()
            if self._codec.name in _TEXT_CODECS or not self.grab_frame():
                raise SourceError(summary)
        except BaseException:
            self.close()
            raise

    def grab_frame(self) -> bool:
        try:
            self._frame = next(self._frames)
        except StopIteration:
            return False
        except av.FFmpegError as error:
            raise SourceError(error.strerror) from None
        return True

    def get_timestamp(self) -> float:
        if self._frame.pts is None or not self._stream.time_base:
            return 0
        return float((self._frame.pts - (self._stream.start_time or 0)) * self._stream.time_base)

    def write_frame(self, buffer: memoryview) -> FrameLayout:
        try:
            return write_planes(buffer, *self._converter.convert_frame(self._frame))
        except av.FFmpegError as error:
            name = self._frame.format.name
            raise SourceError(f"cannot convert its {name} frames: {error.strerror}") from None

    def close(self) -> None:
        self._container.close()

    def _read_packets(self) -> Iterator["av.Packet[Any]"]:
        """Demultiplex, and report the chunks that FFmpeg's AVI demuxer skips without a message.

        The header's frame count includes frames that the recorder dropped; the index does not.
        """
        is_avi = self._container.format.name == "avi"
        entry_count = len(self._stream.index_entries) if is_avi else 0
        packet_count = 0
        for packet in self._container.demux(self._stream):
            packet_count += packet.size > 0
            yield packet
        if packet_count < entry_count:
            print("chunks that the index lists are missing", file=sys.stderr)
        elif is_avi and entry_count < packet_count < self.frame_count < _UNKNOWN_AVI_LENGTH:
            print("the file ends before its index", file=sys.stderr)

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        monitors_load = self.live
        interval_start, decode_seconds = time.monotonic(), 0.0
        for packet in self._read_packets():
            start = time.monotonic()
            elapsed = start - interval_start
            if monitors_load and packet.is_keyframe and elapsed > _LOAD_INTERVAL_SECONDS:
                if decode_seconds > _MAX_DECODER_LOAD * elapsed:
                    monitors_load = False
                    yield from self._codec.decode(None)  # frames held for reordering
                    self._enable_frame_threads()
                interval_start, decode_seconds = start, 0.0
            if packet.is_corrupt:
                print("a packet is incomplete", file=sys.stderr)
            try:
                frames = self._codec.decode(packet)
            except av.FFmpegError as error:  # the following packets can still be valid
                print(error.strerror, file=sys.stderr)
                continue
            yield from frames
            decode_seconds += time.monotonic() - start

    def _enable_frame_threads(self) -> None:
        """Replace the codec context, because FFmpeg fixes the thread type when it opens one."""
        codec = av.CodecContext.create(self._codec.name, "r")
        assert isinstance(codec, av.VideoCodecContext)
        codec.extradata, codec.thread_type = self._codec.extradata, "AUTO"
        codec.width, codec.height = self._codec.width, self._codec.height
        self._codec = codec


def _get_url_options() -> dict[str, str]:
    # Without fpsprobesize, FFmpeg buffers seconds of a live source to estimate its frame rate.
    options = {"rtsp_flags": "prefer_tcp", "fpsprobesize": "0"}
    # The TLS library in PyAV's wheels looks for root certificates only at Red Hat's path.
    if ca_file := ssl.get_default_verify_paths().cafile:
        options["ca_file"] = ca_file
    return options
