import hashlib
import json
import re
import zipfile
from dataclasses import replace
from functools import reduce
from operator import getitem, setitem
from pathlib import Path

import numpy as np
import pytest

import lcsdk
from lcsdk.errors import ModelError
from lcsdk.images.regions import Roi
from lcsdk.models.bundle import load_bundle, save_bundle
from lcsdk.models.model import CUDA_INT8
from lcsdk.storage import archive
from tests.support import synthetic
from tests.support.training_data import create_image

FIXTURES = Path(__file__).parents[1] / "bundles"
FRAMES = [*synthetic.create_scenes(3, 900), synthetic.create_scene("gray", 900)]


@pytest.fixture(scope="module")
def calibrated_recognizer(tmp_path_factory):
    path = synthetic.save_model(
        synthetic.build_small_network(3), tmp_path_factory.mktemp("bundle") / "shop.onnx"
    )
    settings = {"preprocess": "unit", "score": "nearest", "labels": ["é", "<b>", "猫"]}
    recognizer = lcsdk.Recognizer(path, device="cpu", precision="int8", **settings)
    recognizer.calibrate(
        synthetic.create_scenes(300), [synthetic.create_scene("gray", n) for n in range(40)]
    )
    return recognizer


@pytest.fixture
def bundle(calibrated_recognizer, tmp_path):
    calibrated_recognizer.save(tmp_path / "shop.lcsdk")
    return tmp_path / "shop.lcsdk"


def read_members(path):
    with zipfile.ZipFile(path) as file:
        return {name: file.read(name) for name in file.namelist()}


def write_members(path, members):
    with zipfile.ZipFile(path, "w") as file:
        for name, content in members.items():
            file.writestr(name, content)


def read_manifest(path):
    return json.loads(read_members(path)["manifest.json"])


def rewrite_manifest(path, change):
    """Apply `change` to the manifest and update its checksum, as a newer or buggy writer would."""
    members, manifest = read_members(path), read_manifest(path)
    change(manifest)
    members["manifest.json"] = json.dumps(manifest).encode()
    members["manifest.sha256"] = hashlib.sha256(members["manifest.json"]).hexdigest().encode()
    write_members(path, members)


def test_round_trip_preserves_results_and_bytes(calibrated_recognizer, bundle, tmp_path):
    loaded = lcsdk.Recognizer(bundle.rename(tmp_path / "renamed.bin"), device="cpu")
    assert loaded.precision == "int8"
    assert loaded.batch(FRAMES) == calibrated_recognizer.batch(FRAMES)
    loaded.save(bundle)
    assert bundle.read_bytes() == (tmp_path / "renamed.bin").read_bytes()


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_format_1_still_opens(precision):
    expected = json.loads((FIXTURES / "format1.json").read_bytes())[precision]
    recognizer = lcsdk.Recognizer(FIXTURES / "format1.lcsdk", device="cpu", precision=precision)
    results = recognizer.batch(FRAMES)
    assert (recognizer.precision, recognizer.threshold) == (precision, expected["threshold"])
    assert [result.label for result in results] == expected["labels"]
    tolerance = 1e-3 if precision == "fp32" else 0.2
    assert [result.score for result in results] == pytest.approx(
        expected["scores"], tolerance, tolerance
    )


def test_first_release_bundle_reproduces_its_results():
    """Both fixture files were written by commit 6f26e0b."""
    expected = json.loads((FIXTURES / "release1.json").read_bytes())
    recognizer = lcsdk.Recognizer(FIXTURES / "release1.lcsdk", device="cpu")
    results = recognizer.batch(
        [*synthetic.create_scenes(30, 900), *(synthetic.create_scene("gray", n) for n in range(9))]
    )
    assert (recognizer.model.roi, recognizer.threshold) == (None, expected["threshold"])
    assert [result.label for result in results] == expected["labels"]
    assert [result.score for result in results] == pytest.approx(expected["scores"], abs=1e-3)


