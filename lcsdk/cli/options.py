"""Options shared by the commands. Most are arguments of `Recognizer`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from lcsdk.images.preprocess import RECIPES
from lcsdk.models import zoo
from lcsdk.models.model import PRECISIONS
from lcsdk.scoring.decision import ALL_SCORES

Command = TypeVar("Command", bound=Callable[..., Any])

preprocess_option = click.option(
    "--preprocess",
    metavar="RECIPE",
    help=f"{', '.join(RECIPES)}, with any changes: imagenet,order=bgr,size=240x320.",
)
output_name_option = click.option("--output-name", metavar="NAME", help="The graph output to use.")
threads_option = click.option(
    "--threads", type=click.IntRange(1), help="By default, the cores, up to 8."
)
cache_directory_option = click.option(
    "--cache-dir", metavar="DIR", help="For downloaded models, built engines and embeddings."
)
_RECOGNIZER_OPTIONS = (
    click.option(
        "--model",
        default=zoo.DEFAULT_MODEL,
        show_default=True,
        help=f"{', '.join(zoo.MODEL_NAMES)}, an .onnx file, an .lcsdk bundle, "
        "hf:OWNER/NAME, timm:NAME or a Hugging Face model directory.",
    ),
    click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N."),
    click.option(
        "--precision",
        type=click.Choice(PRECISIONS, case_sensitive=False),
        help="By default, the fastest that is verified for the model and device.",
    ),
    click.option(
        "--score",
        type=click.Choice(ALL_SCORES, case_sensitive=False),
        help="By default, the model's.",
    ),
    click.option("--threshold", type=float, help="The lowest score that is known; needs --score."),
    click.option("--labels", metavar="FILE", help="Class names, as text, CSV or JSON."),
    preprocess_option,
    output_name_option,
    threads_option,
    cache_directory_option,
)


def add_recognizer_options(command: Command) -> Command:
    """Add the options that `command` forwards as `Recognizer(**options)`."""
    for option in reversed(_RECOGNIZER_OPTIONS):
        command = option(command)
    return command


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _parse_roi(_: click.Context, __: click.Parameter, texts: list[str]) -> tuple[float, ...] | None:
    if not texts:
        return None
    if len(texts) > 1:
        raise click.BadParameter(f"it was given {len(texts)} times, but takes one region")
    (text,) = texts
    try:
        x1, y1, x2, y2 = map(float, text.strip("()[] ").replace(",", " ").split())
    except ValueError:
        raise click.BadParameter("write four numbers of pixels, such as 100,50,420,370") from None
    if not (x1 < x2 and y1 < y2):
        raise click.BadParameter("it is empty: give two corners, with x1 < x2 and y1 < y2")
    return x1, y1, x2, y2


roi_option = click.option(
    "--roi",
    metavar="X1,Y1,X2,Y2",
    multiple=True,  # otherwise click silently uses the last occurrence
    callback=_parse_roi,
    help="Classify only this part of the frame. By default, the part stored in the bundle.",
)
