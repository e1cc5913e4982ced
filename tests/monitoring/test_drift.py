import gc
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageFilter

import lcsdk
from lcsdk.images.frame import Frame
from lcsdk.images.samples import SAMPLES
from lcsdk.images.statistics import compute_baseline, select_baseline_items
from lcsdk.monitoring.drift import DriftMonitor
from tests.support import synthetic

with Image.open(SAMPLES / "coffee.jpg") as sample:
    SCENE = np.asarray(sample.convert("RGB").resize((224, 224)))
CHANGES = {
    "defocus": lambda rgb: np.asarray(Image.fromarray(rgb).filter(ImageFilter.GaussianBlur(2))),
    "dimming": lambda rgb: (rgb * 0.55).astype(np.uint8),
    "color_cast": lambda rgb: (rgb * [1.2, 1, 0.8]).clip(0, 255).astype(np.uint8),
}


def compute_rows(images):
    return compute_baseline(Frame(image, "rgb") for image in images)


def list_alarms(monitor, rows, frame_count=300, reject_rate=0.1):
    """Add results that are drawn from the statistics in `rows`, and return the causes reported."""
    random = np.random.default_rng(0)
    results = (
        lcsdk.Result(random.random() > reject_rate, "a", 0, 1, 0, image_statistics=rows[index])
        for index in random.integers(len(rows), size=frame_count)
    )
    return [report.cause for report in map(monitor.add_result, results) if report]


@pytest.mark.parametrize("has_baseline", [True, False])
@pytest.mark.parametrize("cause", CHANGES)
def test_change_of_fixed_camera_is_reported_once_until_recovery(cause, has_baseline):
    normal, changed = compute_rows([SCENE]), compute_rows([CHANGES[cause](SCENE)])
    monitor = DriftMonitor.from_baseline(normal if has_baseline else None)
    for _ in range(2):
        assert (list_alarms(monitor, normal), monitor.causes) == ([], ())
        assert list_alarms(monitor, changed) == [cause]
        assert (list_alarms(monitor, changed), monitor.causes) == ([], (cause,))


@pytest.mark.parametrize("color", [(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)])
@pytest.mark.parametrize("size", [20, 80, 160])
def test_unknown_object_before_fixed_camera_is_not_drift(color, size):
    image = SCENE.copy()
    image[30 : 30 + size, 30 : 30 + size] = color
    monitor = DriftMonitor.from_baseline(compute_rows([SCENE]))
    assert list_alarms(monitor, compute_rows([image]), reject_rate=1) == []


def test_stream_emits_drift_event_for_changed_source_only(color_recognizer):
    frame = synthetic.create_frame("red")
    sources = {"dim": [frame] * 110 + [frame - frame // 3] * 300, "same": [frame] * 410}
    events = [e for e in color_recognizer.open_streams(sources).events() if e.kind == "drift"]
    assert [(e.source, e.cause, e.to_dict()["cause"]) for e in events] == [
        ("dim", *["dimming"] * 2)
    ]
    assert events[0].result.drift.ratio == pytest.approx(2 / 3, abs=0.01)
    assert next(color_recognizer.stream([frame], drift=False))[1].image_statistics is None


def test_recognizer_computes_statistics_only_while_monitor_exists(color_recognizer):
    frame = synthetic.create_frame("red")
    assert color_recognizer(frame).image_statistics is None
    monitor = lcsdk.DriftMonitor(color_recognizer.model)
    normal, dim = color_recognizer.batch([frame, frame // 2])
    reports = filter(None, map(monitor.add_result, [normal] * 100 + [dim] * 300))
    assert [report.cause for report in reports] == ["dimming"]
    del monitor, reports
    gc.collect()
    assert color_recognizer(frame).image_statistics is None


def test_calibration_stores_baseline_in_bundle(color_recognizer, tmp_path):
    scenes = synthetic.create_scenes(150)
    color_recognizer.calibrate(scenes)
    color_recognizer.save(tmp_path / "a.lcsdk")
    with lcsdk.Recognizer(tmp_path / "a.lcsdk", device="cpu") as recognizer:
        baseline = recognizer.model.image_statistics
        np.testing.assert_array_equal(baseline, color_recognizer.model.image_statistics)
        dim_scenes = [scene // 2 for scene in synthetic.create_scenes(300, 1000)]
        causes = [e.cause for e in recognizer.stream(dim_scenes).events() if e.kind == "drift"]
        assert causes == ["dimming"]  # from the first frame, so only the bundle can tell
        invalid_model = replace(recognizer.model, image_statistics=baseline[:0])
    lcsdk.models.bundle.save_bundle(invalid_model, tmp_path / "b.lcsdk")
    with pytest.raises(lcsdk.Error, match="image_statistics"):
        lcsdk.Recognizer(tmp_path / "b.lcsdk", device="cpu")


def test_real_images_raise_alarms_only_for_camera_changes(data_directory):
    def read_images(pattern):
        paths = sorted((data_directory / "data/grocery").glob(f"{pattern}/*.jpg"))
        return [np.asarray(Image.open(path)) for path in select_baseline_items(paths)]

    baseline, images = compute_rows(read_images("calibration/*")), read_images("test/*")
    for cause, change_image in CHANGES.items():
        rows = compute_rows(map(change_image, images))
        assert list_alarms(DriftMonitor.from_baseline(baseline), rows) == [cause]
    for pattern in "test/*", "test/Lemon", "unknown/*", "unknown/Aubergine", "unknown/Lime":
        rows = compute_rows(read_images(pattern))
        assert list_alarms(DriftMonitor.from_baseline(baseline), rows, 1500) == []
