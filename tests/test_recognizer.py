import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import lcsdk
from lcsdk import Preprocess
from tests.support import reference, synthetic
from tests.support.synthetic import create_frame


def test_known_image_has_label_and_index(color_recognizer):
    result = color_recognizer(create_frame("green"))
    assert (result.known, result.label, result.closest, result.index) == (True, "green", "green", 1)
    assert result.score >= result.threshold == 4
    assert result.error is None


def test_unknown_result_has_no_label_or_truth_value(color_recognizer):
    result = color_recognizer(create_frame("gray"))
    assert (result.known, result.label) == (False, None)
    assert result.closest == synthetic.COLORS[result.index]
    with pytest.raises(TypeError, match=r"result\.known"):
        bool(result)


def test_logits_follow_the_recipe(color_recognizer):
    frame = create_frame("red")
    means = (
        reference.resize_image(
            reference.convert_to_rgb(frame, "bgr"), color_recognizer.preprocess
        ).mean(axis=(0, 1))
        / 255
    )
    expected = synthetic.COLOR_WEIGHT @ means + synthetic.COLOR_BIAS
    np.testing.assert_allclose(color_recognizer.logits([frame])[0], expected, atol=0.02)
    assert color_recognizer.logits([]).shape == (0, 3)


def test_every_kind_of_image_gives_the_same_result(color_recognizer, tmp_path):
    bgr = create_frame("blue")
    rgb = bgr[..., ::-1]
    path = tmp_path / "é 猫.png"
    Image.fromarray(rgb).save(path)
    rgba = np.dstack([rgb, rgb[..., :1]])
    others = (
        color_recognizer(rgb, pixels="rgb"),
        color_recognizer(rgba, pixels="rgba"),
        color_recognizer(Image.fromarray(rgb)),
    )
    assert {*others, color_recognizer(path), color_recognizer(str(path))} == {color_recognizer(bgr)}


def test_batch_matches_single_calls(color_recognizer):
    frames = [create_frame(synthetic.COLORS[n % 3], 20 + n, 90 - n, n) for n in range(70)]
    for batched, single in zip(
        color_recognizer.batch(frames), map(color_recognizer, frames), strict=True
    ):
        assert batched.label == single.label
        assert batched.score == pytest.approx(single.score, abs=1e-5)
    assert color_recognizer.batch([]) == []
    assert len(color_recognizer.batch(np.stack([create_frame("red")] * 3))) == 3


def test_batch_copies_arrays_that_generator_reuses(color_recognizer):
    def generate_frames():
        frame = create_frame("red")
        for color in synthetic.COLORS:
            frame[:] = create_frame(color)
            yield frame

    assert (
        tuple(result.label for result in color_recognizer.batch(generate_frames()))
        == synthetic.COLORS
    )


def test_unreadable_file_does_not_abort_batch(color_recognizer, tmp_path):
    results = color_recognizer.batch(
        [create_frame("red"), tmp_path / "gone.jpg", create_frame("blue")]
    )
    assert [result.label for result in results] == ["red", None, "blue"]
    assert "gone.jpg" in results[1].error
    with pytest.raises(lcsdk.Error, match=r"gone\.jpg"):
        color_recognizer.logits([tmp_path / "gone.jpg"])


def test_each_bounds_prefetching(color_recognizer):
    consumed = []
    results = color_recognizer.each(
        consumed.append(n) or create_frame("red") for n in range(10_000)
    )
    next(results)
    results.close()
    assert len(consumed) <= 32


@pytest.mark.parametrize(
    ("image", "pixels", "message"),
    [
        (np.zeros((8, 8, 3), np.float32), None, "uint8.*float32"),
        (np.zeros((1, 8, 8, 3), np.uint8), None, r"\(1, 8, 8, 3\)"),
        (np.zeros((3, 8, 8), np.uint8), None, r"\(height, width, 3\)"),
        (np.zeros((8, 8, 4), np.uint8), None, "bgra"),
        (np.zeros((0, 8, 3), np.uint8), None, "width and height"),
        (np.zeros((8, 8), np.uint8), "nv12", "even"),
        (np.zeros((8, 8, 3), np.uint8), "yuv", "pixels must be"),
        (None, None, "OpenCV"),
        (3, None, "got int"),
    ],
)
def test_invalid_array_error_names_expected_format(color_recognizer, image, pixels, message):
    with pytest.raises(lcsdk.Error, match=message):
        color_recognizer(image, pixels=pixels)


@pytest.mark.parametrize("image", ["photo.jpg", create_frame("red"), Image.new("RGB", (4, 4))])
def test_batch_rejects_single_image(color_recognizer, image):
    with pytest.raises(lcsdk.Error, match="list of images"):
        color_recognizer.batch(image)


