"""On-disk cache of artifacts that are slow to build: graphs, compiled programs and engines."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from lcsdk.errors import ModelError, StorageError
from lcsdk.storage.archive import ArchiveReader, ArchiveWriter

log = logging.getLogger("lcsdk")

Artifact = TypeVar("Artifact")
Deserializer = Callable[[ArchiveReader], Artifact]
# Adds the artifact's members to the writer and returns the manifest.
Serializer = Callable[[ArchiveWriter, Artifact], Mapping[str, Any]]


@dataclass(frozen=True)
class ArtifactCache:
    """A directory of checksummed archives. If it is not writable, every miss is rebuilt."""

    directory: Path
    max_bytes: int | None = None
    """Size limit of the entries that share a suffix. If None, reads never modify the cache."""

    def get_path(self, key: object, suffix: str) -> Path:
        """Return the entry's path. `repr(key)` must cover everything that affects the artifact."""
        return self.directory / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}{suffix}"

    def load_or_build(
        self,
        path: Path,
        build: Callable[[], Artifact],
        serialize: Serializer[Artifact],
        deserialize: Deserializer[Artifact],
    ) -> Artifact:
        """Return the entry at `path`. If it is missing or corrupt, build it under the lock."""
        with suppress(ModelError):
            return self.read(path, deserialize)
        with self.acquire_lock():
            try:
                return self.read(path, deserialize)  # another process may have built it
            except ModelError as error:
                with suppress(OSError):
                    if path.is_file():
                        log.warning("%s; rebuilding it", error)
            artifact = build()
            writer = ArchiveWriter()
            self.write(path, writer, serialize(writer, artifact))
        return artifact

    def read(self, path: Path, deserialize: Deserializer[Artifact]) -> Artifact:
        """Return the entry at `path`. Raise `ModelError` if it is missing or corrupt."""
        reader = ArchiveReader(path)
        if self.max_bytes is not None:
            with suppress(OSError):
                path.touch()  # the modification time orders the eviction
        with reader.translate_errors():
            return deserialize(reader)

    def write(self, path: Path, writer: ArchiveWriter, manifest: Mapping[str, Any]) -> bool:
        """Write the entry at `path` atomically. On failure, log a warning and return False."""
        try:
            writer.write(path, manifest)
        except StorageError as error:
            log.warning(
                "%s; it is not cached, so the next start will rebuild it. Set cache_dir= "
                "(--cache-dir, LCSDK_CACHE) to a writable directory",
                error,
            )
            return False
        if self.max_bytes is not None:
            with suppress(OSError):
                _evict_least_recently_used(path, self.max_bytes)
        return True

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Serialize the builds of all processes and threads in `directory`. Not reentrant."""
        import filelock  # slow to import, and not needed on a cache hit

        with ExitStack() as stack:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
                lock = filelock.FileLock(self.directory / ".lock")
                try:
                    stack.enter_context(lock.acquire(timeout=1))
                except filelock.Timeout:
                    log.warning("waiting for another build in %s", self.directory)
                    stack.enter_context(lock)
            except (OSError, NotImplementedError) as error:
                # Writes are atomic, so a missing lock only duplicates work.
                log.debug("cannot lock %s: %s", self.directory, error)
            yield


def _evict_least_recently_used(new_entry: Path, max_bytes: int) -> None:
    """Delete the oldest entries with the suffix of `new_entry`, but never `new_entry` itself."""
    paths = set(new_entry.parent.glob(f"[!.]*{new_entry.suffix}")) - {new_entry}
    total_bytes = new_entry.stat().st_size
    for path in sorted(paths, key=lambda path: -path.stat().st_mtime):
        total_bytes += path.stat().st_size
        if total_bytes > max_bytes:
            path.unlink()
