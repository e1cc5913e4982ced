import json

from PIL import ExifTags, Image

from lcsdk import Result
from lcsdk.images.frame import Frame
from lcsdk.images.regions import Roi
from lcsdk.images.snapshot import load_example
from lcsdk.streaming import Event
from lcsdk.streaming.snapshot_writer import SnapshotWriter
from tests.support import synthetic


def save_scene(writer, seed, source="gate", offset=0):
    result = Result(False, "red", 0, 1.5, 4, frame=9, time=12.5, source=source)
    frame = Frame(synthetic.create_scene("gray", seed) - offset, "bgr", (0, 0, 48, 48))
    return writer.save_snapshot(Event("unknown", 12, result=result, source=source), frame)


def test_snapshot_carries_source_time_and_score(tmp_path):
    path = save_scene(SnapshotWriter(tmp_path), 0, source="../猫/a")
    assert path.parent == tmp_path
    with Image.open(path) as image:
        metadata = json.loads(image.getexif()[ExifTags.Base.ImageDescription])
    expected = {"source": "../猫/a", "time": 12.5, "score": 1.5, "roi": [0, 0, 48, 48]}
    assert {key: metadata[key] for key in expected} == expected


def test_snapshot_loads_with_roi_of_its_source_until_edited(tmp_path):
    path, model_roi = save_scene(SnapshotWriter(tmp_path), 0), Roi((0, 0, 8, 6), (64, 48))
    assert load_example(path, model_roi, None).box == (0, 0, 48, 48)
    with Image.open(path) as image:
        image.resize((32, 24)).save(tmp_path / "edited.jpg", exif=image.getexif())
    assert load_example(tmp_path / "edited.jpg", model_roi, None).box == (0, 0, 4, 3)


def test_near_duplicate_is_skipped_while_original_exists(tmp_path):
    writer = SnapshotWriter(tmp_path)
    original = save_scene(writer, 0)
    assert save_scene(writer, 1) and save_scene(writer, 0, source="belt")
    assert save_scene(writer, 0, offset=4) is None
    original.unlink()
    assert save_scene(writer, 0, offset=4)


def test_quota_holds_across_restarts(tmp_path, caplog):
    for seed in range(20):
        save_scene(SnapshotWriter(tmp_path, quota_megabytes=0.01), seed)
    assert 5000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 10_000
    assert "quota of 0.01 MB" in caplog.text
