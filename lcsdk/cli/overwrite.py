"""The `--overwrite` option, and the check that a command's output replaces none of its inputs."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import click

from lcsdk.errors import SettingError
from lcsdk.images.dataset import find_images
from lcsdk.storage.filesystem import StrPath, expand_path
from lcsdk.storage.overwrite import OutputKind, check_output, has_kind

overwrite_option = click.option(
    "--overwrite",
    is_flag=True,
    help="Replace an existing file that this command did not write. Inputs are never replaced.",
)
_PIPELINE_PATH_PATTERN = r"""\b(?:location|uri)\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s!]+))"""


def check_command_output(
    path: StrPath,
    kind: OutputKind | None,
    *,
    model: StrPath | None = None,
    inputs: Iterable[StrPath | None] = (),
    overwrite: bool = False,
) -> None:
    """As `check_output`, with the command's inputs protected.

    The inputs are `model` with its external weights, and each of `inputs`: a file, a directory
    (every image below it), a file:// URL or a GStreamer pipeline. Links and `~` are resolved; None,
    zoo names and other URLs match nothing. The one exception is a bundle recalibrated in place:
    `kind` is "bundle" and `path` is `model`.
    """
    is_recalibration = kind == "bundle" and has_kind(expand_path(path), kind)
    protected = find_protected_files(None if is_recalibration else model, inputs)
    check_output(path, kind, protected=protected, overwrite=overwrite)


def find_protected_files(model: StrPath | None, inputs: Iterable[StrPath | None]) -> Iterator[Path]:
    """Yield the files of `model` and `inputs`, which are as for `check_command_output`."""
    yield from _find_input_files(inputs)
    if model is not None:
        yield from _find_model_files(expand_path(model))


def check_output_directory(path: StrPath, inputs: Iterable[StrPath | None]) -> None:
    """Raise `SettingError` if the directory `path`, whose files may be replaced, holds an input."""
    directory = expand_path(path).resolve()
    if not directory.is_dir():
        return
    for source in _find_input_files(inputs):
        if Path(os.path.realpath(source)).is_relative_to(directory):
            raise SettingError(f"{path} holds an input ({source}): choose another directory")


def _find_input_files(inputs: Iterable[StrPath | None]) -> Iterator[Path]:
    """Yield every path that one of `inputs` can denote."""
    names = [os.fspath(source) for source in inputs if source]
    names += [
        "".join(match) for name in names for match in re.findall(_PIPELINE_PATH_PATTERN, name)
    ]
    for name in names:
        if url := re.fullmatch(r"\s*file:(?://(?:localhost(?=/))?)?(.*?)\s*", name, re.IGNORECASE):
            yield expand_path(unquote(url[1]))
        for path in {Path(name), expand_path(name)}:
            yield path
            if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
                yield from find_images(path, on_error=lambda *_: None)


def _find_model_files(path: Path) -> list[Path]:
    from lcsdk.models import hub, hub_config  # needed only if the output exists

    if path.is_dir():
        path = hub.find_model_file(path)
    if not path.is_file() or has_kind(path, "bundle"):
        return [path]
    from lcsdk.graph.importer.reading import find_weight_files  # onnx is slow to import

    weight_files = [] if path.suffix == ".safetensors" else find_weight_files(path)
    return [path, *weight_files, *hub_config.find_config_files(path)]
