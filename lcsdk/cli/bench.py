"""`lcsdk bench`: the latency of each stage on this machine."""

import json
import re
from typing import Any

import click

from lcsdk.cli.options import add_recognizer_options, json_option
from lcsdk.diagnostics.stage_latency import time_stages
from lcsdk.errors import SettingError
from lcsdk.recognizer import Recognizer
from lcsdk.terminal import escape_control_characters
from lcsdk.timing import format_duration


@click.command()
@click.option("--frame", default="1920x1080", show_default=True, help="Width x height, in BGR.")
@click.option("--paper", is_flag=True, help="The paper's speed table, beside the published one.")
@add_recognizer_options
@json_option
def bench(frame: str, paper: bool, as_json: bool, **options: Any) -> None:
    """Time each stage from a frame to its decision."""
    if paper:
        _print_paper_table(as_json, options)
        return
    if not (size := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", frame)):
        raise SettingError(f"--frame must be like 1920x1080, at most 9999x9999; got {frame!r}")
    with Recognizer(**options) as recognizer:
        recognizer.clear_roi()  # --frame may have another aspect ratio than the bundle's ROI
        setup = {
            "model": recognizer.model.name,
            "device": recognizer.device,
            "precision": recognizer.precision,
            "score": recognizer.score,
            "frame": frame,
        }
        stages = time_stages(recognizer, int(size[1]), int(size[2]))
    rows = {
        **stages.parts,
        "whole call": stages.call,
        "each frame of a batch": stages.per_batched_frame,
    }
    if as_json:
        print(json.dumps({**setup, "seconds": {k: time._asdict() for k, time in rows.items()}}))
        return
    print(escape_control_characters(", ".join(f"{name} {value}" for name, value in setup.items())))
    print(f"{'':<24}{'median':>10}{'99th':>10}")
    for name, timing in rows.items():
        print(f"{name:<24}{format_duration(timing.median):>10}{format_duration(timing.p99):>10}")
    print(f"{1 / stages.call.median:.0f} frames a second, one at a time")


def _print_paper_table(as_json: bool, options: dict[str, Any]) -> None:
    from lcsdk.diagnostics.paper_speed_table import measure_speed_table  # onnx is slow to import

    runtime_options = {name: options.pop(name) for name in ("device", "threads", "cache_dir")}
    source = click.get_current_context().get_parameter_source
    if explicit_options := [
        name for name in options if source(name) != click.core.ParameterSource.DEFAULT
    ]:
        raise SettingError(f"--paper times the paper's own setup: omit --{explicit_options[0]}")
    table = measure_speed_table(**runtime_options)
    print(json.dumps(table.as_json()) if as_json else table.format_text())
