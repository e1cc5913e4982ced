"""Cache directory resolution and atomic file writes."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lcsdk.errors import StorageError

StrPath = str | os.PathLike[str]


def get_cache_directory(cache_dir: StrPath | None = None) -> Path:
    """Return `cache_dir` if given, else LCSDK_CACHE, else the user's XDG cache directory."""
    if directory := cache_dir or os.environ.get("LCSDK_CACHE"):
        return Path(directory).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "lcsdk"


def expand_path(path: StrPath) -> Path:
    """Expand a leading `~`. A name such as `~old.onnx`, which is no user's home, is unchanged."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for that name)


@contextmanager
def replace_atomically(path: StrPath) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds.

    An existing file's mode is kept, and so are its owner and group where that is permitted.
    """
    target = expand_path(path).resolve()
    # Not tempfile: its owner-only mode would hide a cache from the service that reads it.
    temporary_path = target.with_name(f".lcsdk-{secrets.token_hex(8)}{target.suffix}")
    try:
        previous_status = target.stat() if target.exists() else None
        if previous_status and not stat.S_ISREG(previous_status.st_mode):
            raise StorageError(f"cannot write {path}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        if previous_status:
            temporary_path.touch(0o600, exist_ok=False)
        yield temporary_path
        with temporary_path.open("rb+") as file:
            if previous_status:
                _copy_permissions(previous_status, file.fileno())
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _copy_permissions(source: os.stat_result, descriptor: int) -> None:
    # Only root may change the owner, and FAT file systems reject all three calls.
    for owner, group in (-1, source.st_gid), (source.st_uid, -1):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(source.st_mode))


def write_atomically(path: StrPath, data: bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(data)
