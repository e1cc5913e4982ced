"""`lcsdk evaluate`: metrics and charts for the user's model and image directories."""

import json
import logging
import sys
import textwrap
from pathlib import Path
from typing import Any

import click

from lcsdk.cli.options import add_recognizer_options, json_option
from lcsdk.cli.overwrite import check_command_output, check_output_directory, overwrite_option
from lcsdk.errors import SettingError
from lcsdk.recognizer import Recognizer
from lcsdk.terminal import escape_control_characters

log = logging.getLogger("lcsdk")

_COUNT = click.IntRange(0, 100_000)
_MODEL_OPTIONS = ("model", "labels", "preprocess", "output_name", "score", "threshold")


@click.command()
@click.option(
    "--known",
    required=True,
    metavar="DIR",
    help="Images of the model's classes; for Q1, in a subdirectory for each.",
)
@click.option("--unknown", required=True, metavar="DIR", help="Images of anything else.")
@click.option(
    "--train",
    metavar="DIR",
    help="Known images to fit OpenMax and the feature scores on. By default, half of --known.",
)
@click.option("--report", type=click.Path(dir_okay=False), help="Write a report as one HTML page.")
@click.option(
    "--false-reject",
    default=0.05,
    show_default=True,
    help="The fraction of known images rejected at which the methods are compared.",
)
@click.option(
    "--openmax-tail",
    type=click.IntRange(3, 1000),
    default=20,
    show_default=True,
    metavar="N",
    help="How many of each class's farthest images OpenMax models.",
)
@click.option("--fooling", type=_COUNT, default=0, metavar="N", help="Generate N from noise.")
@click.option(
    "--adversarial", type=_COUNT, default=0, metavar="N", help="Generate N from known images."
)
@click.option(
    "--save-images",
    type=click.Path(file_okay=False),
    help="Output directory for the fooling and adversarial images.",
)
@click.option("--detections", metavar="FILE", help="Compare an object detector's results too.")
@click.option("--seed", type=click.IntRange(0), default=0, metavar="N", help="Random seed.")
@overwrite_option
@add_recognizer_options
@json_option
def evaluate(
    known: str,
    unknown: str,
    train: str | None,
    report: str | None,
    false_reject: float,
    openmax_tail: int,
    fooling: int,
    adversarial: int,
    save_images: str | None,
    detections: str | None,
    seed: int,
    overwrite: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Measure how well known and unknown images are separated.

    First with the model's own score and threshold, then with every score beside OpenMax.
    --fooling and --adversarial need PyTorch.
    """
    # Imported here so that `lcsdk --help` starts quickly.
    from lcsdk.evaluation.study import run_study
    from lcsdk.evaluation.tables import build_all_tables

    if save_images and not (fooling or adversarial):
        raise SettingError("--save-images needs --fooling or --adversarial")
    inputs = known, unknown, train, options["labels"], detections
    if save_images:
        for group in "fooling", "adversarial":
            check_output_directory(Path(save_images, group), inputs)
    if report:
        check_command_output(
            report, "report", model=options["model"], inputs=inputs, overwrite=overwrite
        )
    with Recognizer(**options) as recognizer:
        study = run_study(
            recognizer,
            known,
            unknown,
            train=train,
            false_reject=false_reject,
            openmax_tail=openmax_tail,
            fooling=fooling,
            adversarial=adversarial,
            save_images=save_images,
            detections=detections,
            seed=seed,
            model_options={
                name: str(options[name]) for name in _MODEL_OPTIONS if options[name] is not None
            },
        )
    for message in *study.failures.values(), *study.notes:
        log.warning("%s", escape_control_characters(message))
    if as_json:
        print(json.dumps(study.as_json(), allow_nan=False))
    else:
        print(escape_control_characters(study.verdict))
        for table in build_all_tables(study):
            print(
                "", table.title, textwrap.fill(table.note, 100), "", *table.format_lines(), sep="\n"
            )
    if report:
        from lcsdk.evaluation.report import write_report  # imports matplotlib

        write_report(study, report, overwrite=overwrite)
        log.info("wrote %s", escape_control_characters(report))
    sys.exit(1 if study.failures else 0)
