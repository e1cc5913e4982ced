"""A large JPEG gets the same decision as a path and as its decoded array."""

import numpy as np
import pytest
from PIL import Image

import lcsdk
from lcsdk.backends.reduced_decoding import ReducedFrame, read_frame
from lcsdk.images.decoding import load_frame
from tests.support import synthetic


def save_jpeg(path, color_weights):
    """Noise that is clipped at full scale, and so has other means at the reduced one."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(0, 2, (384, 512, 3)) * np.array(color_weights)
    pixels[:, np.arange(512) // 64 % 2 == 0] //= 2  # without detail, the image would be blank
    Image.fromarray(pixels.astype(np.uint8)).save(path, quality=60)
    return path


def open_recognizer(model_path, threshold):
    settings = {**synthetic.COLOR_SETTINGS, "threshold": threshold}
    return lcsdk.Recognizer(model_path, device="cpu", **settings)


def compute_scores(recognizer, path):
    """Return the scores of the reduced and the full frame."""
    frames = load_frame(path, min_decode_size=recognizer.model.min_decode_size), load_frame(path)
    reduced_score, full_score = (result.score for result in recognizer.batch(frames))
    assert reduced_score != full_score
    return reduced_score, full_score


def test_score_near_threshold_is_decided_at_full_scale(
    color_recognizer, color_model_path, tmp_path
):
    path = save_jpeg(tmp_path / "red.jpg", (255, 0, 0))
    recognizer = open_recognizer(
        color_model_path, float(np.mean(compute_scores(color_recognizer, path)))
    )
    expected = recognizer(np.asarray(Image.open(path)), pixels="rgb")
    for source in path, path.read_bytes():
        assert [recognizer(source), *recognizer.batch([source, source])] == [expected] * 3


def test_close_top_two_classes_are_decided_at_full_scale(color_model_path, tmp_path):
    path, recognizer = (
        save_jpeg(tmp_path / "a.jpg", (255, 255, 0)),
        open_recognizer(color_model_path, -9),
    )
    assert recognizer(path).score == compute_scores(recognizer, path)[1]
    assert np.array_equal(recognizer.logits([path]), recognizer.logits([Image.open(path)]))


def test_clear_decision_is_decoded_only_at_reduced_scale(color_model_path, tmp_path):
    path, recognizer = (
        save_jpeg(tmp_path / "red.jpg", (255, 0, 0)),
        open_recognizer(color_model_path, -9),
    )
    for source in path, path.read_bytes():
        assert recognizer(source).score == compute_scores(recognizer, path)[0]


@pytest.mark.parametrize(
    ("name", "min_size", "expected"),
    [("a.jpg", 16, True), ("a.jpg", 99, False), ("a.png", 16, False)],
)
def test_only_a_reduced_jpeg_is_marked(tmp_path, name, min_size, expected):
    frame = read_frame(save_jpeg(tmp_path / name, (255, 0, 0)), min_size)
    assert isinstance(frame, ReducedFrame) == expected


def test_blank_image_is_decided_at_full_scale(color_model_path, tmp_path):
    path, recognizer = tmp_path / "a.jpg", open_recognizer(color_model_path, -9)
    pixels = np.random.default_rng(0).integers(0, 2, (384, 512, 3)) * np.array([255, 0, 0])
    Image.fromarray(pixels.astype(np.uint8)).save(path, quality=60)
    result = recognizer(path)
    assert (result.blank, result.score) == (True, compute_scores(recognizer, path)[1])
