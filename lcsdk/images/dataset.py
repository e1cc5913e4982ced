"""Lists the images in a directory, with the class that each subdirectory names."""

import os
import re
import stat
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lcsdk.errors import ImageError, InputError
from lcsdk.storage.filesystem import StrPath

# With formats that cannot be decoded, so that their files are reported instead of skipped.
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".mpo", ".pbm", ".pgm", ".png"}
    | {".pnm", ".ppm", ".tif", ".tiff", ".webp"}
    | {".dcm", ".dds", ".exr", ".fits", ".hdr", ".heic", ".heif", ".hif", ".j2k", ".jp2", ".jxl"}
    | {".jxr", ".pam", ".pcx", ".pfm", ".psd", ".qoi", ".tga"}
    | {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw"}
)
# Never opened: data sets have an annotation file for each image, and MJPEG starts as JPEG does.
_NON_IMAGE_SUFFIXES = frozenset({".csv", ".json", ".mjpeg", ".mjpg", ".txt", ".xml", ".xmp"})
_IMAGE_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|P[1-6]\s+(#|\d+\s+\d)|II\*\0|MM\0\*"
    rb"|RIFF.{4}WEBP|.{4}ftyp(avi[fs]|hei[cx]|mif1|crx )|\xff\x0a|\0\0\0\x0c(JXL |jP  )|.{128}DICM",
    re.DOTALL,
)
_SIGNATURE_BYTES = 132
_SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "@eaDir", "$RECYCLE.BIN"})


def find_images(
    directory: StrPath, on_error: Callable[[Path, ImageError], None] | None = None
) -> Iterator[Path]:
    """Yield every image below `directory` in name order, except hidden files.

    An image is recognized by its suffix or else by its content. Links are followed, and each
    directory is read once. An entry that may be or hold an image but cannot be read, such as a
    dangling link, goes to `on_error`, or is raised if there is none.
    """

    def report_error(error: OSError) -> None:
        path = Path(error.filename)
        link = f" (a link to {path.readlink()})" if os.path.islink(path) else ""  # noqa: PTH114
        failure = ImageError(f"cannot read {path}{link}: {error.strerror}")
        if on_error is None:
            raise failure from error
        on_error(path, failure)

    visited = set()
    for parent, directory_names, file_names in os.walk(
        directory, onerror=report_error, followlinks=True
    ):
        if (real_path := os.path.realpath(parent)) in visited:
            directory_names.clear()
            continue
        visited.add(real_path)
        directory_names[:] = sorted(name for name in directory_names if not is_hidden(name))
        for name in sorted(file_names):
            path = Path(parent, name)
            try:
                is_image = not is_hidden(name) and _is_image(path)
            except OSError as error:
                error.filename = path  # a failed read() does not set it
                report_error(error)
            else:
                if is_image:
                    yield path


def _is_image(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in IMAGE_SUFFIXES:
        return not path.is_fifo()  # opening a pipe would block
    if suffix in _NON_IMAGE_SUFFIXES or not stat.S_ISREG(path.stat().st_mode):
        return False
    with path.open("rb") as file:
        return bool(_IMAGE_SIGNATURE.match(file.read(_SIGNATURE_BYTES)))


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _SYSTEM_DIRECTORIES


class DirectoryListing(NamedTuple):
    paths: list[Path]
    image_classes: list[int | None]
    """Each image's class index; None outside a subdirectory that names a class."""
    unmatched: list[str]
    """The subdirectories that name no class, and "." if images lie beside subdirectories."""
    failures: dict[Path, str]
    """The entries that could not be listed, such as dangling links, with the reasons."""

    @property
    def classes(self) -> list[int] | None:
        """Each image's class index, or None unless every image has one."""
        classes = [index for index in self.image_classes if index is not None]
        return classes if len(classes) == len(self.paths) else None


def read_image_directory(directory: StrPath, labels: Sequence[str]) -> DirectoryListing:
    """List the images below `directory`, with the class that each one's subdirectory names.

    A subdirectory is named by a label, in any letter case and with any punctuation, or by an index.
    """
    root = Path(directory)
    if not root.is_dir():
        raise InputError(f"{root} is not a directory of images")
    failures: dict[Path, str] = {}
    paths = list(find_images(root, lambda path, error: failures.update({path: str(error)})))
    if not paths:
        raise InputError("; ".join([f"there are no images in {root}", *[*failures.values()][:1]]))
    names = [parts[0] if parts[1:] else "." for parts in (p.relative_to(root).parts for p in paths)]
    subdirectories = sorted(set(names) - {"."})
    classes = _match_class_names(subdirectories, labels)
    unmatched = sorted(set(names) - set(classes)) if subdirectories else []
    return DirectoryListing(paths, [classes.get(name) for name in names], unmatched, failures)


def _match_class_names(names: list[str], labels: Sequence[str]) -> dict[str, int]:
    exact, normalized, synonyms = defaultdict(list), defaultdict(list), defaultdict(list)
    for index, label in enumerate(labels):
        exact[label].append(index)
        normalized[_normalize_name(label)].append(index)
        # Hub models list synonyms, as in "tench, Tinca tinca".
        synonyms[_normalize_name(label.partition(", ")[0])].append(index)
    normalized = synonyms | normalized
    matches = {name: exact.get(name) or normalized.get(_normalize_name(name), []) for name in names}
    by_label = {name: indices[0] for name, indices in matches.items() if len(indices) == 1}
    by_index = {name: int(name) for name in names if name.isdecimal() and int(name) < len(labels)}
    # Labels can be numbers too: indices take precedence only if they alone match every name.
    if len(by_label) < len(names) == len(by_index):
        return by_index
    return by_index | by_label


def _normalize_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold()) or name