def test_format_3_bundle_reproduces_its_results_and_can_be_updated():
    expected = json.loads((FIXTURES / "format3.json").read_bytes())
    recognizer = lcsdk.Recognizer(FIXTURES / "format3.lcsdk", device="cpu")
    images = [create_image(kind, 1000) for kind in ("Apple", "Pear", "Table", "Stone")]
    results = recognizer.batch(images)
    assert recognizer.threshold == expected["threshold"]
    assert [result.outcome for result in results] == ["known", "known", "background", "unknown"]
    assert [result.score for result in results] == pytest.approx(expected["scores"], abs=1e-3)
    updated = lcsdk.train(model=recognizer, remove_classes="Apple", device="cpu")
    assert [result.label for result in updated.batch(images)] == [None, "Pear", None, None]


def test_save_without_threshold_is_rejected(color_model_path, tmp_path):
    with pytest.raises(lcsdk.Error, match="no threshold"):
        lcsdk.Recognizer(color_model_path, preprocess="unit").save(tmp_path / "early.lcsdk")
    assert not list(tmp_path.iterdir())


def test_failed_save_preserves_existing_file(calibrated_recognizer, bundle, monkeypatch):
    before = bundle.read_bytes()

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(zipfile.ZipFile, "writestr", raise_disk_full)
    with pytest.raises(lcsdk.Error, match="No space left"):
        calibrated_recognizer.save(bundle)
    assert [path.read_bytes() for path in bundle.parent.iterdir()] == [before]


def test_newer_format_error_suggests_upgrade(bundle):
    rewrite_manifest(bundle, lambda manifest: manifest.update(version=4))
    with pytest.raises(lcsdk.Error, match=r"format 4.*upgrade"):
        lcsdk.Recognizer(bundle)


def test_truncation_or_changed_byte_is_detected_or_harmless(calibrated_recognizer, bundle):
    original, rng = bundle.read_bytes(), np.random.default_rng(0)
    for length in 0, 10, len(original) // 2, len(original) - 1:
        bundle.write_bytes(original[:length])
        with pytest.raises(lcsdk.Error, match="truncated or corrupt"):
            lcsdk.Recognizer(bundle)
    detected_count = 0
    for offset in [
        *rng.integers(len(original), size=60),
        *range(len(original) - 700, len(original), 7),
    ]:
        bundle.write_bytes(
            original[:offset] + bytes([original[offset] ^ 0x55]) + original[offset + 1 :]
        )
        try:
            assert lcsdk.Recognizer(bundle, device="cpu").batch(
                FRAMES
            ) == calibrated_recognizer.batch(FRAMES)
        except lcsdk.Error:
            detected_count += 1
    assert detected_count >= 60


def list_manifest_paths(node, prefix=()):
    """Yield the keys that lead to each value; of a list, only to its first element."""
    keys = (
        sorted(node) if isinstance(node, dict) else [0] if node and isinstance(node, list) else []
    )
    for key in keys:
        yield (*prefix, key)
        yield from list_manifest_paths(node[key], (*prefix, key))


def set_manifest_value(path, keys, value):
    rewrite_manifest(
        path, lambda manifest: setitem(reduce(getitem, keys[:-1], manifest), keys[-1], value)
    )


@pytest.mark.parametrize(
    ("keys", "value", "message"),
    [
        (["format"], "other", "`format` is 'other'"),
        (["labels"], ["a", "b"], r"`len\(labels\)` is 2, expected 3"),
        (["preprocess", "size"], [7, 7], "`preprocess.size`"),
        (["preprocess", "fit"], "x", "fit must be one of"),
        (["min_contrast"], float("nan"), "`min_contrast` is nan"),
        (["calibrations"], {}, r"`calibrations` is \[\]"),
        (["calibrations", "fp32", "score"], "x", "`score` is 'x'"),
        (
            ["calibrations", "fp32", "thresholds", "nearest"],
            float("nan"),
            "`thresholds.nearest` is nan",
        ),
        (["calibrations", "fp32", "checks", "score"], "x", "`checks.score` is 'x'"),
        (["sha256"], {}, "is missing"),
        (["roi"], {"box": [0, 0, 65, 48], "frame_size": [64, 48]}, "roi.box"),
        (["roi"], {"box": [0, 0, 6.5, 48], "frame_size": [64, 48]}, "roi.box"),
    ],
)
def test_invalid_manifest_value_raises_error_that_names_it(bundle, keys, value, message):
    set_manifest_value(bundle, keys, value)
    with pytest.raises(ModelError, match=f"shop.lcsdk.*{message}"):
        lcsdk.Recognizer(bundle, device="cpu")


