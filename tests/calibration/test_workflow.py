import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import lcsdk
from lcsdk.calibration import int8, scoring
from lcsdk.calibration.split import split_samples
from lcsdk.images.dataset import find_images
from lcsdk.models.load import load_model
from lcsdk.scoring.decision import SCORES
from tests.support import requirements, synthetic
from tests.support.synthetic import create_scene, create_scenes

GRAYS = [create_scene("gray", n) for n in range(40)]


@pytest.fixture
def uncalibrated(color_model_path):
    return lcsdk.Recognizer(
        color_model_path, device="cpu", preprocess="unit", labels=synthetic.COLORS
    )


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for n, frame in enumerate(create_scenes(300)):
        (root / synthetic.COLORS[n % 3]).mkdir(exist_ok=True)
        Image.fromarray(frame[..., ::-1]).save(root / synthetic.COLORS[n % 3] / f"{n}.png")
    return root


@given(st.integers(89, 3000), st.booleans())
def test_tuning_and_held_out_sets_are_disjoint(count, tune):
    split = split_samples(range(count), 0.05, 0.95, tune)
    assert sorted(split.tuning + split.held_out) == list(range(count))
    assert len(split.held_out) >= 59
    assert len(split.tuning) >= (30 if tune else 0)
    assert bool(split.range_sample_count) >= (count >= 300)


def test_threshold_derives_from_held_out_engine_scores(uncalibrated):
    known = create_scenes(100)
    report = uncalibrated.calibrate(known, GRAYS)
    held_out = [known[n] for n in split_samples(range(100), 0.05, 0.95, True).held_out]
    scores = [result.score for result in uncalibrated.batch(held_out)]
    assert uncalibrated.threshold == report.threshold == pytest.approx(lcsdk.find_threshold(scores))
    assert (
        uncalibrated.score
        == report.score
        == scoring.select_score(report.auroc, report.tuning_photos, False)
    )
    assert (
        np.mean([result.known for result in uncalibrated.batch(create_scenes(600, 1000))]) >= 0.95
    )
    assert (
        report.caught == np.mean([not result.known for result in uncalibrated.batch(GRAYS)]) > 0.9
    )
    assert "average over the classes" in str(report)


@pytest.mark.parametrize("score", SCORES)
def test_requested_score_is_used(color_model_path, score):
    recognizer = lcsdk.Recognizer(color_model_path, device="cpu", preprocess="unit", score=score)
    assert recognizer.calibrate(create_scenes(100)).score == recognizer.score == score
    has_neighbors = getattr(recognizer.model.get_calibration("fp32").statistics, "neighbours", None)
    assert (has_neighbors is not None) == (score == "nearest")


def test_too_few_images_error_states_required_count(uncalibrated, color_model_path):
    with pytest.raises(lcsdk.Error, match=r"70 distinct.*59.*100 is enough.*300"):
        uncalibrated.calibrate(create_scenes(70))
    with pytest.raises(lcsdk.Error, match="needs 299"):
        uncalibrated.calibrate(create_scenes(100), false_reject=0.01)
    given_score = lcsdk.Recognizer(color_model_path, device="cpu", preprocess="unit", score="exp")
    assert given_score.calibrate(create_scenes(59)).threshold_photos == 59


def test_near_duplicates_count_once(uncalibrated):
    noise = np.random.default_rng(0).integers(0, 5, (5, 48, 64, 3), np.uint8)
    burst = [
        np.roll(frame, n % 2, axis=1) // 2 + noise[n]
        for frame in create_scenes(40)
        for n in range(5)
    ]
    with pytest.raises(lcsdk.Error, match=r"(?s)40 distinct.*160 near-duplicates"):
        uncalibrated.calibrate(burst)


def test_adjacent_video_frames_count_once(uncalibrated, data_directory):
    cv2 = requirements.require_module("cv2")
    video = cv2.VideoCapture(str(data_directory / "data/video/bottle-detection.mp4"))
    with pytest.raises(lcsdk.Error, match="near-duplicates"):
        uncalibrated.calibrate(video.read()[1] for _ in range(300))


def test_small_objects_on_one_background_are_distinct(uncalibrated):
    frames = [np.kron(create_scene("red", 0), np.ones((2, 2, 1), np.uint8)) for _ in range(100)]
    for frame, small_object in zip(frames, create_scenes(100, 1), strict=True):
        frame[30:54, 40:72] = small_object[::2, ::2] * 3
    assert len(uncalibrated.calibrate(frames).duplicates) <= 5


