"""Checks whether an output may replace an existing file."""

import os
import re
import zipfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from lcsdk.errors import SettingError, StorageError
from lcsdk.storage.filesystem import StrPath, expand_path

OutputKind = Literal["bundle", "export", "report"]

_BUNDLE_MEMBERS = {"manifest.json", "manifest.sha256", "graph.onnx"}
_HEADER_BYTES = 1 << 16
_HEADER_PATTERNS = {
    # The first two fields of a serialized ModelProto: ir_version and producer_name.
    "export": rb"\x08.\x12\x05lcsdk",
    "report": rb"<!doctype html>.*?</h1>\s*<p[^<]*Made by lcsdk ",
}


def check_output(
    path: StrPath,
    kind: OutputKind | None,
    *,
    protected: Iterable[Path] = (),
    overwrite: bool = False,
) -> None:
    """Raise unless writing `path` is safe. Call it before the work starts; it writes nothing.

    A file in `protected` is never replaced, even with `overwrite`. `protected` is iterated only if
    `path` exists.

    Any other existing file is replaced only if its content shows it to be an earlier output of
    `kind`, if it is empty, or if `overwrite` is True. With `kind=None` no content qualifies. A
    caller that picks an unused name itself passes `overwrite=True`, to check only the inputs.

    Raises `SettingError` if data would be lost, and `StorageError` if `path` is not writable.
    """
    target = expand_path(path)
    _check_writable(target)
    if not target.is_file():
        return
    is_same_kind = kind is not None and has_kind(target, kind)
    for source in protected:
        with suppress(OSError, ValueError):  # not a local file
            if target.samefile(source):
                break
    else:
        if overwrite or is_same_kind or target.stat().st_size == 0:
            return
        description = f" and is not an lcsdk {kind}" if kind else ""
        raise SettingError(
            f"{path} exists{description}: choose another path, or replace it with --overwrite "
            "(overwrite=True)"
        )
    raise SettingError(f"writing {path} would destroy an input ({source}): choose another path")


def _check_writable(target: Path) -> None:
    if target.is_dir():
        raise SettingError(f"{target} is a directory: name a file to write")
    directory = next(parent for parent in target.resolve().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise StorageError(f"cannot write {target}: {directory} is not a writable directory")


def has_kind(path: Path, kind: OutputKind) -> bool:
    try:
        if kind == "bundle":
            with zipfile.ZipFile(path) as archive:
                return _BUNDLE_MEMBERS.issubset(archive.namelist())
        with path.open("rb") as file:
            return bool(re.match(_HEADER_PATTERNS[kind], file.read(_HEADER_BYTES), re.DOTALL))
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return False
