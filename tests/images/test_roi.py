"""A region of interest follows the frame size, is stored in the bundle and is always applied."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from PIL import Image

import lcsdk
from lcsdk.cli import main
from lcsdk.errors import InputError
from lcsdk.evaluation.study import run_study
from lcsdk.images.frame import Frame
from lcsdk.images.regions import Roi
from tests.support import synthetic

BOX = (128, 24, 192, 72)


def create_frame(width, height):
    return Frame.wrap_array(np.zeros((height, width), np.uint8))


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((1280, 720), (100, 50, 420, 370)),
        ((640, 360), (50, 25, 210, 185)),
        ((1920, 1088), (150, 76, 630, 559)),
        ((854, 480), (67, 33, 280, 247)),
    ],
)
def test_roi_scales_to_frame_size(size, expected):
    roi = Roi.from_frame(create_frame(1280, 720), (100, 50, 420, 370))
    assert roi.crop_frame(create_frame(*size)).box == expected


@pytest.mark.parametrize("size", [(640, 480), (720, 1280), (1280, 800)])
def test_roi_rejects_other_aspect_ratio(size):
    with pytest.raises(InputError, match=f"1280 x 720 .* {size[0]} x {size[1]} .* aspect ratio"):
        Roi((100, 50, 420, 370), (1280, 720)).crop_frame(create_frame(*size))


def test_scaled_roi_is_never_empty_or_outside_frame():
    rng = np.random.default_rng(0)
    for _ in range(300):
        x1, y1, scale = rng.integers(0, 160), rng.integers(0, 90), int(rng.integers(1, 30))
        box = x1, y1, rng.integers(x1 + 1, 161), rng.integers(y1 + 1, 91)
        roi = Roi.from_frame(create_frame(160, 90), box)
        left, top, right, bottom = actual = roi.crop_frame(create_frame(16 * scale, 9 * scale)).box
        assert 0 <= left < right <= 16 * scale
        assert 0 <= top < bottom <= 9 * scale
        assert np.abs(np.array(actual) - np.array(box) * scale / 10).max() <= 1.5


def embed_image(image):
    """Return a 192 x 96 green frame that holds `image` in BOX."""
    frame = synthetic.create_frame("green", 96, 192)
    frame[24:72, 128:192] = image
    return frame


def save_frames(directory, frames):
    directory.mkdir(parents=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame[..., ::-1]).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def bundle_path(color_model_path, tmp_path_factory):
    path = tmp_path_factory.mktemp("roi") / "roi.lcsdk"
    with lcsdk.Recognizer(
        color_model_path, device="cpu", preprocess="unit", score="exp", labels=synthetic.COLORS
    ) as recognizer:
        frames = [embed_image(image) for image in synthetic.create_scenes(100)]
        # The ROI refers to the most common size, not to the first image's.
        frames[0] = frames[0].repeat(2, axis=0).repeat(2, axis=1)
        report = recognizer.calibrate([*frames, synthetic.create_scene("red", 7)], roi=BOX)
        recognizer.save(path)
    assert "128,24,192,72 of a 192 x 96 frame" in str(report)
    assert ["aspect ratio" in reason for reason in report.unreadable] == [True]
    return path


@pytest.fixture
def recognizer(bundle_path):
    with lcsdk.Recognizer(bundle_path, device="cpu") as recognizer:
        yield recognizer


def test_stored_roi_applies_to_every_call(recognizer):
    image = synthetic.create_scene("red", 3)
    frame = embed_image(image)
    (expected,) = recognizer.regions(image, [(0, 0, 64, 48)])
    assert expected.label == "red"
    assert [recognizer(frame), *recognizer.batch([frame, frame])] == [expected] * 3
    assert lcsdk.cognizance(recognizer.logits([frame]))[0] == pytest.approx(expected.score)
    assert [result.score for _, result in recognizer.stream([frame])] == [expected.score]
    assert recognizer(frame.repeat(3, axis=0).repeat(3, axis=1)).label == "red"


def test_explicit_box_overrides_stored_roi(recognizer):
    frame = embed_image(synthetic.create_scene("red", 3))
    assert recognizer.regions(frame, [(0, 0, 64, 48)])[0].closest == "green"
    assert [r.closest for _, r in recognizer.stream([frame], roi=(0, 0, 64, 48))] == ["green"]
    recognizer.clear_roi()
    assert recognizer(frame).closest == "green"


def test_other_aspect_ratio_fails_one_image_of_a_batch(recognizer):
    image = synthetic.create_scene("red", 3)
    with pytest.raises(lcsdk.Error, match="aspect ratio"):
        recognizer(image)
    failed, decided = recognizer.batch([image, embed_image(image)])
    assert ("aspect ratio" in failed.error, decided.label) == (True, "red")


def test_recalibration_keeps_roi_unless_other_boxes_replace_it(recognizer, bundle_path):
    frames, threshold = (
        [embed_image(image) for image in synthetic.create_scenes(100)],
        recognizer.threshold,
    )
    with lcsdk.Recognizer(bundle_path, device="cpu", score="exp") as other:
        assert other.calibrate(frames).threshold == pytest.approx(threshold, abs=0.1)
        assert other.model.roi == Roi(BOX, (192, 96))
        assert other.calibrate([(frame, [BOX]) for frame in frames]).roi is None
    assert recognizer.calibrate(synthetic.create_scenes(100), roi=(0, 0, 64, 48)).roi is None


def test_predict_and_evaluate_apply_stored_roi(recognizer, bundle_path, tmp_path):
    known, unknown = (
        save_frames(
            tmp_path / name,
            [embed_image(synthetic.create_scene(color, n)) for n in range(0, 30, 3)],
        )
        for name, color in (("known/red", "red"), ("unknown", "gray"))
    )
    command = ["predict", "--model", str(bundle_path), "--device", "cpu", "--json"]
    lines = CliRunner().invoke(main, [*command, str(known)]).stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["red"] * 10
    assert CliRunner().invoke(main, command).exit_code == 0  # the samples have other sizes
    error_rates = run_study(recognizer, known.parent, unknown).deployment.rates
    assert {name: rate.event_count for name, rate in error_rates.items()} == {
        "known_correct": 10,
        "known_misclassified": 0,
        "known_rejected": 0,
        "unknown_accepted": 0,
        "accepted_known_misnamed": 0,
    }


@pytest.mark.parametrize("command", ["doctor", "bench"])
def test_diagnostic_commands_accept_a_bundle_with_roi(bundle_path, command):
    result = CliRunner().invoke(main, [command, "--model", str(bundle_path), "--device", "cpu"])
    assert result.exit_code == 0, result.output


def test_repeated_roi_option_is_a_usage_error():
    options = ["--known", "x", "-o", "x.lcsdk", "--roi", "0,0,5,5", "--roi", "5,5,9,9"]
    result = CliRunner().invoke(main, ["calibrate", *options])
    assert (result.exit_code, "given 2 times" in result.stderr) == (2, True)
