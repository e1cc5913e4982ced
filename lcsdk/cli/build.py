"""`lcsdk build`: builds and caches a model's engine ahead of time."""

import json
from typing import Any

import click

from lcsdk.backends.selection import select_build_device
from lcsdk.cli.options import add_recognizer_options, json_option
from lcsdk.errors import NotBuiltError, StorageError
from lcsdk.recognizer import Recognizer
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.terminal import escape_control_characters


@click.command()
@add_recognizer_options
@json_option
def build(as_json: bool, **options: Any) -> None:
    """Build, check and cache the model's engine, so that no later start waits for it.

    Copy the cache directory to identical devices, and open it there, read-only if you like, with
    Recognizer(..., cache_dir=DIRECTORY, build=False).
    """
    options["device"] = select_build_device(options["device"], options["precision"])
    with Recognizer(**options) as recognizer:
        build_info = {
            "model": recognizer.model.name,
            "device": recognizer.device,
            "precision": recognizer.precision,
            "cache": str(get_cache_directory(options["cache_dir"])),
        }
    options["precision"] = build_info["precision"]
    try:
        Recognizer(**options, build=False).close()  # as a later start will find it
    except NotBuiltError as error:
        raise StorageError(
            f"the engine was built, but {build_info['cache']} does not contain it: set a writable "
            "directory with --cache-dir"
        ) from error
    summary = "{model} is ready for {device} in {precision}, in {cache}".format(**build_info)
    print(json.dumps(build_info) if as_json else escape_control_characters(summary))
