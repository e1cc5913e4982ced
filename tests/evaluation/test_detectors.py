import json

import numpy as np
import pytest

import lcsdk
from lcsdk.evaluation.detectors import Detections, read_detections, recognise
from lcsdk.evaluation.study import run_study
from tests.support import synthetic

EVALUATED = {"cat": 0, "dog": 1}
BOXES = np.arange(12).reshape(3, 4)


def test_recognise_selects_best_detection_of_evaluated_class():
    detections = Detections(BOXES, ["cat", "sofa", "dog"], [0.5, 0.99, 0.7])
    assert recognise(detections, EVALUATED) == (1, 0.7, (8, 9, 10, 11))
    assert recognise(detections._replace(classes=np.array([17, 63, 18])), {17: 4}).predicted == 4


def test_recognise_maps_other_classes_to_outside_and_no_detection_to_unknown():
    other = recognise(Detections(BOXES[:2], ["sofa", "cat"], [0.4, 0.29]), EVALUATED)
    nothing = recognise(Detections([], [], []), EVALUATED)
    assert (other.score, nothing) == (0.9999, (-1, 0, None))
    metrics = lcsdk.evaluate([0, -1], [other.predicted, nothing.predicted], [other.score, 0], 0)
    assert (metrics.counts.fn.tolist(), metrics.counts.fp.tolist()) == ([1, 0], [0, 0])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2 .* Expecting"),
        ("[]", "line 2 .* JSON object"),
        ('{"source": "a", "boxes": [], "classes": []}', "'scores' is missing"),
        ('{"source": "a", "boxes": [], "classes": ["x"], "scores": [1]}', r"shape \(1, 4\)"),
        ('{"source": "a", "boxes": [[0,0,1,1]], "classes": ["x"], "scores": [97]}', "0 to 1"),
    ],
)
def test_read_detections_names_invalid_line(tmp_path, line, message):
    (tmp_path / "detections.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(lcsdk.Error, match=message):
        read_detections(tmp_path / "detections.jsonl")


def write_detections(path, directories, names, skip=0):
    """Write a synthetic, error-free detector's output, with CRLF and a BOM."""
    records = [
        {
            "source": str(image_path),
            "boxes": [[0, 0, 9, 9]] * (directory == directories[0]),
            "classes": [names[int(image_path.parent.name)]] if directory == directories[0] else [],
            "scores": [0.8] * (directory == directories[0]),
        }
        for directory in directories
        for image_path in directory.rglob("*.png")
    ]
    path.write_text("\r\n".join(map(json.dumps, records[: len(records) - skip])), "utf-8-sig")
    return path


def test_study_includes_detector(color_recognizer, dataset_directories, tmp_path):
    path = write_detections(
        tmp_path / "detections.jsonl", dataset_directories, ["Red", "GREEN", "blue"]
    )
    summaries = run_study(color_recognizer, *dataset_directories, detections=path).summaries
    assert summaries["detector"].q1 == pytest.approx(1, abs=1e-3)
    assert summaries["exp"].q1 < 0.995


@pytest.mark.parametrize(
    ("names", "skip", "message"),
    [(synthetic.COLORS, 2, "lack 2 of the images"), ("xyz", 0, "none of the known classes")],
)
def test_study_rejects_mismatched_detections(
    color_recognizer, dataset_directories, tmp_path, names, skip, message
):
    path = write_detections(tmp_path / "detections.jsonl", dataset_directories, names, skip)
    with pytest.raises(lcsdk.Error, match=message):
        run_study(color_recognizer, *dataset_directories, detections=path)