def test_unreadable_and_blank_images_are_excluded_and_blank_frames_rejected(uncalibrated, tmp_path):
    red = np.broadcast_to(np.array([0, 0, 255], np.uint8), (48, 64, 3))
    report = uncalibrated.calibrate([*create_scenes(100), red, tmp_path / "gone.jpg"], GRAYS)
    assert (report.blank, len(report.unreadable)) == (["image 100"], 1)
    dim_noise = np.random.default_rng(0).integers(0, 12, red.shape, np.uint8)
    for result in uncalibrated.batch([red, red - red // 255 * dim_noise, dim_noise]):
        assert (result.known, result.blank, result.error) == (False, True, None)


def test_report_starts_with_warning_on_low_unknown_recall(uncalibrated):
    assert str(uncalibrated.calibrate(create_scenes(100), create_scenes(400, 5000))).startswith(
        "WARNING"
    )
    assert "WARNING" not in str(uncalibrated.calibrate(create_scenes(100), GRAYS))


def test_saturated_score_is_excluded(tmp_path):
    def build_saturated_graph(editor, image):
        return synthetic.add_color_logits(
            editor, editor.add_node("Mul", image, editor.add_constant(9, np.float32))
        )

    path = synthetic.save_model(
        synthetic.build_model(build_saturated_graph), tmp_path / "confident.onnx"
    )
    report = lcsdk.Recognizer(path, device="cpu", preprocess="unit").calibrate(create_scenes(100))
    assert "softmax" not in report.auroc
    assert "exp" in report.auroc


def test_boxes_and_roi_calibrate_as_crops(uncalibrated):
    crops = create_scenes(100)
    expected = uncalibrated.calibrate(crops).threshold
    frames = [np.hstack(crops[n : n + 2]) for n in range(0, 100, 2)]
    boxes = np.array([[0, 0, 64, 48], [64, 0, 128, 48]])
    assert uncalibrated.calibrate([(frame, boxes) for frame in frames]).threshold == expected
    framed = [np.hstack([GRAYS[0], crop]) for crop in crops]
    assert uncalibrated.calibrate(framed, roi=boxes[1]).threshold == expected


def test_recipe_search_uses_labeled_directories(color_model_path, image_directory):
    recognizer = lcsdk.Recognizer(color_model_path, device="cpu", labels=synthetic.COLORS)
    report = recognizer.calibrate(image_directory)
    assert recognizer.preprocess.order == "rgb"
    assert report.recipes[0].accuracy == 1
    assert "log p(true class)" in str(report)


@pytest.mark.parametrize(
    ("labels", "message"),
    [(None, "subdirectory"), (("green", "blue", "red"), "better than chance")],
)
def test_ambiguous_recipe_raises_with_candidates(
    color_model_path, image_directory, labels, message
):
    with pytest.raises(lcsdk.Error, match=f"(?s){message}.*--preprocess.*best candidates"):
        lcsdk.Recognizer(color_model_path, device="cpu", labels=labels).calibrate(image_directory)


@pytest.mark.parametrize(
    ("file", "labels", "recipe"),
    [
        ("traffic_signs/gtsrb_model.onnx", "labels.txt", "unit"),
        ("waste/model.onnx", "model_info.json", "imagenet,fit=stretch"),
    ],
)
def test_small_dataset_error_lists_correct_recipe(data_directory, tmp_path, file, labels, recipe):
    path = data_directory / "data/models" / file
    recognizer = lcsdk.Recognizer(path, device="cpu", labels=path.parent / labels)
    for row in (path.parent / "expected.csv").read_text().splitlines()[1:]:
        name, label = row.split(",")[:2]
        (tmp_path / str(recognizer.labels.index(label))).mkdir(exist_ok=True)
        (tmp_path / str(recognizer.labels.index(label)) / name).symlink_to(
            path.parent / "samples" / name
        )
    with pytest.raises(lcsdk.Error, match=f"(?s)too few.*--preprocess.*\n  {recipe} "):
        recognizer.calibrate(tmp_path)


@pytest.fixture
def network_path(tmp_path):
    return synthetic.save_model(synthetic.build_small_network(), tmp_path / "network.onnx")


def test_int8_has_separate_threshold(network_path):
    recognizer = lcsdk.Recognizer(network_path, device="cpu", preprocess="unit", precision="int8")
    report = recognizer.calibrate(create_scenes(300), GRAYS)
    assert recognizer.precision == report.precision == "int8"
    assert 0 <= report.changed_decisions < 20
    assert recognizer.threshold != recognizer.model.get_rule("fp32").threshold


@pytest.mark.parametrize("cause", ["slower", "worse", "few"])
def test_int8_is_rejected_unless_verified(network_path, monkeypatch, cause):
    measure_ranges = int8.measure_int8_ranges
    if cause == "worse":
        monkeypatch.setattr(
            int8,
            "measure_int8_ranges",
            lambda *a: {n: (0, 300 * r[1]) for n, r in measure_ranges(*a).items()},
        )
    monkeypatch.setattr(int8, "_MIN_SPEEDUP", 1000 if cause == "slower" else 0)
    recognizer = lcsdk.Recognizer(network_path, device="cpu", preprocess="unit")
    report = recognizer.calibrate(create_scenes(150 if cause == "few" else 300), GRAYS)
    assert (recognizer.precision, recognizer.model.ranges) == ("fp32", {})
    reason = {"slower": "speed", "worse": "AUROC|another class", "few": "300 images"}[cause]
    assert any(word in report.notes[-1] for word in reason.split("|"))


def test_changing_the_score_or_recipe_never_keeps_the_threshold(uncalibrated, tmp_path):
    uncalibrated.calibrate(create_scenes(100))
    thresholds = {
        load_model(uncalibrated.model, tmp_path, score=s).get_rule("fp32").threshold
        for s in ("exp", "cubic")
    }
    assert len(thresholds) == 2
    assert (
        load_model(uncalibrated.model, tmp_path, preprocess="unit").get_rule("fp32").threshold
        == uncalibrated.threshold
    )
    assert (
        load_model(uncalibrated.model, tmp_path, preprocess="unit,order=bgr").get_rule("fp32")
        is None
    )


@pytest.mark.parametrize(
    ("ranking", "expected_for_real", "expected_for_synthetic"),
    [
        ({"nearest": 0.97, "blend": 0.95}, "blend", "blend"),
        ({"nearest": 0.97, "blend": 0.85}, "nearest", "nearest"),
        ({"nearest": 0.97, "exp": 0.96, "blend": 0.95}, "exp", "blend"),
        ({"exp": 0.951, "blend": 0.95}, "exp", "blend"),
        # The standard error of 0.95 over 60 images is 0.028.
        ({"exp": 0.977, "blend": 0.95}, "exp", "blend"),
        ({"exp": 0.979, "blend": 0.95}, "exp", "exp"),
        ({"exp": 1.0, "blend": 1.0}, "exp", "blend"),
        ({"gen": 0.951, "exp": 0.95}, "gen", "gen"),
    ],
)
def test_score_selection_discounts_sampling_error(
    ranking, expected_for_real, expected_for_synthetic
):
    assert scoring.select_score(ranking, 60, False) == expected_for_real
    assert scoring.select_score(ranking, 60, True) == expected_for_synthetic


def test_blend_wins_a_tie_only_on_synthetic_unknowns(uncalibrated, monkeypatch):
    monkeypatch.setattr(scoring, "rank_scores", lambda *_: {"exp": 0.86, "blend": 0.85})
    model = uncalibrated.model
    assert uncalibrated.calibrate(create_scenes(100), GRAYS).score == "exp"
    report = lcsdk.Recognizer(model, device="cpu").calibrate(create_scenes(100))
    assert report.score == "blend"
    assert "exp is chosen only when its lead exceeds" in str(report)


@given(*[st.lists(st.integers(0, 9), min_size=1, max_size=20)] * 2)
def test_auroc_matches_pairwise_comparison(known, unknown):
    wins = [(a > b) + (a == b) / 2 for a in known for b in unknown]
    assert scoring.compute_auroc(np.array(known), np.array(unknown)) == pytest.approx(np.mean(wins))


def test_calibrate_command_writes_usable_bundle(
    run_cli, color_model_path, image_directory, tmp_path
):
    (tmp_path / "labels.txt").write_text("\n".join(synthetic.COLORS))
    command = (
        "calibrate",
        "--model",
        color_model_path,
        "--known",
        image_directory,
        "--labels",
        tmp_path / "labels.txt",
    )
    process_result = run_cli(*command, "-o", tmp_path / "mine.lcsdk", "--json")
    assert process_result.returncode == 0, process_result.stderr
    image_path = next(find_images(image_directory / "green"))
    record = json.loads(
        run_cli("predict", image_path, "--model", tmp_path / "mine.lcsdk", "--json").stdout
    )
    assert (record["closest"], record["threshold"]) == (
        "green",
        json.loads(process_result.stdout)["threshold"],
    )
    rejected = run_cli(*command, "-o", color_model_path)
    assert (rejected.returncode, "destroy an input" in rejected.stderr) == (2, True)


def test_nv12_plane_pairs_are_not_read_as_frames_with_boxes(uncalibrated):
    chroma = np.full((24, 32, 2), 128, np.uint8)
    planes = ((image[..., 0].copy(), chroma) for image in create_scenes(100))
    report = uncalibrated.calibrate(planes, pixels="nv12")
    assert report.tuning_photos + report.threshold_photos == 100
