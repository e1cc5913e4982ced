"""Lists the image files of a training run, and assigns them to classes."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lcsdk.errors import InputError, SettingError
from lcsdk.images.dataset import find_images, is_hidden
from lcsdk.images.decoding import is_path
from lcsdk.models.class_names import fold_name, format_names
from lcsdk.models.training_set import BACKGROUND, UNKNOWN, EmbeddedImages
from lcsdk.storage.filesystem import StrPath, expand_path

MIN_CLASS_IMAGE_COUNT = 10
MAX_CLASS_COUNT, MAX_IMAGE_COUNT = 1000, 100_000
ROLE_NAMES = {UNKNOWN: "unknown", BACKGROUND: "background"}


class ImageFile(NamedTuple):
    path: Path
    name: str
    """As in `EmbeddedImages.names`."""
    target: int


@dataclass
class Listing:
    """The files to add to a model, and its labels with theirs appended."""

    labels: list[str]
    files: list[ImageFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Why each file that is left out cannot be used."""
    notes: list[str] = field(default_factory=list)

    def add_directory(self, directory: Path, target: int) -> None:
        """Add every image below `directory`. Raises `InputError` past `MAX_IMAGE_COUNT`."""
        for path in find_images(directory, lambda _, error: self.skipped.append(str(error))):
            name = f"{directory.name}/{path.relative_to(directory).as_posix()}"
            self.files.append(ImageFile(path, name, target))
            if len(self.files) > MAX_IMAGE_COUNT:
                raise InputError(f"with {directory} there are over {MAX_IMAGE_COUNT} images")


def list_files(
    labels: Sequence[str],
    images: StrPath | None,
    unknown: StrPath | None,
    background: StrPath | None,
) -> Listing:
    """List the directories of `lcsdk.train`. A subdirectory named as one of `labels` extends it.

    Raises `InputError` for a directory that does not exist or has no images.
    """
    listing = Listing(list(labels))
    role_directories = []
    for target, source in (UNKNOWN, unknown), (BACKGROUND, background):
        if source is not None:
            directory, file_count = (
                resolve_directory(source, ROLE_NAMES[target]),
                len(listing.files),
            )
            listing.add_directory(directory, target)
            if len(listing.files) == file_count:
                raise InputError(f"{ROLE_NAMES[target]}: there are no images in {source}")
            role_directories.append(directory.resolve())
    if images is not None:
        _add_classes(listing, resolve_directory(images, "images"), role_directories)
    return listing


def resolve_directory(source: StrPath, parameter: str) -> Path:
    """Return the directory `source`. Raises `InputError`, naming `parameter`, if it is none."""
    if not is_path(source):
        raise InputError(f"{parameter} must be a directory's path; got {type(source).__name__}")
    if not (directory := expand_path(source)).is_dir():
        raise InputError(f"{parameter}: {source} is not a directory")
    return directory if directory.name not in ("", "..") else directory.resolve()


def _add_classes(listing: Listing, root: Path, role_directories: list[Path]) -> None:
    subdirectories = [
        path
        for path in sorted(root.iterdir())
        if path.is_dir() and not is_hidden(path.name) and path.resolve() not in role_directories
    ]
    if not subdirectories:
        raise InputError(
            f"{root} has no subdirectories. Put each class's images in one that is named after "
            f"it, such as {root / 'Apple'}"
        )
    indices = {fold_name(label): index for index, label in enumerate(listing.labels)}
    for directory in subdirectories:
        key = fold_name(directory.name)
        if key not in indices:
            indices[key] = len(listing.labels)
            listing.labels.append(unicodedata.normalize("NFC", directory.name))
        if key in ROLE_NAMES.values():
            listing.notes.append(f"{directory} is trained as a class. Did you mean --{key}?")
        listing.add_directory(directory, indices[key])
    # `find_images` yields a directory's own files first.
    for path in find_images(root, lambda *_: None):
        if path.parent != root:
            break
        listing.skipped.append(f"{path} is not in a class's subdirectory")


def remove_classes(
    labels: Sequence[str], images: EmbeddedImages, names: Iterable[str]
) -> tuple[list[str], EmbeddedImages]:
    """Return `labels` and `images` without the classes in `names`, with the rest renumbered.

    Raises `SettingError` if one of `names` is not a label.
    """
    keys, removed = [fold_name(label) for label in labels], set()
    for name in names:
        if fold_name(name) not in keys:
            raise SettingError(f"there is no class {name!r} to remove, only {format_names(labels)}")
        removed.add(keys.index(fold_name(name)))
    remaining = [index for index in range(len(labels)) if index not in removed]
    images = images.select_rows(~np.isin(images.targets, list(removed)))
    targets = np.where(
        images.targets < 0, images.targets, np.searchsorted(remaining, images.targets)
    )
    return [labels[index] for index in remaining], images._replace(targets=targets)


def check_counts(labels: Sequence[str], targets: Sequence[int], detail: str = "") -> None:
    """Raise `InputError` unless `targets` has enough images of each of `labels`, within the limits.

    `detail` is appended to the message.
    """
    if not 1 <= len(labels) <= MAX_CLASS_COUNT:
        raise InputError(f"a model has 1 to {MAX_CLASS_COUNT} classes; got {len(labels)}")
    if len(targets) > MAX_IMAGE_COUNT:
        raise InputError(f"a model holds at most {MAX_IMAGE_COUNT} images; got {len(targets)}")
    counts = Counter(targets)
    too_small = [
        f"{label!r} has {counts[index]}"
        for index, label in enumerate(labels)
        if counts[index] < MIN_CLASS_IMAGE_COUNT
    ]
    if too_small:
        raise InputError(
            f"each class needs at least {MIN_CLASS_IMAGE_COUNT} different images, but "
            f"{format_names(too_small)}{detail}"
        )


def remove_duplicates(labels: Sequence[str], images: EmbeddedImages) -> EmbeddedImages:
    """Return `images` with only the first of those that have the same pixels.

    Raises `InputError` if two of those have different targets.
    """
    _, first_rows, inverse = np.unique(images.digests, True, True, axis=0)
    originals = first_rows[inverse.ravel()]

    def describe_row(row: int) -> str:
        target = int(images.targets[row])
        return f"{images.names[row]} ({ROLE_NAMES.get(target) or labels[target]})"

    conflicts = [
        f"{describe_row(originals[row])} = {describe_row(row)}"
        for row in np.flatnonzero(images.targets != images.targets[originals]).tolist()
    ]
    if conflicts:
        raise InputError(f"the same image is in two classes: {format_names(conflicts)}")
    return images.select_rows(np.sort(first_rows))
