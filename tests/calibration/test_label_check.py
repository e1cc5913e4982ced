"""Calibration measures accuracy, and fails where the labeled images contradict the model."""

import shutil

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lcsdk
from lcsdk.calibration.label_check import check_labels
from lcsdk.cli import main
from tests.support import synthetic

DIGITS = [str(digit) for digit in range(10)]


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("labeled")
    for color in synthetic.COLORS:
        (root / color).mkdir()
        for seed in range(50):
            Image.fromarray(synthetic.create_scene(color, seed)[..., ::-1]).save(
                root / color / f"{seed}.png"
            )
    return root


@pytest.fixture
def directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "known")


def calibrate_directory(model_path, directory, labels=synthetic.COLORS, preprocess="unit"):
    settings = {"labels": labels, "preprocess": preprocess}
    with lcsdk.Recognizer(model_path, device="cpu", **settings) as recognizer:
        return recognizer.calibrate(directory)


def simulate_predictions(expected, accuracy, class_count, seed=0):
    rng = np.random.default_rng(seed)
    guesses = rng.integers(class_count, size=len(expected))
    return np.where(rng.random(len(expected)) < accuracy, expected, guesses)


@given(st.integers(2, 500), st.integers(59, 1000), st.floats(0.6, 1), st.integers(0, 99))
def test_correct_labels_pass_at_any_class_balance(class_count, image_count, accuracy, seed):
    rng = np.random.default_rng(seed)
    expected = rng.choice(class_count, image_count, p=rng.dirichlet([0.3] * class_count))
    predicted = simulate_predictions(expected, accuracy, class_count, seed)
    check_labels(predicted, expected, [str(index) for index in range(class_count)])


@given(st.permutations(range(10)).filter(lambda order: order != sorted(order)))
def test_any_other_label_order_is_named(order):
    expected = np.arange(300) % 10
    predicted = simulate_predictions(np.array(order)[expected], 0.9, 10)
    with pytest.raises(lcsdk.Error, match=", ".join(map(str, np.argsort(order)))):
        check_labels(predicted, expected, DIGITS)


@pytest.mark.parametrize("class_count", [12, 300])
def test_text_order_of_numbered_directories_is_named(class_count):
    labels, expected = [str(index) for index in range(class_count)], np.arange(360) % class_count
    predicted = np.array([sorted(labels).index(labels[index]) for index in expected])
    with pytest.raises(lcsdk.Error, match=r"100\.0% if .* sorted as text: 0, 1, 10, (11|100), "):
        check_labels(predicted, expected, labels)


@pytest.mark.parametrize(
    "predicted", [np.zeros(300, int), simulate_predictions(np.arange(300) % 10, 0.05, 10)]
)
def test_accuracy_near_chance_is_an_error(predicted):
    with pytest.raises(lcsdk.Error, match=r"accuracy .* is 1\d\.\d%, and chance gives 10\.0%"):
        check_labels(predicted, np.arange(300) % 10, DIGITS)


def test_confusion_of_two_classes_is_not_an_order_error():
    expected = np.arange(300) % 10
    check_labels(np.where(expected == 1, 7, expected), expected, DIGITS)


def test_report_states_accuracy(color_model_path, directory):
    for seed in range(3):
        (directory / f"red/{seed}.png").rename(directory / f"blue/red{seed}.png")
    (directory / "green/0.png").rename(directory / "loose.png")
    report = calibrate_directory(color_model_path, directory)
    assert (report.accuracy, report.labeled_count) == (146 / 149, 149)
    assert "Accuracy   98.0% of 149 labeled images" in str(report)


def test_command_writes_no_bundle_for_shifted_labels(color_model_path, directory, tmp_path):
    (tmp_path / "labels.txt").write_text("green\nblue\nred")
    options = [
        "--model",
        color_model_path,
        "--known",
        directory,
        "--labels",
        tmp_path / "labels.txt",
    ]
    options += ["--preprocess", "unit", "--device", "cpu", "-o", tmp_path / "out.lcsdk"]
    result = CliRunner().invoke(main, ["calibrate", *map(str, options)])
    assert (result.exit_code, (tmp_path / "out.lcsdk").exists()) == (1, False)
    assert "is 0.0%" in result.stderr
    assert "red, green, blue" in result.stderr


def test_command_never_replaces_an_input_image(color_model_path, directory):
    options = ["--model", color_model_path, "--known", directory, "-o", directory / "red/0.png"]
    result = CliRunner().invoke(main, ["calibrate", *map(str, options), "--overwrite"])
    assert (result.exit_code, "destroy an input" in result.stderr) == (2, True)


def test_subdirectory_that_names_no_class_is_an_error(color_model_path, directory):
    shutil.copytree(directory / "green", directory / "Lime")
    with pytest.raises(lcsdk.Error, match=r"others do: Lime\. .*--unknown.*train a model"):
        calibrate_directory(color_model_path, directory)


def test_report_starts_with_unlabeled_notice(color_model_path, directory):
    report = calibrate_directory(color_model_path, directory, labels=["a", "b", "c"])
    first_line = str(report).splitlines()[0]
    assert ("unlabeled" in first_line, "blue, green, red" in first_line) == (True, True)
    assert report.accuracy is None


def test_report_lists_dangling_link_and_class_without_images(color_model_path, directory):
    shutil.rmtree(directory / "blue")
    (directory / "blue").symlink_to(directory / "absent")
    report = calibrate_directory(color_model_path, directory)
    assert report.missing_classes == ["blue"]
    assert "does not cover (1): blue" in str(report)
    assert [str(directory / "blue") in reason for reason in report.unreadable] == [True]


def test_recipe_search_does_not_reward_saturated_logits(color_model_path, template_directory):
    """The model is right at any input scale, and surest of all with `raw`."""
    report = calibrate_directory(color_model_path, template_directory, preprocess=None)
    assert (report.preprocess.scale, report.preprocess.std) == (1 / 255, (1, 1, 1))


def test_recipe_search_finds_full_center_crop(tmp_path):
    """The model reads the left edge, and the class is at the left edge of the central square."""

    def build_graph(editor, image):
        bounds = (editor.add_constant([value], np.int64) for value in (0, 1, 3))
        return synthetic.add_color_logits(editor, editor.add_node("Slice", image, *bounds))

    for index, image in enumerate(synthetic.create_scenes(300)):
        frame = np.hstack(
            [
                synthetic.create_scene("gray", index),
                synthetic.create_scene("gray", index + 300)[:, :48],
            ]
        )
        frame[:, 32:35] = image[:, :3]
        (class_directory := tmp_path / "known" / synthetic.COLORS[index % 3]).mkdir(
            0o777, True, True
        )
        Image.fromarray(frame[..., ::-1]).save(class_directory / f"{index}.png")
    model_path = synthetic.save_model(synthetic.build_model(build_graph), tmp_path / "edge.onnx")
    recipe = calibrate_directory(model_path, tmp_path / "known", preprocess=None).preprocess
    assert (recipe.fit, recipe.crop_fraction) == ("crop", 1)
