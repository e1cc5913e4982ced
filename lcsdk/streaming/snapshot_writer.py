"""Saves the frames of unknown events, as training data."""

import logging
import os
import re
import secrets
import time
from collections import defaultdict, deque
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from lcsdk.errors import StorageError
from lcsdk.images.frame import Frame
from lcsdk.images.snapshot import encode_snapshot
from lcsdk.images.statistics import Thumbnail, create_thumbnail
from lcsdk.result import Result
from lcsdk.storage.filesystem import StrPath, expand_path, write_atomically
from lcsdk.streaming.events import Event
from lcsdk.streaming.static_scene import is_same_scene

log = logging.getLogger("lcsdk")

DEFAULT_MAX_SNAPSHOTS, DEFAULT_QUOTA_MEGABYTES = 1000, 1000.0

_HISTORY_SIZE = 50  # snapshots per source that a new one is compared with
_DUPLICATE_TOLERANCE = 2
_METADATA_KEYS = ("source", "time", "frame", "score", "threshold", "closest")


class SnapshotWriter:
    """The limits apply to the directory, so restarts cannot fill a disk. Deletes no file."""

    def __init__(
        self,
        directory: StrPath,
        limit: int = DEFAULT_MAX_SNAPSHOTS,
        quota_megabytes: float = DEFAULT_QUOTA_MEGABYTES,
    ) -> None:
        self._directory, self._limit, self._quota = expand_path(directory), limit, quota_megabytes
        self._history: dict[str | None, deque[tuple[Path, Thumbnail]]] = defaultdict(
            lambda: deque(maxlen=_HISTORY_SIZE)
        )
        self._last_warning: str | None = None
        self.failed = False
        try:
            self._directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            message = f"cannot create the directory {directory}: {error.strerror}"
            raise StorageError(message) from error
        if not os.access(self._directory, os.W_OK):
            raise StorageError(f"cannot write in {directory}: permission denied")

    def save_snapshot(self, event: Event, frame: Frame) -> Path | None:
        """Save `frame` if `event` is unknown and no near-duplicate. A full disk is only logged."""
        if event.kind != "unknown" or event.result is None:
            return None
        thumbnail, history = create_thumbnail(frame), self._history[event.source]
        if any(
            is_same_scene(thumbnail, saved, _DUPLICATE_TOLERANCE) and path.exists()
            for path, saved in history
        ):
            return None
        sizes = self._list_file_sizes()
        if len(sizes) >= self._limit:
            self._log_warning_once(
                f"{self._directory} has reached its limit of {self._limit} frames"
            )
            return None
        jpeg = _encode_frame(frame, event.result)
        if sum(sizes) + len(jpeg) > self._quota * 1e6:
            self._log_warning_once(f"{self._directory} has reached its quota of {self._quota:g} MB")
            return None
        # The random part separates two processes that share a directory.
        source = re.sub(r"[^\w]+", "_", event.source or "")[-32:]
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{source}-{event.result.frame or 0:07}"
        path = self._directory / f"unknown-{name}-{secrets.token_hex(2)}.jpg"
        try:
            write_atomically(path, jpeg)
        except StorageError as error:
            self.failed = True
            self._log_warning_once(f"cannot write in {self._directory}: {error.__cause__}")
            return None
        history.append((path, thumbnail))
        self._last_warning = None
        return path

    def _list_file_sizes(self) -> list[int]:
        sizes = []
        for path in self._directory.glob("unknown-*.jpg"):
            with suppress(OSError):  # a user may be moving the files
                sizes.append(path.stat().st_size)
        return sizes

    def _log_warning_once(self, message: str) -> None:
        if message != self._last_warning:
            log.warning("%s; unknown frames are not being saved", message)
        self._last_warning = message


def _encode_frame(frame: Frame, result: Result) -> bytes:
    from lcsdk.video.arrays import convert_to_bgr  # importing PyAV is slow

    record = result.to_dict()
    metadata = {key: record[key] for key in _METADATA_KEYS}
    metadata["saved"] = datetime.now(timezone.utc).isoformat("T", "seconds")
    return encode_snapshot(convert_to_bgr(frame)[..., ::-1], frame.box, metadata)
