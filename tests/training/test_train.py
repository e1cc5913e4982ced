"""`lcsdk.train`, on a synthetic backbone."""

import json
import pickle
import shutil
import unicodedata
import zipfile
from functools import partial

import numpy as np
import onnx
import pytest
from PIL import Image

import lcsdk
from lcsdk.adapters.onnx_runtime import open_session
from lcsdk.backends.cpu import compiler
from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.errors import InputError, ModelError, SettingError
from lcsdk.evaluation.report import write_report
from lcsdk.evaluation.study import run_study
from lcsdk.images.dataset import find_images
from lcsdk.models.export import export_onnx
from lcsdk.training import dataset
from tests.support import requirements, synthetic
from tests.support.training_data import (
    FEATURE_COUNT,
    build_embedding_model,
    create_image,
    create_images,
    write_classes,
    write_images,
)

update = partial(lcsdk.train, device="cpu")


def get_labels(recognizer, kind, count=100):
    return [result.label for result in recognizer.batch(create_images(kind, count))]


def test_bundle_recognizes_its_classes_and_rejects_others(bundle_path):
    recognizer = lcsdk.Recognizer(bundle_path, device="cpu")
    assert recognizer.labels == ("Apple", "Lemon", "Pear")
    labels = {kind: get_labels(recognizer, kind) for kind in recognizer.labels}
    assert sum(labels[kind].count(kind) for kind in labels) >= 285
    assert set(get_labels(recognizer, "Stone")) == {None}
    assert recognizer.embed(create_images("Apple", 3)).shape == (3, FEATURE_COUNT)
    assert pickle.loads(pickle.dumps(recognizer))(create_image("Pear", 0)).label == "Pear"


def test_p_values_are_spread_for_known_images_and_zero_for_unknown_ones(bundle_path):
    recognizer = lcsdk.Recognizer(bundle_path, device="cpu")
    p_values = [result.p_value for result in recognizer.batch(create_images("Apple", 200))]
    assert min(p_values) < 0.1 < 0.9 < max(p_values) <= 1
    assert recognizer(create_image("Stone", 0)).p_value == 0


def test_single_class(train_new, tmp_path):
    recognizer = train_new(write_classes(tmp_path / "one", "Apple", count=10))
    assert get_labels(recognizer, "Apple").count("Apple") > 80
    assert set(get_labels(recognizer, "Stone")) == {None}
    assert "needs 59 distinct scenes and there are 10" in str(recognizer.training_report)


def test_update_without_the_old_images_equals_training_on_all(
    train_new, bundle_path, image_directory, tmp_path
):
    more = write_classes(tmp_path / "more", "Plum", "Pear", count=12, first_seed=100)
    shutil.copytree(more, image_directory, dirs_exist_ok=True)
    expected = train_new(image_directory)
    shutil.rmtree(image_directory)
    actual = update(more, model=bundle_path)
    assert actual.labels == ("Apple", "Lemon", "Pear", "Plum")
    assert actual.threshold == pytest.approx(expected.threshold, abs=1e-3)
    images = create_images("Plum", 5) + create_images("Apple", 5)
    np.testing.assert_allclose(actual.logits(images), expected.logits(images), atol=1e-3)


def test_update_compiles_no_backbone_and_inherits_the_settings(
    train_new, image_directory, tmp_path, monkeypatch
):
    model = train_new(image_directory, false_reject=0.2).model
    monkeypatch.delattr(compiler, "compile_model")
    more = write_classes(tmp_path / "more", "Plum")
    recognizer = update(more, model=model, cache_dir=tmp_path / "cache")
    assert get_labels(recognizer, "Plum").count("Plum") > 60
    assert recognizer.training_report.false_reject == 0.2


def test_class_names_match_in_any_case_and_normal_form(train_new, tmp_path):
    write_images(tmp_path / "first" / "Crème", "Apple")
    write_images(tmp_path / "second" / unicodedata.normalize("NFD", "CRÈME"), "Apple", 2, 50)
    recognizer = update(tmp_path / "second", model=train_new(tmp_path / "first").model)
    assert [(c.label, c.image_count) for c in recognizer.training_report.classes] == [("Crème", 32)]


