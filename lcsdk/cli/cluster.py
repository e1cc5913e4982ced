"""`lcsdk cluster`: copies similar images into subdirectories, to be named and trained on."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import click
import numpy as np

from lcsdk.backends.base import Settings
from lcsdk.cli import options
from lcsdk.errors import InputError, SettingError
from lcsdk.models.backbones import DEFAULT_BACKBONE, load_backbone
from lcsdk.models.class_names import fold_name
from lcsdk.storage.filesystem import expand_path, get_cache_directory, replace_atomically
from lcsdk.terminal import escape_control_characters
from lcsdk.training.dataset import MIN_CLASS_IMAGE_COUNT, Listing, resolve_directory
from lcsdk.training.embedding import Embedder
from lcsdk.training.grouping import cluster_embeddings

log = logging.getLogger("lcsdk")

_COPY_THREAD_COUNT = 8  # each copy waits for fsync


@click.command()
@click.argument("images")
@click.option("-o", "--output", required=True, metavar="DIR", help="A new or empty directory.")
@click.option(
    "--model",
    default=DEFAULT_BACKBONE,
    show_default=True,
    help="The bundle or backbone whose embeddings are compared.",
)
@click.option("--groups", type=click.IntRange(1), help="By default, the count that fits best.")
@options.preprocess_option
@options.threads_option
@options.cache_directory_option
@options.json_option
def cluster(
    images: str,
    output: str,
    model: str,
    groups: int | None,
    preprocess: str | None,
    threads: int | None,
    cache_dir: str | None,
    as_json: bool,
) -> None:
    """Copy similar images into subdirectories, to be named and trained on.

    IMAGES is a directory, such as that of `lcsdk watch --keep-unknown`.
    """
    output_directory = expand_path(output)
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise SettingError(f"{output} exists and is not an empty directory: choose another")
    listing = Listing([])
    listing.add_directory(resolve_directory(images, "IMAGES"), 0)
    # Each file's target is its index, which identifies it after the unreadable ones are dropped.
    files = [file._replace(target=index) for index, file in enumerate(listing.files)]
    settings = Settings(get_cache_directory(cache_dir), threads=threads)
    backbone = load_backbone(model, settings.cache_directory, preprocess)
    with closing(Embedder(backbone, settings)) as embedder:
        embedded, errors = embedder.embed_files(files)
    for reason in listing.skipped + errors:
        log.warning("skipped: %s", escape_control_characters(reason))
    if not len(embedded.names):
        raise InputError(f"there are no readable images in {images}")

    indices = cluster_embeddings(embedded.embeddings.astype(np.float32), groups)
    for index in range(indices.max() + 1):
        directory = output_directory / f"group-{index + 1:02}"
        paths = [files[row].path for row in embedded.targets[indices == index]]
        _copy_files(paths, directory)
        record = {"directory": str(directory), "images": list(map(str, paths))}
        row = escape_control_characters(f"{len(paths):>6}  {directory}")
        print(json.dumps(record) if as_json else row)
    log.info(
        "Rename each directory to its class, merge or delete those with fewer than %d images, and "
        "give %s to `lcsdk train --model`",
        MIN_CLASS_IMAGE_COUNT,
        output,
    )


def _copy_files(paths: Sequence[Path], directory: Path) -> None:
    def copy_file(path: Path, name: str) -> None:
        with replace_atomically(directory / name) as temporary_path:
            shutil.copyfile(path, temporary_path)

    with ThreadPoolExecutor(_COPY_THREAD_COUNT) as pool:
        list(pool.map(copy_file, paths, _generate_unique_names(paths)))


def _generate_unique_names(paths: Sequence[Path]) -> Iterator[str]:
    """Number the files that share a name, as a file system that ignores letter case sees it."""
    last_numbers: dict[str, int] = {}
    for path in paths:
        name, key = path.name, fold_name(path.name)
        while fold_name(name) in last_numbers:
            last_numbers[key] += 1
            name = f"{path.stem}-{last_numbers[key]}{path.suffix}"
        last_numbers[fold_name(name)] = 0
        yield name
