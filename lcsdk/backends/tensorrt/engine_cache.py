"""On-disk cache of engines, of the builder's timings, and of verification results."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from lcsdk.errors import ModelError
from lcsdk.models.model import Model
from lcsdk.storage import archive
from lcsdk.storage.artifact_cache import ArtifactCache

# Increment it when a change to the builder or to verification invalidates cached engines.
_FORMAT_VERSION = 2
_CONTENT = "content"


class Plan(NamedTuple):
    data: bytes
    checksum: str


class EngineCache:
    """For one model, precision, TensorRT and kind of GPU. Reads never modify it."""

    def __init__(self, cache_directory: Path, model: Model, precision: str, platform: str) -> None:
        ranges = sorted(model.ranges.items()) if precision == "int8" else None
        engine = _hash_key(platform, model.graph.digest, precision, ranges)
        self.directory = cache_directory / "tensorrt"
        self._artifacts = ArtifactCache(self.directory)
        # Concurrent builds would duplicate work and disturb each other's kernel timings.
        self.acquire_build_lock = self._artifacts.acquire_lock
        self.path = self.directory / f"{engine}.engine"
        self._timings_path = self.directory / f"{_hash_key(platform)}.timings"
        # Whether fp16 overflows depends on the recipe, and each score has a kernel of its own.
        rule = model.get_rule(precision)
        verification_key = _hash_key(str(model.preprocess), rule and rule.score)
        self._verification_path = self.directory / f"{engine}-{verification_key}.check"

    def read_plan(self) -> Plan | None:
        """Return the cached plan, or None. Raise `ModelError` if it is corrupt."""
        if not self.path.exists():
            return None
        reader = archive.ArchiveReader(self.path)
        return Plan(reader.read_member(_CONTENT), reader.manifest["sha256"][_CONTENT])

    def write_plan(self, data: bytes, timings: bytes) -> Plan:
        if self._write_entry(self.path, data, {}) and timings:
            self._write_entry(self._timings_path, timings, {})
        return Plan(data, hashlib.sha256(data).hexdigest())

    def read_timings(self) -> bytes:
        try:
            return archive.ArchiveReader(self._timings_path).read_member(_CONTENT)
        except ModelError:
            return b""  # timings only speed up a build

    def read_rejection_reason(self) -> str | None:
        """Return the reason that this precision was rejected, or None."""
        return self._read_verification().get("refusal")

    def has_passed(self, plan: Plan) -> bool:
        return self._read_verification().get("passed") == plan.checksum

    def record_verification(self, plan: Plan, rejection_reason: str | None) -> None:
        self._write_entry(
            self._verification_path,
            b"",
            {"refusal": rejection_reason} if rejection_reason else {"passed": plan.checksum},
        )

    def _write_entry(self, path: Path, content: bytes, manifest: dict[str, str]) -> bool:
        writer = archive.ArchiveWriter()
        writer.add_member(_CONTENT, content)
        return self._artifacts.write(path, writer, manifest)

    def _read_verification(self) -> dict[str, Any]:
        try:
            return archive.ArchiveReader(self._verification_path).manifest
        except ModelError:
            return {}  # the engine is verified again


def _hash_key(*parts: object) -> str:
    return hashlib.sha256(repr((_FORMAT_VERSION, parts)).encode()).hexdigest()[:24]
