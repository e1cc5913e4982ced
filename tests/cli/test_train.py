"""`lcsdk train`, `cluster` and `info`, on a synthetic backbone."""

import json
import shutil

import pytest
from click.testing import CliRunner

import lcsdk
from lcsdk.cli import main
from lcsdk.storage import archive
from tests.support import synthetic
from tests.support.training_data import build_embedding_model, write_classes, write_images


def invoke(command, exit_code=0):
    result = CliRunner().invoke(main, command, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_records(command):
    return [json.loads(line) for line in invoke(f"{command} --json").stdout.splitlines()]


@pytest.fixture(autouse=True)
def trained_bundle(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LCSDK_CACHE", str(tmp_path / "cache"))
    synthetic.save_model(build_embedding_model(), "cells.onnx")
    write_classes(tmp_path / "images", "Apple", "Pear")
    write_images(tmp_path / "empty", "Table")
    command = "train images --background empty --backbone cells.onnx --preprocess unit -o a.lcsdk"
    assert "100.0% of 60 images, cross-validated" in invoke(command).stdout


def test_labeling_loop(tmp_path):
    for kind, count in ("Plum", 25), ("Stone", 15):
        write_images(tmp_path / "saved", kind, count)
    write_images(tmp_path / "saved" / "camera2", "Plum", 1, first_seed=99)
    (tmp_path / "saved/camera2/Plum99.png").rename("saved/camera2/Plum0.png")
    (tmp_path / "saved" / "corrupt.png").touch()
    groups = read_records("cluster saved --model a.lcsdk -o groups")
    assert [len(group["images"]) for group in groups] == [26, 15]
    assert len(list(tmp_path.glob("groups/group-01/Plum*.png"))) == 26
    assert "not an empty directory" in invoke("cluster saved -o groups", exit_code=2).stderr

    shutil.move("groups/group-01", "groups/Plum")
    shutil.move("groups/group-02", "rejects")
    shutil.rmtree("images")
    invoke("train groups --unknown rejects --remove-class Pear --model a.lcsdk -o a.lcsdk")
    (record,) = read_records("info a.lcsdk")
    assert record["labels"] == ["Apple", "Plum"]
    assert record["training"] == {
        "backbone": "cells.onnx",
        "image_counts": [30, 26],
        "unknown_count": 15,
        "background_count": 30,
    }
    assert "2: Apple (30), Plum (26)" in invoke("info a.lcsdk").stdout


def test_cluster_keeps_every_file_with_a_shared_name(tmp_path):
    names = "a/x.png", "b/X.png", "c/x-1.png", "d/x.png", "e/x-3.png", "f/x.png"
    sources = sorted(tmp_path.glob("images/Pear/*"))[: len(names)]
    for source, name in zip(sources, names, strict=True):
        (tmp_path / "saved" / name).parent.mkdir(parents=True)
        shutil.copy(source, tmp_path / "saved" / name)
    invoke("cluster saved --model a.lcsdk --groups 1 -o groups")
    copies = list(tmp_path.glob("groups/group-01/*"))
    assert len({path.name.lower() for path in copies}) == len(names)
    assert {path.read_bytes() for path in copies} == {path.read_bytes() for path in sources}


def test_predict_shows_background_p_value_and_top_k():
    command = "predict --device cpu --model a.lcsdk images/Pear/Pear0.png empty/Table0.png"
    pear, table = read_records(f"{command} --top-k 2")
    assert (pear["label"], pear["background"], table["background"]) == ("Pear", False, True)
    assert 0 < pear["p_value"] <= 1
    assert [label for label, _ in pear["top_k"]] == ["Pear", "Apple"]
    assert invoke(command).stdout.splitlines()[2].startswith("empty")


def test_interrupted_save_leaves_the_earlier_bundle(tmp_path, monkeypatch):
    before = (tmp_path / "a.lcsdk").read_bytes()
    write_member = archive.zipfile.ZipFile.writestr

    def interrupt(file, entry, data):
        if entry.filename == "training/embeddings":
            raise KeyboardInterrupt
        write_member(file, entry, data)

    monkeypatch.setattr(archive.zipfile.ZipFile, "writestr", interrupt)
    invoke("train --model a.lcsdk --remove-class Pear -o a.lcsdk", exit_code=130)
    assert (tmp_path / "a.lcsdk").read_bytes() == before
    assert not list(tmp_path.glob(".lcsdk-*"))


@pytest.mark.parametrize("output", ["cells.onnx", "images/Pear/Pear0.png"])
def test_output_never_replaces_an_input(output):
    command = f"train images --backbone cells.onnx --preprocess unit --overwrite -o {output}"
    assert "would destroy an input" in invoke(command, exit_code=2).stderr


def test_info_describes_an_uncalibrated_onnx_file(color_model_path):
    output = invoke(f"info {color_model_path}").stdout
    assert "16 x 16 x 3, nchw, float32" in output
    assert "Threshold   none" in output


def test_training_without_model_keeps_a_bundle_with_other_classes(tmp_path):
    original_bytes = (tmp_path / "a.lcsdk").read_bytes()
    shutil.rmtree("images/Pear")
    command = "train images --backbone cells.onnx --preprocess unit -o a.lcsdk"
    assert "Pear" in invoke(command, exit_code=2).stderr
    assert (tmp_path / "a.lcsdk").read_bytes() == original_bytes
    invoke(f"{command} --overwrite")
    invoke(command)
    assert "Pear" not in invoke("info a.lcsdk").stdout


def test_no_writer_drops_a_trained_class_by_default(tmp_path, color_recognizer, monkeypatch):
    original_bytes = (tmp_path / "a.lcsdk").read_bytes()
    monkeypatch.setenv("HOME", str(tmp_path))
    invoke("train --model a.lcsdk --remove-class Pear -o b.lcsdk")
    color_recognizer.save("colors.lcsdk")
    for command in (
        "train --model b.lcsdk -o ~/a.lcsdk",
        "calibrate --model colors.lcsdk --known images -o a.lcsdk",
    ):
        assert "Pear" in invoke(command, exit_code=2).stderr
    for recognizer in lcsdk.train(model="b.lcsdk"), color_recognizer:
        with pytest.raises(lcsdk.Error, match=r"Pear.*would be lost"):
            recognizer.save("a.lcsdk")
    assert (tmp_path / "a.lcsdk").read_bytes() == original_bytes
    color_recognizer.save("a.lcsdk", overwrite=True)
    assert "Pear" not in invoke("info a.lcsdk").stdout


def test_removed_or_respelled_class_needs_no_overwrite(tmp_path):
    (tmp_path / "images/Apple").rename("images/APPLE")
    invoke("train images --background empty --backbone cells.onnx --preprocess unit -o a.lcsdk")
    updated = lcsdk.train(model=lcsdk.train(model="a.lcsdk", remove_classes="pear"))
    updated.save("a.lcsdk")
    assert lcsdk.Recognizer("a.lcsdk", device="cpu").labels == ("APPLE",)