def test_remove_class(bundle_path):
    recognizer = update(model=bundle_path, remove_classes=["lemon"])
    assert recognizer.labels == ("Apple", "Pear")
    assert set(get_labels(recognizer, "Lemon")) == {None}
    assert get_labels(recognizer, "Pear").count("Pear") > 90
    assert not any("Lemon" in name for name in recognizer.model.training.images.names)
    with pytest.raises(SettingError, match="no class 'Lime' to remove, only Apple, Lemon, Pear"):
        update(model=bundle_path, remove_classes="Lime")
    with pytest.raises(InputError, match="1 to 1000 classes; got 0"):
        update(model=bundle_path, remove_classes=["Apple", "Lemon", "Pear"])


def test_unknown_examples_reject_a_lookalike(bundle_path, tmp_path):
    def create_lookalike(seed):
        image = create_image("Apple", seed)
        image.paste((255, 0, 255), (0, 0, 8, 8))
        return image

    (tmp_path / "mistakes").mkdir()
    for seed in range(100, 120):
        create_lookalike(seed).save(tmp_path / "mistakes" / f"{seed}.png")
    lookalikes = [create_lookalike(seed) for seed in range(200, 300)]
    before = lcsdk.Recognizer(bundle_path, device="cpu")
    after = update(model=bundle_path, unknown=tmp_path / "mistakes")
    assert sum(result.known for result in before.batch(lookalikes)) > 30
    assert sum(result.known for result in after.batch(lookalikes)) <= 5
    assert get_labels(after, "Apple").count("Apple") > 85
    assert after.training_report.unknown_count == 20


@pytest.fixture
def background_recognizer(train_new, image_directory, tmp_path):
    """Its background directory lies among the classes, and must not become one."""
    background = write_images(image_directory / "empty", "Table")
    train_new(image_directory, background=background).save(tmp_path / "table.lcsdk")
    return lcsdk.Recognizer(tmp_path / "table.lcsdk", device="cpu")


def test_background_is_neither_a_class_nor_unknown(background_recognizer, tmp_path):
    more = write_classes(tmp_path / "more", "Plum")
    updated = update(more, model=background_recognizer.model, remove_classes=["Apple"])
    assert background_recognizer.labels == ("Apple", "Lemon", "Pear")
    assert updated.labels == ("Lemon", "Pear", "Plum")
    for recognizer in background_recognizer, updated:
        results = recognizer.batch(create_images("Table", 100))
        assert sum(result.background for result in results) > 85
        assert not any(result.known or result.label for result in results)
        others = recognizer.batch(create_images("Stone", 30) + create_images("Pear", 30))
        assert not any(result.background for result in others)


def test_uniform_background_is_background_and_not_blank(train_new, image_directory, tmp_path):
    (tmp_path / "empty").mkdir()
    Image.new("RGB", (32, 32), (230, 230, 230)).save(tmp_path / "empty" / "white.png")
    recognizer = train_new(image_directory, background=tmp_path / "empty")
    empty, covered = (recognizer(Image.new("RGB", (32, 32), (v, v, v))) for v in (225, 5))
    assert (empty.background, empty.blank, empty.known) == (True, False, False)
    assert (covered.background, covered.blank, covered.known) == (False, True, False)


def test_export_gives_the_same_decisions(background_recognizer):
    images = [create_image(kind, 1000) for kind in ("Apple", "Pear", "Table", "Stone")]
    resized = [np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR)) for image in images]
    batch = np.array(resized, np.float32).transpose(0, 3, 1, 2) / 255
    session = open_session(export_onnx(background_recognizer.model).SerializeToString())
    index, score, known, background = session.run(None, {"image": batch})
    results = background_recognizer.batch(images)
    assert index.tolist() == [result.index for result in results]
    assert known.tolist() == [result.known for result in results] == [True, True, False, False]
    assert background.tolist() == [result.background for result in results]
    assert background.tolist() == [False, False, True, False]
    np.testing.assert_allclose(score, [result.score for result in results], atol=0.1)


