"""An object detector as an open-set recognizer, by the rules of the paper's Table 11."""

import json
from collections.abc import Collection, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from lcsdk.errors import InputError
from lcsdk.evaluation.methods import Predictions
from lcsdk.evaluation.metrics import UNKNOWN
from lcsdk.storage.filesystem import StrPath

MIN_SCORE = 0.3  # the lowest score among the paper's saved detections
OUTSIDE = 2**31 - 1  # a class index that never occurs in `truth`
OUTSIDE_SCORE = 0.9999


class Detections(NamedTuple):
    """A detector's output for one image."""

    boxes: ArrayLike
    """(N, 4)."""
    classes: Sequence[Hashable]
    """The detector's class names or indices."""
    scores: ArrayLike
    """From 0 to 1."""


class Recognition(NamedTuple):
    predicted: int
    score: float
    box: tuple[float, ...] | None
    """The box of the selected detection."""


def recognise(
    detections: Detections, evaluated: Mapping[Any, int], min_score: float = MIN_SCORE
) -> Recognition:
    """Reduce one image's detections to a prediction for `lcsdk.evaluate`.

    The highest-scoring detection of an evaluated class is selected. If all detections have other
    classes, the prediction is `OUTSIDE` with `OUTSIDE_SCORE`. With no detection it is -1 (unknown).

    Args:
        detections: The detector's output for the image.
        evaluated: Maps the detector's classes to the class indices of `truth`.
        min_score: Detections with a lower score are ignored.

    Returns:
        The predicted class index, its score and the selected box.

    Raises:
        lcsdk.Error: The arrays' shapes do not match, or a score is outside 0 to 1.
    """
    boxes, classes, scores = _validate_detections(detections)
    ranked = [index for index in np.argsort(-scores, kind="stable") if scores[index] >= min_score]
    if not ranked:
        return Recognition(UNKNOWN, 0.0, None)
    for index in ranked:
        if classes[index] in evaluated:
            return Recognition(
                evaluated[classes[index]], float(scores[index]), tuple(boxes[index].tolist())
            )
    return Recognition(OUTSIDE, OUTSIDE_SCORE, tuple(boxes[ranked[0]].tolist()))


def read_detections(path: StrPath) -> dict[Path, Detections]:
    """Read a detector's output from a JSON Lines file.

    Args:
        path: Has one object per image, with the keys source, boxes, classes (names) and scores.

    Returns:
        The detections by resolved image path, with case-folded class names.

    Raises:
        lcsdk.Error: The file is unreadable or a line is invalid.
    """
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read the detections in {path}: {error}") from error
    detections_by_path = {}
    for line_number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            names = [str(name).casefold() for name in record["classes"]]
            detections = Detections(record["boxes"], names, record["scores"])
            _validate_detections(detections)
            detections_by_path[Path(record["source"]).resolve()] = detections
        except (ValueError, TypeError, KeyError) as error:
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"line {line_number} of {path} must be a JSON object with source, boxes, "
                f"classes and scores: {reason}"
            ) from error
    return detections_by_path


def predict_from_detections(
    detections_by_path: Mapping[Path, Detections],
    paths: Collection[Path],
    labels: Sequence[str],
    classes: Collection[int],
) -> Predictions:
    """Return the detector's predictions for `paths`, matching `classes` by their `labels`."""
    if missing := [path for path in paths if path.resolve() not in detections_by_path]:
        raise InputError(
            f"the detections lack {len(missing)} of the images, such as {missing[0]}. Add a line "
            "for each image, with empty lists if it has no detection"
        )
    evaluated = {labels[index].casefold(): index for index in classes}
    class_names = {
        str(name) for detections in detections_by_path.values() for name in detections.classes
    }
    if class_names.isdisjoint(evaluated):
        raise InputError(
            f"the detections name none of the known classes ({', '.join(list(evaluated)[:3])}, "
            "...). Rename the detector's classes to the model's labels"
        )
    recognitions = [recognise(detections_by_path[path.resolve()], evaluated) for path in paths]
    return Predictions(
        np.array([entry.predicted for entry in recognitions]),
        np.array([entry.score for entry in recognitions]),
    )


def _validate_detections(detections: Detections) -> tuple[Any, list[Hashable], Any]:
    try:
        boxes, scores = (np.asarray(x, np.float64) for x in (detections.boxes, detections.scores))
        # Tensor elements hash by identity, not by value.
        classes = [c.item() if hasattr(c, "item") else c for c in detections.classes]
    except (TypeError, ValueError) as error:
        raise InputError(f"boxes, classes and scores must be lists or arrays: {error}") from error
    detection_count = len(classes)
    if scores.shape != (detection_count,) or not (
        boxes.shape == (detection_count, 4) or boxes.size == detection_count == 0
    ):
        raise InputError(
            f"{detection_count} classes need boxes of shape ({detection_count}, 4) and "
            f"{detection_count} scores; got {boxes.shape} and {scores.shape}"
        )
    if not ((scores >= 0) & (scores <= 1)).all():
        raise InputError(f"detection scores must be from 0 to 1; got {scores.tolist()}")
    return boxes, classes, scores
