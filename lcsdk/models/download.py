"""Downloads files from the Hugging Face Hub, with telemetry disabled."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lcsdk.errors import ModelError

log = logging.getLogger("lcsdk")

# Users of a slow mirror set the client's timeouts to years, which overflows epoll's 32-bit count of
# milliseconds when httpcore2 connects.
_MAX_TIMEOUT_SECONDS = (2**31 - 1) // 1000


class WeightsSource(NamedTuple):
    repository: str
    revision: str
    filename: str
    sha256: str
    local_name: str
    """The file name of a copy that the user saves in the cache directory."""


@contextmanager
def fetch_weights(weights: WeightsSource, cache: Path) -> Iterator[Path]:
    """Yield the verified file: the user's copy in `cache`, or a temporary download."""
    if (local_path := cache / weights.local_name).is_file():
        yield _verify_checksum(local_path, weights)
        return
    repository, revision, filename = weights[:3]
    with create_temporary_directory(cache) as directory:
        try:
            # `token=False`: the repository is public, so send no credentials.
            path = download_repository_file(repository, revision, filename, Path(directory), False)
        except ModelError as error:
            raise ModelError(
                f"{error}. To supply it yourself, save https://huggingface.co/{repository}/resolve/"
                f"{revision}/{filename} as {local_path}, or in another directory given as "
                "cache_dir= (--cache-dir)"
            ) from None
        yield _verify_checksum(path, weights)


def create_temporary_directory(cache: Path) -> "tempfile.TemporaryDirectory[str]":
    """Create it in `cache` if that is writable: an edge device's /tmp is often a small RAM disk."""
    try:
        return tempfile.TemporaryDirectory(prefix=".download-", dir=cache)
    except OSError:
        return tempfile.TemporaryDirectory(prefix="lcsdk-")


def list_repository_files(repository: str, revision: str) -> tuple[str, dict[str, int]]:
    """Return the commit that `revision` denotes, and each file's size in bytes (0 if unknown)."""
    client = _import_hub_client()
    try:
        info = client.model_info(repository, revision=revision, files_metadata=True, timeout=30)
    except Exception as error:  # from the client or its HTTP library
        advice = (
            "Check the name and revision; a private or gated repository requires HF_TOKEN"
            if _get_status(error) in (401, 403, 404)
            else "It is not cached yet: connect once, or give a local directory with its files"
        )
        raise ModelError(
            f"cannot download huggingface.co/{repository} ({_describe_error(error)}). {advice}"
        ) from None
    return info.sha or revision, {file.rfilename: file.size or 0 for file in info.siblings or ()}


def download_repository_file(
    repository: str, revision: str, filename: str, directory: Path, token: bool | None = None
) -> Path:
    """Download into `directory`. With `token=None`, send the user's token if there is one."""
    client = _import_hub_client()
    log.info("downloading %s from huggingface.co/%s", filename, repository)
    try:
        return Path(
            client.hf_hub_download(
                repository, filename, revision=revision, local_dir=directory, token=token
            )
        )
    except Exception as error:  # from the client, its HTTP library or the file system
        raise ModelError(f"cannot download {filename} ({_describe_error(error)})") from None


def _import_hub_client() -> Any:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # read once, at import
    import huggingface_hub
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True  # in case the application imported it first
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    return huggingface_hub


def _get_status(error: BaseException) -> int | None:
    responses = (getattr(source, "response", None) for source in (error, error.__cause__))
    return next((response.status_code for response in responses if response is not None), None)


def _describe_error(error: Exception) -> str:
    """Omits the error's message, which can contain a proxy's or a mirror's password."""
    cause, status = error.__cause__ or error, _get_status(error)
    return getattr(cause, "strerror", None) or (
        f"HTTP {status}" if status else type(cause).__name__
    )


def compute_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _verify_checksum(path: Path, weights: WeightsSource) -> Path:
    if (digest := compute_sha256(path)) != weights.sha256:
        raise ModelError(
            f"{path} is not the published {weights.filename}: its SHA-256 is {digest}, expected "
            f"{weights.sha256}. Download it again"
        )
    return path