def test_roi_is_stored_and_applies_to_updates(train_new, image_directory, tmp_path):
    def create_frame(image, seed):
        frame = Image.new("RGB", (64, 32))
        frame.paste(image)
        frame.paste(create_image(f"Clutter{seed}", 0), (32, 0))
        return frame

    more = write_classes(tmp_path / "more", "Plum")
    for seed, path in enumerate(sorted(tmp_path.rglob("*.png"))):
        create_frame(Image.open(path), seed).save(path)
    recognizer = update(more, model=train_new(image_directory, roi=(0, 0, 32, 32)))
    assert recognizer.model.roi.box == (0, 0, 32, 32)
    frame = create_frame(create_image("Plum", 0), 999)
    stored = recognizer.model.training.images.embeddings[90]
    np.testing.assert_allclose(recognizer.embed([frame])[0], stored, atol=1e-3)
    with pytest.raises(SettingError, match="keeps the model's ROI"):
        update(model=recognizer, roi=(0, 0, 8, 8))


def test_recipe_is_fixed_and_labels_exclude_the_background(background_recognizer):
    with pytest.raises(SettingError, match="was trained with the recipe"):
        lcsdk.Recognizer(background_recognizer.model, preprocess="imagenet")
    renamed = lcsdk.Recognizer(background_recognizer.model, device="cpu", labels=["a", "b", "c"])
    assert renamed(create_image("Pear", 0)).label == "c"
    assert renamed(create_image("Table", 0)).background


def test_study_compares_the_trained_score(background_recognizer, tmp_path):
    known = write_classes(tmp_path / "known", "Apple", "Lemon", "Pear", first_seed=100)
    study = run_study(background_recognizer, known, write_images(tmp_path / "other", "Stone"))
    assert study.summaries["max"].auroc == 1
    write_report(study, tmp_path / "report.html")


def test_report_names_mislabeled_images_and_confused_classes(train_new, image_directory):
    create_image("Pear", 500, noise=10).save(image_directory / "Apple" / "wrong.png")
    report = train_new(image_directory).training_report
    assert [(i.name, i.predicted) for i in report.mislabeled] == [("Apple/wrong.png", "Pear")]
    assert [(c.label, c.predicted, c.image_count) for c in report.confusions] == [
        ("Apple", "Pear", 1)
    ]
    assert [entry.accuracy for entry in report.classes] == [30 / 31, 1, 1]
    assert "an estimate, not a guarantee" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["accuracy"] == 90 / 91


def test_unusable_files_are_reported_and_skipped(train_new, image_directory):
    (image_directory / "Apple" / "corrupt.jpg").write_bytes(b"\xff\xd8\xff not a JPEG")
    (image_directory / "Apple" / "link.jpg").symlink_to("missing.jpg")
    Image.new("RGB", (32, 32)).save(image_directory / "Lemon" / "black.png")
    create_image("Apple", 99).save(image_directory / "loose.png")
    create_image("Pear", 0).save(image_directory / "Pear" / "copy.bmp")
    report = train_new(image_directory).training_report
    assert [entry.image_count for entry in report.classes] == [30, 30, 30]
    assert len(report.skipped) == 4
    for expected in "corrupt.jpg", "link.jpg", "black.png is blank", "loose.png", "counted once: 1":
        assert expected in str(report)


def test_class_with_too_few_images_is_named(train_new, image_directory):
    write_classes(image_directory, "Plum", count=9)
    with pytest.raises(InputError, match="at least 10 different images, but 'Plum' has 9"):
        train_new(image_directory)
    (image_directory / "Plum" / "empty.png").touch()
    with pytest.raises(InputError, match=r"'Plum' has 9\n.*empty.png"):
        train_new(image_directory)


def test_same_image_in_two_classes_is_named(train_new, bundle_path, image_directory, tmp_path):
    create_image("Apple", 3).save(image_directory / "Pear" / "other.bmp")
    with pytest.raises(InputError, match=r"Apple/Apple3.png \(Apple\) = Pear/other.bmp \(Pear\)"):
        train_new(image_directory)
    with pytest.raises(InputError, match=r"Lemon/Lemon0.png \(Lemon\) = x/Lemon0.png \(unknown\)"):
        update(model=bundle_path, unknown=write_images(tmp_path / "x", "Lemon", 1))


def test_other_backbone_is_named(bundle_path, backbone_path, color_model_path):
    assert update(model=bundle_path, backbone=backbone_path).labels
    for other in "vit-tiny", color_model_path:
        with pytest.raises(SettingError, match=f"backbone cells.onnx, not {other}"):
            update(model=bundle_path, backbone=other)
    with pytest.raises(ModelError, match="was not made by `lcsdk train`"):
        update(model=color_model_path)


