"""The false-reject guarantee counts scenes, not files."""

import numpy as np
import pytest
from PIL import Image

import lcsdk
from lcsdk.backends.base import Outputs
from lcsdk.calibration import precision_selection
from lcsdk.calibration.scenes import count_scenes
from lcsdk.calibration.split import split_samples
from lcsdk.images.samples import generate_synthetic_images
from tests.support import synthetic


def create_bursts(scene_count, frame_count, max_degrees):
    """Return hand-held frames: shifted by up to 5%, rotated, with noise and varying exposure."""
    rng, frames = np.random.default_rng(0), []
    for scene in generate_synthetic_images(scene_count, 128):
        for _ in range(frame_count):
            angle, shift = rng.uniform(-max_degrees, max_degrees), rng.uniform(-4.8, 4.8, 2)
            view = Image.fromarray(scene).rotate(angle, Image.BILINEAR, translate=shift.tolist())
            pixels = np.asarray(view)[16:112, 16:112] * rng.uniform(0.95, 1.05)
            frames.append((pixels + rng.integers(-4, 5, pixels.shape)).clip(0, 255).astype("u1"))
    return [frames[index] for index in rng.permutation(len(frames))]


@pytest.fixture
def recognizer(color_model_path):
    with lcsdk.Recognizer(
        color_model_path, device="cpu", preprocess="unit", score="exp"
    ) as recognizer:
        yield recognizer


@pytest.mark.parametrize(("scene_count", "max_degrees"), [(10, 0), (10, 3), (1, 0)])
def test_hand_held_frames_count_as_their_scenes(recognizer, scene_count, max_degrees):
    with pytest.raises(lcsdk.Error, match=f"^{scene_count} distinct .* more scenes"):
        recognizer.calibrate(create_bursts(scene_count, 200 // scene_count, max_degrees))


def test_enough_scenes_calibrate_on_one_frame_each(recognizer):
    report = recognizer.calibrate(create_bursts(70, 3, 0))
    assert (report.threshold_photos, len(report.duplicates), report.guaranteed) == (70, 140, True)


@pytest.mark.parametrize(("scene_count", "view_count"), [(200, 1), (50, 4)])
def test_scene_count_follows_clusters_of_features(scene_count, view_count):
    rng = np.random.default_rng(0)
    scenes = np.arange(scene_count).repeat(view_count)
    features = rng.normal(size=(scene_count, 256))[scenes] + rng.normal(0, 0.7, (200, 256))
    assert count_scenes(Outputs(np.eye(5)[scenes % 5], features, np.ones(200))) == scene_count


@pytest.mark.parametrize(("scene_count", "rank"), [(200, 5), (100, 2), (20, 1)])
def test_fewer_scenes_lower_the_threshold(recognizer, monkeypatch, scene_count, rank):
    monkeypatch.setattr(precision_selection, "count_scenes", lambda _: scene_count)
    images = synthetic.create_scenes(200)
    report = recognizer.calibrate(images)
    held_out = split_samples(images, 0.05, 0.95, tune=False).held_out
    scores = sorted(result.score for result in recognizer.batch(held_out))
    assert report.threshold == pytest.approx(scores[rank - 1])
    assert report.guaranteed == ("an estimate" not in str(report)) == (scene_count >= 59)
