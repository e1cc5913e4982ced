"""Embeds image files on the CPU, through the cache."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lcsdk._version import __version__
from lcsdk.backends.base import Backend, Settings
from lcsdk.backends.selection import open_backend
from lcsdk.errors import ImageError, InputError
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import load_batches
from lcsdk.images.snapshot import load_example
from lcsdk.models.model import Model
from lcsdk.models.training_set import DIGEST_BYTES, EmbeddedImages
from lcsdk.terminal import show_progress
from lcsdk.training.dataset import ImageFile
from lcsdk.training.embedding_cache import EmbeddingCache

_READ_BLOCK_BYTES = 1 << 20


class Embedder:
    """Runs `backbone`, a model whose graph gives only features, with the cache of `settings`.

    The engine opens only if an embedding is not cached. Call `close` to free it.
    """

    def __init__(self, backbone: Model, settings: Settings, precision: str = "fp32") -> None:
        self._model = backbone
        self._settings = replace(settings, device="cpu", precision=precision)
        self._backend: Backend | None = None
        self._cache = EmbeddingCache(settings.cache_directory / "embeddings.sqlite")
        identity = __version__, backbone.graph.digest, backbone.preprocess, backbone.roi, precision
        self._key_prefix = repr(identity).encode()
        self._record_type = np.dtype(
            [
                ("embedding", "<f2", (backbone.graph.signature.feature_count,)),
                ("contrast", "<f4"),
                ("digest", "u1", (DIGEST_BYTES,)),
            ]
        )

    def embed_files(self, files: Sequence[ImageFile]) -> tuple[EmbeddedImages, list[str]]:
        """Return the usable `files`, embedded, and why each of the others cannot be used."""
        keys, errors = {}, {}
        for row, file in enumerate(show_progress(files, len(files), "reading")):
            try:
                keys[row] = self._hash_file(file.path)
            except OSError as error:
                errors[row] = f"cannot read {file.path}: {error.strerror}"
        values = self._cache.read_values(list(keys.values()))
        missing = [row for row, key in keys.items() if key not in values]
        paths = show_progress([files[row].path for row in missing], len(missing), "embedding")
        pending = iter(missing)
        for batch in load_batches(paths, self._load_frame, self._settings.thread_count):
            frames = {}
            for frame, row in zip(batch, pending, strict=False):
                if isinstance(frame, Frame):
                    frames[keys[row]] = frame
                else:
                    errors[row] = str(frame)
            values |= self._embed_and_cache(frames)
        self._cache.evict_oldest()

        rows = [row for row in keys if row not in errors]
        records = self._parse_records([values[keys[row]] for row in rows])
        is_finite = np.isfinite(records["embedding"]).all(axis=1)
        for row in np.array(rows, int)[~is_finite]:
            errors[row] = f"{files[row].path}: the backbone gives NaN or infinity"
        images = EmbeddedImages(
            np.array([files[row].name for row in rows], object),
            np.array([files[row].target for row in rows], np.int64),
            records["embedding"],
            records["contrast"],
            records["digest"],
        )
        return images.select_rows(is_finite), [errors[row] for row in sorted(errors)]

    def embed_arrays(self, arrays: NDArray[np.uint8]) -> NDArray[np.float16]:
        """Return the embeddings of whole RGB images, (N, height, width, 3)."""
        keys = [hashlib.sha256(self._key_prefix + array.tobytes()).digest() for array in arrays]
        values = self._cache.read_values(keys)
        pairs = zip(keys, arrays, strict=True)
        values |= self._embed_and_cache({k: Frame(a, "rgb") for k, a in pairs if k not in values})
        return self._parse_records([values[key] for key in keys])["embedding"]

    def close(self) -> None:
        """Free the engine."""
        if self._backend is not None:
            self._backend.close()

    def _hash_file(self, path: Path) -> bytes:
        digest = hashlib.sha256(self._key_prefix)
        with path.open("rb") as file:
            # Only as much as its size: a link to a device never ends.
            for _ in range(0, path.stat().st_size, _READ_BLOCK_BYTES):
                digest.update(file.read(_READ_BLOCK_BYTES))
        return digest.digest()

    def _load_frame(self, path: Path) -> Frame:
        try:
            return load_example(path, self._model.roi, self._model.min_decode_size)
        except ImageError:
            raise
        except InputError as error:
            raise ImageError(f"{path}: {error}") from None

    def _embed_and_cache(self, frames: dict[bytes, Frame]) -> dict[bytes, bytes]:
        if not frames:
            return {}
        self._backend = self._backend or open_backend(self._model, self._settings)
        outputs = self._backend.compute_outputs(list(frames.values()))
        records = np.empty(len(frames), self._record_type)
        records["embedding"], records["contrast"] = outputs.features, outputs.contrast
        records["digest"] = [
            list(hashlib.sha256(frame.array.tobytes()).digest()[:DIGEST_BYTES])
            for frame in frames.values()
        ]
        values = {key: record.tobytes() for key, record in zip(frames, records, strict=True)}
        self._cache.write_values(values)
        return values

    def _parse_records(self, values: list[bytes]) -> NDArray[Any]:
        return np.frombuffer(b"".join(values), self._record_type)
