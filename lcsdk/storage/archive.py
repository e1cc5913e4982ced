"""Container format of bundles and cache entries: a ZIP of checksummed members and a manifest."""

import hashlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lcsdk.errors import ModelError
from lcsdk.storage.filesystem import StrPath, replace_atomically

MANIFEST_MEMBER = "manifest.json"
_MANIFEST_CHECKSUM_MEMBER = "manifest.sha256"
MAX_MANIFEST_BYTES = 64 << 20
MAX_MEMBER_BYTES = 2**31 - 1  # the largest graph that protobuf can parse
MAX_UNPACKED_BYTES = 2 * MAX_MEMBER_BYTES


class ArchiveWriter:
    def __init__(self) -> None:
        self._members: dict[str, bytes] = {}

    def add_member(self, name: str, data: bytes) -> None:
        self._members[name] = data

    def add_array(self, name: str, array: NDArray[Any], dtype: str = "<f4") -> None:
        self.add_member(name, array.astype(dtype).tobytes())

    def write(self, path: StrPath, manifest: Mapping[str, Any]) -> None:
        checksums = {name: compute_sha256(data) for name, data in self._members.items()}
        text = json.dumps({**manifest, "sha256": checksums}, indent=1, allow_nan=False).encode()
        members = {
            MANIFEST_MEMBER: text,
            _MANIFEST_CHECKSUM_MEMBER: compute_sha256(text).encode(),
            **self._members,
        }
        with (
            replace_atomically(path) as temporary_path,
            zipfile.ZipFile(temporary_path, "w") as archive,
        ):
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # no timestamp: reproducible output


class ArchiveReader:
    """Reads members into memory only, so member names are never used as file system paths."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.translate_errors(), zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise ValueError("its uncompressed size exceeds the limit of 4 GB")
            text = _read_entry(archive, MANIFEST_MEMBER, MAX_MANIFEST_BYTES)
            expected = _read_entry(archive, _MANIFEST_CHECKSUM_MEMBER, 64).decode(errors="replace")
            _verify_checksum(MANIFEST_MEMBER, text, expected)
            self.manifest: dict[str, Any] = dict(json.loads(text))

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert any exception from reading or validating the archive to a `ModelError`."""
        try:
            yield
        except ModelError:
            raise
        except (FileNotFoundError, PermissionError) as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        except Exception as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ModelError(f"{self.path} is truncated or corrupt: {reason}") from error

    def has_member(self, name: str) -> bool:
        return name in self.manifest["sha256"]

    def read_member(self, name: str) -> bytes:
        with self.translate_errors(), zipfile.ZipFile(self.path) as archive:
            data = _read_entry(archive, name, MAX_MEMBER_BYTES)
            _verify_checksum(name, data, self.manifest["sha256"][name])
        return data

    def read_array(self, name: str, *shape: int, dtype: str = "<f4") -> NDArray[Any]:
        with self.translate_errors():
            array = np.frombuffer(self.read_member(name), dtype).reshape(shape)
            if not np.isfinite(array).all():
                raise ValueError(f"{name} contains NaN or infinity")
        return array


def _read_entry(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    entry = archive.getinfo(name)
    if entry.file_size > limit:
        raise ValueError(f"{name} has {entry.file_size} bytes; the limit is {limit}")
    # Other methods decompress without bound before the declared size is checked.
    if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(
            f"{name} has ZIP method {entry.compress_type}; expected stored or deflated"
        )
    with archive.open(entry) as member:
        return member.read(entry.file_size)


def _verify_checksum(name: str, data: bytes, expected: str) -> None:
    if (actual := compute_sha256(data)) != expected:
        raise ValueError(f"the SHA-256 of {name} is {actual}, expected {expected!r:.66}")


def compute_sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
