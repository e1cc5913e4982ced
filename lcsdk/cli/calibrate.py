"""`lcsdk calibrate`: calibrate a model on a directory of images and write a bundle."""

import json
import logging
from typing import Any

import click

from lcsdk.cli.options import add_recognizer_options, json_option, roi_option
from lcsdk.cli.overwrite import check_command_output, overwrite_option
from lcsdk.errors import SettingError
from lcsdk.models.bundle import check_no_class_is_lost
from lcsdk.recognizer import Recognizer

log = logging.getLogger("lcsdk")


@click.command()
@click.option(
    "--known",
    required=True,
    metavar="DIR",
    help="Deployment images of the model's classes, ideally in one subdirectory per class.",
)
@click.option("--unknown", metavar="DIR", help="Images of other objects (optional).")
@click.option("-o", "--output", required=True, metavar="FILE", help="The .lcsdk bundle to write.")
@click.option(
    "--false-reject",
    default=0.05,
    show_default=True,
    help="The maximum fraction of known images that may be rejected as unknown.",
)
@click.option(
    "--confidence",
    default=0.95,
    show_default=True,
    help="The probability that --false-reject holds.",
)
@roi_option
@overwrite_option
@add_recognizer_options
@json_option
def calibrate(
    known: str,
    unknown: str | None,
    output: str,
    false_reject: float,
    confidence: float,
    roi: Any,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Choose a recipe, a score and a threshold, and write a bundle."""
    if options["threshold"] is not None:
        raise SettingError("calibrate measures the threshold: omit --threshold")
    inputs = known, unknown, options["labels"]
    check_command_output(
        output, "bundle", model=options["model"], inputs=inputs, overwrite=overwrite
    )
    with Recognizer(**options) as recognizer:
        if not overwrite:
            check_no_class_is_lost(recognizer.model, output)
        report = recognizer.calibrate(known, unknown, false_reject, confidence, roi=roi)
        recognizer.save(output, overwrite=overwrite)
    print(json.dumps(report.as_json()) if as_json else report)
    log.info("wrote %s: use it with --model or lcsdk.Recognizer", output)
