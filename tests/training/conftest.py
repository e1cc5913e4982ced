from functools import partial

import pytest

import lcsdk
from tests.support import synthetic, training_data


@pytest.fixture(scope="session")
def backbone_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("backbone") / "cells.onnx"
    return synthetic.save_model(training_data.build_embedding_model(), path)


@pytest.fixture
def train_new(backbone_path, tmp_path):
    """`lcsdk.train` on the synthetic backbone, with an empty cache."""
    options = {"preprocess": "unit", "device": "cpu", "cache_dir": tmp_path / "cache"}
    return partial(lcsdk.train, backbone=backbone_path, **options)


@pytest.fixture
def image_directory(tmp_path):
    return training_data.write_classes(tmp_path / "images", "Apple", "Lemon", "Pear")


@pytest.fixture
def bundle_path(train_new, image_directory, tmp_path):
    with train_new(image_directory) as recognizer:
        recognizer.save(tmp_path / "fruit.lcsdk")
    return tmp_path / "fruit.lcsdk"
