import lcsdk
from tests.support import training_data


def test_trained_bundle_stores_and_extends_drift_baseline(bundle_path, tmp_path):
    added = training_data.write_classes(tmp_path / "more", "Plum", count=20)
    (added / "Plum/corrupt.png").write_bytes(b"")
    unknown = training_data.write_images(tmp_path / "unknown", "Stone")
    options = {"device": "cpu", "cache_dir": tmp_path / "cache"}
    with lcsdk.train(added, unknown, model=bundle_path, **options) as recognizer:
        assert len(recognizer.model.image_statistics) == 90 + 20
        images = [
            image.point(lambda x: x // 2) for image in training_data.create_images("Apple", 300)
        ]
        assert [e.cause for e in recognizer.stream(images).events() if e.cause] == ["dimming"]