def test_any_manifest_gives_a_recognizer_or_a_descriptive_error(calibrated_recognizer, bundle):
    original, rng = bundle.read_bytes(), np.random.default_rng(0)
    paths = list(list_manifest_paths(read_manifest(bundle)))
    values = [None, -1, 0, 7, 10**12, "x", [], {}, float("nan")]
    edits = [(paths[rng.integers(len(paths))], values[n % len(values)]) for n in range(60)]
    outcomes = {}
    for keys, value in [*edits, (("name",), "x")]:
        bundle.write_bytes(original)
        set_manifest_value(bundle, keys, value)
        try:
            results = lcsdk.Recognizer(bundle, device="cpu").batch(FRAMES)
        except lcsdk.Error as error:
            names_file_and_cause = re.search(r"shop\.\w+.* \w+ \w+", str(error))
            assert names_file_and_cause or f"{keys[-1]}={value!r}" in str(error)
            outcomes[keys] = None
        else:
            assert all(result.score >= result.threshold for result in results if result.known)
            outcomes[keys] = results
    assert outcomes["name",] == calibrated_recognizer.batch(FRAMES)
    assert sum(results is None for results in outcomes.values()) > len(outcomes) / 2


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("manifest.json", b"shop.onnx", b"shoe.onnx"),
        ("graph.onnx", b"synthetic", b"synthesis"),
        ("head/bias", None, bytes(12)),
    ],
)
def test_changed_member_with_valid_zip_crc_fails_its_checksum(bundle, member, old, new):
    members = read_members(bundle)
    changed = new if old is None else members[member].replace(old, new)
    assert changed != members[member]
    write_members(bundle, {**members, member: changed})
    with pytest.raises(ModelError, match=f"the SHA-256 of {member} is"):
        lcsdk.Recognizer(bundle, device="cpu")


def test_only_roi_and_tensorrt_int8_need_format_2(calibrated_recognizer, bundle):
    assert read_manifest(bundle)["version"] == 1
    assert "roi" not in read_manifest(bundle)
    model, roi = calibrated_recognizer.model, Roi((1, 2, 30, 40), (64, 48))
    save_bundle(replace(model, roi=roi), bundle)
    assert (read_manifest(bundle)["version"], load_bundle(bundle).roi) == (2, roi)
    calibrations = {**model.calibrations, CUDA_INT8: model.calibrations["int8"]}
    save_bundle(replace(model, calibrations=calibrations), bundle)
    assert read_manifest(bundle)["version"] == 2
    assert load_bundle(bundle).get_rule(CUDA_INT8).threshold == calibrated_recognizer.threshold


def test_uncompressed_size_above_limit_is_rejected(bundle, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(lcsdk.Error, match="limit"):
        lcsdk.Recognizer(bundle)


def shift_reference_scores(model, precision):
    calibration = model.calibrations[precision]
    expected = tuple(
        score + 0.3 * calibration.reference_scores.standard_deviation
        for score in calibration.reference_scores.expected
    )
    calibration = replace(
        calibration, reference_scores=replace(calibration.reference_scores, expected=expected)
    )
    return replace(model, calibrations={**model.calibrations, precision: calibration})


def test_reference_score_mismatch_falls_back_to_fp32(calibrated_recognizer, caplog):
    recognizer = lcsdk.Recognizer(
        shift_reference_scores(calibrated_recognizer.model, "int8"), device="cpu"
    )
    assert recognizer.precision == "fp32"
    assert recognizer.threshold == calibrated_recognizer.model.get_rule("fp32").threshold
    assert "using fp32" in caplog.text
    with pytest.raises(lcsdk.Error, match="threshold does not hold"):
        lcsdk.Recognizer(
            shift_reference_scores(calibrated_recognizer.model, "fp32"),
            device="cpu",
            precision="fp32",
        )
