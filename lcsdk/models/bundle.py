"""Reads and writes .lcsdk bundles, whose format docs/bundle.md specifies."""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np

from lcsdk import _native
from lcsdk.errors import ModelError, SettingError
from lcsdk.graph.definition import Graph
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import Roi
from lcsdk.images.statistics import MAX_BASELINE_COUNT, STATISTIC_COUNT
from lcsdk.models.class_names import fold_name, format_names
from lcsdk.models.model import CALIBRATION_KEYS, CUDA_INT8, Calibration, Model, ReferenceScores
from lcsdk.models.serialization import read_graph, write_graph
from lcsdk.models.training_set import read_training_set, write_training_set
from lcsdk.scoring.decision import ALL_SCORES, FEATURE_SCORES, MAX_SCORE
from lcsdk.scoring.feature_statistics import SCORE_COMPONENTS, Statistics
from lcsdk.storage import archive
from lcsdk.storage.filesystem import StrPath, expand_path
from lcsdk.storage.overwrite import check_output

FORMAT_VERSION = 3


def is_bundle(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            header = file.read(64)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    has_manifest = header.startswith(b"PK") and archive.MANIFEST_MEMBER.encode() in header
    return has_manifest or path.suffix.lower() == ".lcsdk"


def save_bundle(
    model: Model,
    path: StrPath,
    *,
    overwrite: bool = False,
    add_program: Callable[[archive.ArchiveWriter, Model], dict[str, Any]] | None = None,
) -> None:
    """Write `model`. `add_program` adds the members that C++ runs, and returns their keys."""
    model.require_rule("fp32")
    check_output(path, "bundle", overwrite=overwrite)
    if not overwrite:
        check_no_class_is_lost(model, path)
    writer = archive.ArchiveWriter()
    manifest = {
        "format": "lcsdk",
        "version": _select_version(model),
        "name": model.name,
        "graph": write_graph(writer, model.graph),
        "labels": model.labels,
        "preprocess": asdict(model.require_preprocess()),
        **write_measurements(writer, model),
    }
    if model.roi is not None:
        manifest["roi"] = asdict(model.roi)
    if model.image_statistics is not None:
        writer.add_array("image_statistics", model.image_statistics)
    if model.has_background:
        manifest["background"] = True
    if model.training is not None:
        manifest["training"] = write_training_set(writer, model.training)
    writer.write(path, manifest | (add_program(writer, model) if add_program else {}))


def check_no_class_is_lost(model: Model, path: StrPath) -> None:
    """Raise `SettingError` if `path` is a trained bundle with a class that `model` would drop.

    Such a bundle may be the only record of the class, since its images need not be kept.
    """
    try:
        manifest = archive.ArchiveReader(expand_path(path)).manifest
    except ModelError:
        return  # no earlier bundle
    if "training" not in manifest:
        return
    accounted_labels = (*model.labels, *model.training.removed_labels) if model.training else ()
    keys = set(map(fold_name, accounted_labels))
    if lost_labels := [label for label in manifest["labels"] if fold_name(label) not in keys]:
        raise SettingError(
            f"{path} was trained on the classes {format_names(lost_labels)}, which would be lost. "
            f"Choose another path, add to it with `lcsdk train --model {path}` (model=), or "
            "replace it with --overwrite (overwrite=True)"
        )


def _select_version(model: Model) -> int:
    """Return the oldest format whose readers apply all of `model`."""
    uses_max = any(MAX_SCORE in entry.thresholds for entry in model.calibrations.values())
    if model.training or uses_max or model.require_preprocess().filter == "bicubic":
        return 3
    return 2 if model.roi is not None or CUDA_INT8 in model.calibrations else 1


def write_measurements(writer: archive.ArchiveWriter, model: Model) -> dict[str, Any]:
    """Add the calibration arrays to `writer`. Return the manifest keys for `read_measurements`."""
    calibrations = {
        key: _write_calibration(writer, key, calibration)
        for key, calibration in model.calibrations.items()
    }
    return {
        "min_contrast": model.min_contrast,
        "calibrations": calibrations,
        "ranges": dict(model.ranges),
    }


def _write_calibration(
    writer: archive.ArchiveWriter, key: str, calibration: Calibration
) -> dict[str, Any]:
    entry: dict[str, Any] = {"score": calibration.score, "thresholds": dict(calibration.thresholds)}
    if (statistics := calibration.statistics) is not None:
        entry["parts"] = dict(zip(SCORE_COMPONENTS, statistics.parts.tolist(), strict=True))
        writer.add_array(f"{key}/feature_mean", statistics.feature_mean)
        if statistics.neighbours is not None:
            writer.add_array(f"{key}/neighbours", statistics.neighbours)
    if calibration.known_scores:
        writer.add_array(f"{key}/known_scores", np.array(calibration.known_scores), "<f8")
    if (reference := calibration.reference_scores) is not None:
        writer.add_array(f"{key}/check_pictures", reference.images, "u1")
        entry["checks"] = {
            "side": reference.images.shape[1],
            "score": reference.score,
            "expected": reference.expected,
            "spread": reference.standard_deviation,
        }
    return entry


def load_bundle(path: Path) -> Model:
    reader = archive.ArchiveReader(path)
    manifest = reader.manifest
    with reader.translate_errors():
        _require(manifest["format"] == "lcsdk", "format", manifest["format"], "'lcsdk'")
        if manifest["version"] > FORMAT_VERSION:
            raise ModelError(
                f"{path} is a newer bundle, of format {manifest['version']}, and this lcsdk reads "
                f"up to format {FORMAT_VERSION}: upgrade lcsdk"
            )
        # Read now: the file may be replaced by a newer one while this recognizer runs.
        graph = read_graph(reader, manifest["graph"], lazy=False)
        signature, recipe = graph.signature, Preprocess(**manifest["preprocess"])
        labels = tuple(map(str, manifest["labels"]))
        class_count, size = signature.class_count, (signature.height, signature.width)
        _require(len(labels) == class_count, "len(labels)", len(labels), class_count)
        _require(recipe.input_size == size, "preprocess.size", recipe.size, size)
        is_gray = signature.channels == 1
        expected_order = "'gray'" if is_gray else "'rgb' or 'bgr'"
        _require(
            (recipe.order == "gray") == is_gray, "preprocess.order", recipe.order, expected_order
        )
        roi = _read_roi(manifest["roi"]) if "roi" in manifest else None
        has_background = bool(manifest.get("background"))
        name = str(manifest["name"])
        model = Model(name, graph, labels, recipe, roi=roi, has_background=has_background)
        if reader.has_member("image_statistics"):
            rows = reader.read_array("image_statistics", -1, STATISTIC_COUNT)
            is_valid = 0 < len(rows) <= MAX_BASELINE_COUNT
            _require(is_valid, "image_statistics", len(rows), f"1 to {MAX_BASELINE_COUNT} rows")
            model = replace(model, image_statistics=rows)
        if "training" in manifest:
            _require(graph.backbone_size > 0, "graph.backbone_size", 0, "a positive size")
            counts = len(model.class_labels), signature.feature_count
            model = replace(
                model, training=read_training_set(reader, manifest["training"], *counts)
            )
        return read_measurements(reader, model)


def read_measurements(reader: archive.ArchiveReader, model: Model) -> Model:
    """Return `model` with the calibrations, minimum contrast and int8 ranges in `reader`."""
    manifest = reader.manifest
    with reader.translate_errors():
        calibrations = {
            key: _read_calibration(reader, key, entry, model.graph)
            for key, entry in manifest["calibrations"].items()
        }
        is_valid = {"fp32"} <= set(calibrations) <= set(CALIBRATION_KEYS)
        _require(
            is_valid, "calibrations", [*calibrations], f"fp32 and any of {CALIBRATION_KEYS[1:]}"
        )
        ranges = {
            name: (_read_number(low, "ranges"), _read_number(high, "ranges"))
            for name, (low, high) in manifest["ranges"].items()
        }
        min_contrast = _read_number(manifest["min_contrast"], "min_contrast")
        return replace(model, calibrations=calibrations, min_contrast=min_contrast, ranges=ranges)


def _read_roi(entry: dict[str, Any]) -> Roi:
    (x1, y1, x2, y2), (width, height) = entry["box"], entry["frame_size"]
    if not (
        all(type(value) is int for value in (x1, y1, x2, y2, width, height))
        and 0 <= x1 < x2 <= width <= _native.MAX_FRAME_DIMENSION
        and 0 <= y1 < y2 <= height <= _native.MAX_FRAME_DIMENSION
    ):
        raise ValueError(f"`roi.box` must be integer corners inside `roi.frame_size`; got {entry}")
    return Roi((x1, y1, x2, y2), (width, height))


def _read_calibration(
    reader: archive.ArchiveReader, key: str, entry: dict[str, Any], graph: Graph
) -> Calibration:
    statistics, reference = None, None
    if "parts" in entry and graph.head is not None:
        width, neighbors_member = graph.signature.feature_count, f"{key}/neighbours"
        statistics = Statistics(
            *graph.head,
            reader.read_array(f"{key}/feature_mean", width),
            reader.read_array(neighbors_member, -1, width)
            if reader.has_member(neighbors_member)
            else None,
            np.array(
                [
                    [_read_number(x, "parts") for x in entry["parts"][part]]
                    for part in SCORE_COMPONENTS
                ]
            ).reshape(-1, 2),
        )
    usable_scores = {*ALL_SCORES} - {*FEATURE_SCORES} | {*(statistics.scores if statistics else ())}
    choices = f"one of {sorted(usable_scores)}"
    if stored := entry.get("checks"):
        expected = tuple(_read_number(score, "checks.expected") for score in stored["expected"])
        shape = len(expected), stored["side"], stored["side"], 3
        images = reader.read_array(f"{key}/check_pictures", *shape, dtype="u1")
        _require(stored["score"] in usable_scores, "checks.score", stored["score"], choices)
        _require(0 < len(images) <= 64, "len(checks.expected)", len(images), "1 to 64")
        deviation = _read_number(stored["spread"], "checks.spread")
        reference = ReferenceScores(images, stored["score"], expected, deviation)
    thresholds = {
        score: _read_number(value, f"thresholds.{score}")
        for score, value in entry["thresholds"].items()
    }
    _require(entry["score"] in ALL_SCORES, "score", entry["score"], choices)
    _require(usable_scores >= set(thresholds), "thresholds", [*thresholds], f"each to be {choices}")
    member = f"{key}/known_scores"
    scores = (
        reader.read_array(member, -1, dtype="<f8").tolist() if reader.has_member(member) else []
    )
    return Calibration(entry["score"], thresholds, statistics, reference, tuple(sorted(scores)))


def _read_number(value: Any, key: str) -> float:
    _require(math.isfinite(value), key, value, "a finite number")
    return float(value)


def _require(condition: bool, key: str, actual: object, expected: object) -> None:
    if not condition:
        raise ValueError(f"manifest.json: `{key}` is {actual!r:.80}, expected {expected}")