@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_non_finite_logit_gives_error_result(tmp_path, non_finite):
    def build_graph(editor, image):
        offset = editor.add_constant([0, 0, non_finite], np.float32)
        return editor.add_node("Add", synthetic.add_color_logits(editor, image), offset)

    path = synthetic.save_model(synthetic.build_model(build_graph), tmp_path / "overflow.onnx")
    result = lcsdk.Recognizer(path, device="cpu", **synthetic.COLOR_SETTINGS)(create_frame("red"))
    assert (result.known, result.label) == (False, None)
    assert "non-finite" in result.error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "no preprocessing recipe"),
        ({"preprocess": "unit"}, "no threshold"),
        ({"preprocess": "unit", "score": "exp"}, "no threshold for the score 'exp'"),
        ({"preprocess": "unit", "threshold": 1}, "requires its score"),
        ({"preprocess": "unit", "score": "exp", "threshold": np.nan}, "finite"),
        ({"preprocess": "unit", "score": "blend", "threshold": 0}, "statistics"),
        ({"preprocess": "unit", "precision": "int8"}, "not been calibrated in int8"),
        ({"preprocess": "unit", "precision": "fp16", "device": "cpu"}, "needs a GPU"),
        ({"preprocess": Preprocess(size=32)}, "takes 16x16"),
        ({"preprocess": "keras"}, "choose from imagenet"),
        ({"score": "energy"}, "choose from exp"),
        ({"labels": ["a", "b"]}, "2 names, but the model has 3"),
        ({"device": "gpu"}, "cuda"),
        ({"threads": 0}, "threads"),
    ],
)
def test_missing_or_invalid_setting_is_rejected(color_model_path, settings, message):
    with pytest.raises(lcsdk.Error, match=message):
        lcsdk.Recognizer(color_model_path, **settings)(create_frame("red"))


def test_unknown_model_error_lists_zoo_names():
    with pytest.raises(lcsdk.Error, match="resnet18, resnet50, alexnet"):
        lcsdk.Recognizer("resnet19")


def test_concurrent_calls_match_serial_results(color_recognizer):
    frames = [create_frame(synthetic.COLORS[n % 3], seed=n) for n in range(400)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(color_recognizer, frames)) == list(map(color_recognizer, frames))


def test_close_is_idempotent_and_stops_threads(color_recognizer):
    before = threading.active_count()
    color_recognizer.batch([create_frame("red")])
    color_recognizer.close()
    color_recognizer.close()
    assert threading.active_count() == before
    with pytest.raises(lcsdk.Error, match="closed"):
        color_recognizer(create_frame("red"))


def test_result_fields_are_builtin_types(color_recognizer):
    values = dataclasses.astuple(color_recognizer(create_frame("red")))
    assert {type(value) for value in values} <= {bool, str, int, float, type(None)}


def test_uncalibrated_model_rejects_blank_frame(color_model_path):
    settings = {**synthetic.COLOR_SETTINGS, "threshold": -100}
    result = lcsdk.Recognizer(color_model_path, device="cpu", **settings)(
        np.zeros((48, 64, 3), np.uint8)
    )
    assert (result.known, result.blank) == (False, True)


def test_bytes_are_an_encoded_file(color_recognizer, tmp_path):
    path = tmp_path / "red.png"
    Image.fromarray(synthetic.create_frame("red")[..., ::-1]).save(path)
    assert color_recognizer(path.read_bytes()) == color_recognizer(path)
    valid, invalid = color_recognizer.batch([bytearray(path.read_bytes()), b"text"])
    assert valid.label == "red"
    assert invalid.error.startswith("cannot read the 4 bytes: it is not a JPEG")
    with pytest.raises(lcsdk.Error, match="expected a list of images"):
        color_recognizer.batch(path.read_bytes())


def test_top_k_lists_the_highest_logits(color_recognizer):
    frame = synthetic.create_frame("green")
    (logits,) = color_recognizer.logits([frame])
    result = color_recognizer(frame, top_k=2)
    assert result.top_k == (("green", logits[1]), ("red", logits[0]))
    assert (result.label, result.score) == ("green", color_recognizer(frame).score)
    assert len(color_recognizer.batch([frame], top_k=9)[0].top_k) == 3
    with pytest.raises(lcsdk.Error, match="top_k must be a positive integer; got 0"):
        color_recognizer(frame, top_k=0)


def test_to_dict_is_strict_json(color_recognizer):
    results = color_recognizer.batch([synthetic.create_frame("red"), "missing.png"])
    red, failed = (json.loads(json.dumps(r.to_dict(), allow_nan=False)) for r in results)
    assert (red["label"], red["score"], red["p_value"]) == ("red", results[0].score, None)
    assert (failed["label"], failed["score"], failed["background"]) == (None, None, False)


def test_embed_returns_the_input_of_the_last_layer(color_recognizer):
    frames = [synthetic.create_frame(color) for color in synthetic.COLORS]
    expected = color_recognizer.embed(frames) @ synthetic.COLOR_WEIGHT.T + synthetic.COLOR_BIAS
    np.testing.assert_allclose(color_recognizer.logits(frames), expected, atol=1e-5)


def test_p_value_is_uniform_after_calibration(color_recognizer, tmp_path):
    color_recognizer.calibrate(synthetic.create_scenes(200))
    color_recognizer.save(path := tmp_path / "colors.lcsdk")
    scenes = synthetic.create_scenes(200, first_seed=1000)
    p_values = [result.p_value for result in lcsdk.Recognizer(path, device="cpu").batch(scenes)]
    np.testing.assert_allclose(np.quantile(p_values, [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.1)
    other_score = lcsdk.Recognizer(path, device="cpu", score="cubic", threshold=0)
    assert other_score(scenes[0]).p_value is None
