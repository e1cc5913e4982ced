"""int8 for trained models, with seeded weights in place of the default backbone's."""

import numpy as np
import pytest

import lcsdk
from lcsdk.backends.cpu import encoder_quantization
from lcsdk.graph.embedding import build_vit_backbone
from lcsdk.models.model import Model
from lcsdk.training import workflow
from tests.support import training_data

IMAGES = [image for kind in ("Apple", "Lemon") for image in training_data.create_images(kind, 50)]


@pytest.fixture
def train_vit(image_directory, tmp_path, monkeypatch):
    graph = build_vit_backbone(training_data.create_vit_weights(), 64, [0.5] * 3, [0.5] * 3)
    backbone = Model("vit-small", graph, (), lcsdk.Preprocess((64, 64), mean=0.5, std=0.5))
    monkeypatch.setattr(workflow, "load_backbone", lambda *_: backbone)
    return lambda: lcsdk.train(image_directory, device="cpu", cache_dir=tmp_path / "cache")


def test_trained_bundle_runs_in_int8_and_matches_fp32(train_vit, tmp_path):
    train_vit().save(tmp_path / "fruit.lcsdk")
    default, fp32 = (
        lcsdk.Recognizer(tmp_path / "fruit.lcsdk", device="cpu", precision=precision)
        for precision in (None, "fp32")
    )
    assert (default.precision, default.threshold) == ("int8", fp32.threshold)
    errors = np.abs(default.logits(IMAGES) - fp32.logits(IMAGES))
    assert 0 < errors.max() < 0.2


def test_update_without_images_keeps_int8(train_vit):
    assert lcsdk.train(model=train_vit(), remove_classes="Pear", device="cpu").precision == "int8"


def test_calibration_sets_an_int8_threshold(train_vit):
    recognizer = train_vit()
    report = recognizer.calibrate(IMAGES)
    assert (report.precision, recognizer.precision) == ("int8", "int8")
    assert report.threshold != recognizer.model.get_rule("fp32").threshold


def test_inaccurate_int8_is_rejected_with_a_note(train_vit, monkeypatch):
    quantize = encoder_quantization.quantize_per_channel
    monkeypatch.setattr(
        encoder_quantization, "quantize_per_channel", lambda w, axis, _: quantize(w, axis, 1)
    )
    recognizer = train_vit()
    assert recognizer.precision == "fp32"
    assert "int8 is not used: its scores differ" in str(recognizer.training_report)
    assert recognizer.calibrate(IMAGES).precision == "fp32"
