"""`lcsdk predict`: classify image files and directories."""

import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import click

from lcsdk.cli import output
from lcsdk.cli.options import add_recognizer_options, json_option
from lcsdk.errors import ImageError
from lcsdk.images.dataset import find_images
from lcsdk.images.samples import SAMPLES
from lcsdk.recognizer import Recognizer
from lcsdk.result import Result
from lcsdk.terminal import escape_control_characters, show_progress

log = logging.getLogger("lcsdk")


@click.command()
@click.argument("paths", nargs=-1)
@click.option("--ray", metavar="ADDRESS", help="Distribute the work over a Ray cluster, or 'auto'.")
@click.option("--top-k", type=click.IntRange(1), help="Also list this many classes, by logit.")
@add_recognizer_options
@json_option
def predict(
    paths: Sequence[str], ray: str | None, top_k: int | None, as_json: bool, **options: Any
) -> None:
    """Print each image's class, or "unknown".

    PATHS are files and directories. With none, it classifies the bundled sample images.
    """
    failures: list[tuple[str, Result]] = []
    files = list(_expand_paths(paths or [str(SAMPLES)], failures))
    names = files if paths else [Path(file).name for file in files]
    if ray is not None:
        options["threads"] = options["threads"] or 1  # single-threaded workers scale best
    stdout = sys.stdout
    # Ray reports on standard output, which is for results alone.
    with redirect_stdout(sys.stderr), Recognizer(**options) as recognizer:
        if not paths:
            recognizer.clear_roi()  # the samples are not frames of the calibrated camera
        output.log_configuration(recognizer)
        results = recognizer.each(files, top_k=top_k)
        if ray is not None:
            from lcsdk.cli.ray_predict import predict_on_ray

            results = predict_on_ray(recognizer, files, ray, options["threads"], top_k)
        named_results: Iterator[tuple[str, Result]] = zip(names, results, strict=True)
        # On a terminal the rows themselves show the progress.
        if not stdout.isatty():
            named_results = show_progress(named_results, len(files))
        result_counts = _print_results(chain(failures, named_results), as_json, stdout)
    kinds = "known", "unknown", *["background"] * recognizer.model.has_background, "failed"
    log.info(", ".join(f"{result_counts[kind]} {kind}" for kind in kinds))
    sys.exit(1 if result_counts["failed"] else 0)


def _expand_paths(paths: Sequence[str], failures: list[tuple[str, Result]]) -> Iterator[str]:
    def record_failure(path: Path | str, error: ImageError) -> None:
        failures.append((str(path), Result.from_error(str(error))))

    for path in paths:
        if not Path(path).is_dir():
            yield path
            continue
        failure_count = len(failures)
        image_paths = [str(file) for file in find_images(path, record_failure)]
        if not image_paths and len(failures) == failure_count:
            record_failure(path, ImageError(f"there are no images in {path}"))
        yield from image_paths


def _print_results(
    results: Iterator[tuple[str, Result]], as_json: bool, stdout: TextIO
) -> Counter[str]:
    result_counts: Counter[str] = Counter()
    if not as_json:
        print(output.HEADING, file=stdout)
    for source, result in results:
        result_counts["failed" if result.error else result.outcome] += 1
        line = (
            json.dumps(output.build_record(source, result))
            if as_json
            else output.format_row(source, result)
        )
        print(line, file=stdout, flush=True)
        if result.error and not as_json:
            log.error("%s", escape_control_characters(result.error))
    return result_counts
