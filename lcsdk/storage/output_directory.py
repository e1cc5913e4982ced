"""Writes a set of files into a directory, without replacing what the user added or edited."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from lcsdk.errors import SettingError
from lcsdk.storage.archive import compute_sha256
from lcsdk.storage.filesystem import write_atomically
from lcsdk.storage.overwrite import check_output

CHECKSUM_FILE_NAME = "lcsdk.sha256"  # in the format of sha256sum


def write_directory(
    directory: Path,
    files: Mapping[str, bytes],
    *,
    protected: Iterable[Path] = (),
    overwrite: bool = False,
) -> None:
    """Write `files`, by relative path and in order, and a checksum file that lists them.

    Files of an earlier call that still match their checksums are replaced, or removed if they are
    not in `files`. Any other file is replaced only if `overwrite` is True, and a file in
    `protected` never. Every path is checked before the first write.
    """
    if directory.is_file():
        raise SettingError(f"{directory} is a file, but this format writes a directory")
    protected = list(protected)
    unchanged = _find_unchanged_files(directory)
    checksums = "".join(f"{compute_sha256(data)}  {name}\n" for name, data in files.items())
    contents = {directory / name: data for name, data in files.items()}
    contents[directory / CHECKSUM_FILE_NAME] = checksums.encode()
    obsolete = unchanged - contents.keys()
    for path in *contents, *obsolete:
        is_replaceable = overwrite or path in unchanged or path.name == CHECKSUM_FILE_NAME
        check_output(path, None, protected=protected, overwrite=is_replaceable)
    for path, data in contents.items():
        write_atomically(path, data)
    for path in obsolete:
        path.unlink()


def _find_unchanged_files(directory: Path) -> set[Path]:
    checksum_path = directory / CHECKSUM_FILE_NAME
    lines = checksum_path.read_text("utf-8", "replace") if checksum_path.is_file() else ""
    return {
        path
        for digest, _, name in (line.partition("  ") for line in lines.splitlines())
        if (path := directory / name).is_file()
        and path.resolve().is_relative_to(directory.resolve())
        and compute_sha256(path.read_bytes()) == digest
    }