def test_invalid_arguments(train_new, image_directory, tmp_path, monkeypatch):
    (tmp_path / "nothing").mkdir()
    with pytest.raises(SettingError, match="give a directory of images"):
        train_new()
    with pytest.raises(InputError, match="missing is not a directory"):
        train_new(tmp_path / "missing")
    with pytest.raises(InputError, match="has no subdirectories"):
        train_new(image_directory / "Apple")
    with pytest.raises(InputError, match="unknown: there are no images"):
        train_new(image_directory, unknown=tmp_path / "nothing")
    with pytest.raises(SettingError, match="false_reject"):
        train_new(image_directory, false_reject=5)
    with pytest.raises(SettingError, match="--preprocess"):
        train_new(image_directory, preprocess=None)
    with pytest.raises(ModelError, match="vit-small"):
        train_new(image_directory, backbone="vit-huge")
    monkeypatch.setattr(dataset, "MAX_IMAGE_COUNT", 50)
    with pytest.raises(InputError, match="over 50 images"):
        train_new(image_directory)


def test_second_run_embeds_only_changed_files(train_new, image_directory, monkeypatch):
    train_new(image_directory)
    create_image("Apple", 77).save(image_directory / "Apple" / "Apple0.png")
    frame_counts, compute_outputs = [], CpuBackend.compute_outputs

    def count_frames(backend, frames):
        frame_counts.append(len(frames))
        return compute_outputs(backend, frames)

    monkeypatch.setattr(CpuBackend, "compute_outputs", count_frames)
    train_new(image_directory)
    assert frame_counts == [1]


@pytest.mark.parametrize("options", [{"opset": 9}, {"opset": 19}, {"shape": (1, 3, 16, 16)}])
def test_backbones_of_any_opset_and_batch_size(train_new, image_directory, tmp_path, options):
    path = synthetic.save_model(build_embedding_model(**options), tmp_path / "other.onnx")
    recognizer = train_new(image_directory, backbone=path)
    onnx.checker.check_model(recognizer.model.graph.read())
    assert get_labels(recognizer, "Pear", 20).count("Pear") >= 18


def test_classifier_is_a_backbone_through_its_features(train_new, image_directory, tmp_path):
    path = synthetic.save_model(synthetic.build_small_network(), tmp_path / "classifier.onnx")
    recognizer = train_new(image_directory, backbone=path)
    assert recognizer.embed(create_images("Apple", 1)).shape == (1, 32)


def test_calibrate_keeps_the_training_set_and_rejects_training_images(
    background_recognizer, image_directory, tmp_path
):
    shutil.rmtree(image_directory / "empty")
    with pytest.raises(InputError, match="was trained on"):
        background_recognizer.calibrate(image_directory)
    new = write_classes(tmp_path / "new", "Apple", "Lemon", "Pear", count=120, first_seed=200)
    report = background_recognizer.calibrate(new)
    assert (report.score, report.precision) == ("max", "fp32")
    assert background_recognizer(create_image("Table", 0)).background
    assert update(model=background_recognizer.model, remove_classes=["Pear"]).labels


def test_bundle_is_format_3_and_holds_no_image_file(bundle_path):
    with zipfile.ZipFile(bundle_path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        assert archive.getinfo("training/embeddings").file_size == 90 * FEATURE_COUNT * 2
    assert manifest["version"] == 3
    assert b"\x89PNG" not in bundle_path.read_bytes()


def test_default_backbone_on_photographs(data_directory, tmp_path):
    grocery = data_directory / "data" / "grocery"
    kinds = ("Banana", "Lemon", "Milk")
    for kind in kinds:
        (tmp_path / kind).mkdir()
        for path in list(find_images(grocery / "train" / kind))[::2]:
            (tmp_path / kind / path.name).symlink_to(path)
    try:
        recognizer = update(tmp_path)
    except ModelError as error:
        if "cannot download" not in str(error):
            raise
        requirements.skip_or_fail(f"needs the backbone's weights: {error}")

    def classify_directory(directory):
        return [result.label for result in recognizer.batch(list(find_images(directory))[::4])]

    assert sum(classify_directory(grocery / "test" / kind).count(kind) for kind in kinds) >= 14
    for kind in "Garlic", "Leek", "Mushroom":
        assert classify_directory(grocery / "unknown" / kind) == [None] * 5
