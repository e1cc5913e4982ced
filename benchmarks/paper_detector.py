"""The paper's Table 11 with a real detector: DETR beside the grocery classifier.

The known classes are the four that both models have; neither has any of the unknown ones.
"""

import json
import shutil
import tempfile
from pathlib import Path

from PIL import Image
from transformers import pipeline

from benchmarks.paper_grocery import create_grocery_recognizer, print_study
from benchmarks.table import Table
from lcsdk.evaluation.detectors import MIN_SCORE, OUTSIDE
from lcsdk.evaluation.study import run_study
from lcsdk.images.dataset import find_images
from tests.support import data

DETECTOR = "facebook/detr-resnet-50"
SHARED_CLASSES = {"apple": "Apple", "banana": "Banana", "carrot": "Carrots", "orange": "Orange"}
# DETR's default 800 pixels would take four times as long, on images that have only 224.
SIZE = {"shortest_edge": 400, "longest_edge": 667}


def detect_objects(detector, path):
    with Image.open(path) as image:
        detections = detector(image, threshold=MIN_SCORE)
    return {
        "source": str(path),
        "boxes": [list(detection["box"].values()) for detection in detections],
        "classes": [
            SHARED_CLASSES.get(detection["label"], detection["label"]) for detection in detections
        ],
        "scores": [detection["score"] for detection in detections],
    }


def main():
    grocery = data.require_data("data/grocery")
    detector = pipeline("object-detection", DETECTOR, device="cpu")
    detector.image_processor.size = type(detector.image_processor.size)(**SIZE)
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        create_grocery_recognizer() as recognizer,
    ):
        known, unknown = Path(temporary_directory, "known"), grocery / "unknown"
        for name in SHARED_CLASSES.values():
            shutil.copytree(grocery / "test" / name, known / name)
        lines = (
            detect_objects(detector, p)
            for directory in (known, unknown)
            for p in find_images(directory)
        )
        detections = Path(temporary_directory, "detections.jsonl")
        detections.write_text("\n".join(map(json.dumps, lines)), encoding="utf-8")
        study = run_study(
            recognizer, known, unknown, train=grocery / "train", detections=detections
        )
    print_study(study)
    table = Table("DETR's detections", "images", "a known class", "only other classes", "nothing")
    for group in "known", "unknown":
        predicted = study.methods["detector"].predicted[study.tested.get_group_mask(group)]
        outside_count, empty_count = (predicted == OUTSIDE).sum(), (predicted == -1).sum()
        table.print_row(
            group, len(predicted) - outside_count - empty_count, outside_count, empty_count
        )


if __name__ == "__main__":
    main()
