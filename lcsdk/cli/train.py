"""`lcsdk train`: directories of images to a bundle."""

import json
import logging
from functools import partial
from typing import Any

import click

from lcsdk.backends.base import Settings
from lcsdk.backends.cpu.program_cache import add_int8_program
from lcsdk.cli import options
from lcsdk.cli.overwrite import check_command_output, overwrite_option
from lcsdk.models.backbones import BACKBONES, DEFAULT_BACKBONE
from lcsdk.models.bundle import save_bundle
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.training.workflow import DEFAULT_CONFIDENCE, DEFAULT_FALSE_REJECT, train_model

log = logging.getLogger("lcsdk")


@click.command()
@click.argument("images", required=False)
@click.option("-o", "--output", required=True, metavar="FILE", help="The .lcsdk bundle to write.")
@click.option("--unknown", metavar="DIR", help="Images of things that must be rejected.")
@click.option("--background", metavar="DIR", help="Images of the empty scene.")
@click.option("--model", metavar="FILE", help="A trained bundle to update.")
@click.option(
    "--remove-class",
    "remove_classes",
    metavar="NAME",
    multiple=True,
    help="Remove a class from --model. May be repeated.",
)
@click.option(
    "--backbone",
    metavar="NAME",
    help=f"{', '.join(BACKBONES)}, or another model.  [default: {DEFAULT_BACKBONE}]",
)
@click.option(
    "--false-reject",
    type=float,
    help="The largest fraction of known images that should be rejected.  "
    f"[default: that of --model, or {DEFAULT_FALSE_REJECT}]",
)
@click.option(
    "--confidence",
    type=float,
    help=f"That the fraction holds.  [default: that of --model, or {DEFAULT_CONFIDENCE}]",
)
@options.roi_option
@overwrite_option
@options.preprocess_option
@options.output_name_option
@options.threads_option
@options.cache_directory_option
@options.json_option
def train(
    output: str,
    overwrite: bool,
    threads: int | None,
    cache_dir: str | None,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Train a recognizer on your images, or update one.

    IMAGES has a subdirectory for each class, with 10 or more images.
    """
    inputs = [arguments[name] for name in ("images", "unknown", "background")]
    for source in arguments["model"], arguments["backbone"]:
        check_command_output(output, "bundle", model=source, inputs=inputs, overwrite=overwrite)
    settings = Settings(get_cache_directory(cache_dir), threads=threads)
    model, report = train_model(settings, **arguments)
    add_program = partial(add_int8_program, cache_directory=settings.cache_directory)
    save_bundle(model, output, overwrite=overwrite, add_program=add_program)
    print(json.dumps(report.to_dict()) if as_json else report)
    log.info("wrote %s: use it with --model or lcsdk.Recognizer", output)
