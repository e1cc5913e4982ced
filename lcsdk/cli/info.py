"""`lcsdk info`: what a model holds, without running it."""

import json
from collections import Counter
from dataclasses import asdict
from typing import Any

import click

from lcsdk.cli import options
from lcsdk.models.class_names import format_names
from lcsdk.models.load import load_model
from lcsdk.models.model import Model
from lcsdk.models.training_set import BACKGROUND, UNKNOWN
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.terminal import escape_control_characters


@click.command()
@click.argument("model")
@options.preprocess_option
@options.output_name_option
@options.cache_directory_option
@options.json_option
def info(model: str, cache_dir: str | None, as_json: bool, **arguments: Any) -> None:
    """Show a model's classes, input, thresholds and training images.

    MODEL is anything that --model takes.
    """
    record = _describe_model(load_model(model, get_cache_directory(cache_dir), **arguments))
    if as_json:
        print(json.dumps(record))
        return
    for title, value in _format_rows(record):
        print(escape_control_characters(f"{title:<12}{value}"))


def _describe_model(model: Model) -> dict[str, Any]:
    signature, training = model.graph.signature, None
    if model.training is not None:
        counts = Counter(model.training.images.targets.tolist())
        training = {
            "backbone": model.training.backbone_name,
            "image_counts": [counts[index] for index in range(len(model.class_labels))],
            "unknown_count": counts[UNKNOWN],
            "background_count": counts[BACKGROUND],
        }
    return {
        "name": model.name,
        "labels": model.class_labels,
        "input": {
            key: getattr(signature, key)
            for key in ("height", "width", "channels", "layout", "dtype", "batch_size")
        },
        "feature_count": signature.feature_count,
        "preprocess": model.preprocess and str(model.preprocess),
        "roi": model.roi and asdict(model.roi),
        "calibrations": {
            key: {"score": entry.score, "threshold": entry.thresholds.get(entry.score)}
            for key, entry in model.calibrations.items()
        },
        "training": training,
    }


def _format_rows(record: dict[str, Any]) -> list[tuple[str, str]]:
    labels, training = record["labels"], record["training"]
    if training:
        pairs = zip(labels, training["image_counts"], strict=True)
        labels = [f"{label} ({image_count})" for label, image_count in pairs]
    rows = [
        ("Name", record["name"]),
        ("Classes", f"{len(labels)}: {format_names(labels)}"),
        ("Input", "{height} x {width} x {channels}, {layout}, {dtype}".format(**record["input"])),
        ("Recipe", record["preprocess"] or "none"),
        ("Embedding", f"{record['feature_count']} values" if record["feature_count"] else "none"),
    ]
    if record["roi"]:
        rows.append(("ROI", "{box} of {frame_size}".format(**record["roi"])))
    rows += [
        ("Threshold", f"{entry['score']} >= {entry['threshold']:.6g} in {key}")
        for key, entry in record["calibrations"].items()
        if entry["threshold"] is not None
    ] or [("Threshold", "none")]
    if training:
        rows += [
            ("Backbone", training["backbone"]),
            ("Unknown", f"{training['unknown_count']} images"),
            ("Background", f"{training['background_count']} images"),
        ]
    return rows
