import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import lcsdk
from lcsdk.evaluation.deployment import Proportion
from lcsdk.evaluation.study import run_study
from lcsdk.scoring.decision import SCORES
from tests.evaluation.conftest import save_image
from tests.support import synthetic


@pytest.fixture
def evaluate(run_cli, color_model_path, dataset_directories):
    def run(*extra, flags=synthetic.COLOR_FLAGS):
        known, unknown = dataset_directories
        model = "--model", color_model_path, "--device", "cpu", *flags
        return run_cli("evaluate", "--known", known, "--unknown", unknown, *model, *extra)

    return run


def spy_on_openmax(monkeypatch):
    fitted, fit = [], lcsdk.OpenMax.fit

    def spy(logits, *arguments, **options):
        fitted.extend(map(bytes, logits))
        return fit(logits, *arguments, **options)

    monkeypatch.setattr(lcsdk.OpenMax, "fit", spy)
    return fitted


def test_error_rates_equal_recognizer_decisions(color_recognizer, dataset_directories):
    known, unknown = (
        color_recognizer.batch(sorted(directory.rglob("*.png")))
        for directory in dataset_directories
    )
    error_rates = run_study(color_recognizer, *dataset_directories).deployment.rates
    assert error_rates["known_rejected"] == (sum(not r.known for r in known), 49) == (1, 49)
    assert error_rates["unknown_accepted"] == (sum(r.known for r in unknown), 49) == (1, 49)


def test_blank_image_is_rejected_regardless_of_score(color_recognizer, dataset_directories):
    with lcsdk.Recognizer(
        replace(color_recognizer.model, min_contrast=1e9), device="cpu"
    ) as recognizer:
        study = run_study(recognizer, *dataset_directories)
    assert study.deployment.rates["known_rejected"] == (49, 49)
    assert "rejects most of the images that it should know" in study.verdict


def test_study_runs_inference_once_per_image(color_recognizer, dataset_directories, monkeypatch):
    inputs, outputs = [], color_recognizer.compute_outputs

    def spy(images, **options):
        inputs.extend(images := list(images))
        return outputs(images, **options)

    monkeypatch.setattr(color_recognizer, "compute_outputs", spy)
    study = run_study(color_recognizer, *dataset_directories)
    assert len(inputs) == len(set(inputs)) == 98
    assert list(study.summaries) == [*SCORES, "openmax", "plain"]
    assert study.summaries["exp"].auroc > 0.95
    assert study.summaries["plain"].unknown_accepted == 1


@pytest.mark.parametrize("with_train", [False, True])
def test_openmax_fit_and_test_samples_are_disjoint(
    color_recognizer, dataset_directories, monkeypatch, with_train
):
    known, unknown = dataset_directories
    for path in sorted(known.rglob("*.png"))[::3]:
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    train = shutil.copytree(known, known.parent / "train") if with_train else None
    for n in range(12 * with_train):
        save_image(train / str(n % 3) / f"new {n}.png", synthetic.COLORS[n % 3], 300 + n)
    fitted = spy_on_openmax(monkeypatch)
    study = run_study(color_recognizer, known, unknown, train=train)
    assert len(fitted) == study.fitted_on >= 12
    assert set(fitted).isdisjoint(map(bytes, study.tested.outputs.logits))
    assert any("copies of them are tested" in note for note in study.notes)


def test_comfort_cases_match_paper_ratios_and_drop_misclassified(
    color_recognizer, dataset_directories
):
    known, unknown = dataset_directories
    for n in range(12):
        save_image(known / "1" / f"mislabelled {n}.png", "blue", 400 + n)
    cases = run_study(color_recognizer, known, unknown).cases
    assert [c.comfort for c in cases] == pytest.approx([0.625, 0.5, 0.333, 0.288], abs=0.015)
    for case in cases:
        exp, plain = case.methods["exp"], case.methods["plain"]
        assert case.known == cases[0].known
        assert sum(exp.outcomes.values()) == pytest.approx(case.known + case.unknown)
        assert exp.q1_correct_only > exp.q1 + 0.05 > plain.q1 + 0.3
        assert plain.outcomes["unknown_accepted"] == case.unknown


def test_unlabeled_directory_gives_label_free_metrics(evaluate, dataset_directories, tmp_path):
    (dataset_directories[0] / "0").rename(dataset_directories[0] / "holiday")
    process = evaluate("--json", "--report", tmp_path / "report.html")
    assert process.returncode == 0, process.stderr
    assert "'holiday'" in process.stderr
    document = json.loads(process.stdout)
    assert document["deployed"]["known_rejected"]["count"] == 1
    assert document["methods"]["exp"]["auroc"] > 0.95
    assert document["methods"]["exp"]["pr_auc"] > 0.9
    assert (document["methods"]["exp"]["q1"], document["cases"]) == (None, [])


def test_model_without_threshold_is_compared(evaluate, tmp_path):
    process = evaluate("--report", tmp_path / "report.html", flags=("--preprocess", "unit"))
    assert process.returncode == 0, process.stderr
    assert "cannot be deployed until `lcsdk calibrate`" in process.stdout
    assert "| openmax" in process.stdout


def test_unreadable_file_is_reported_and_skipped(evaluate, dataset_directories):
    (dataset_directories[0] / "0" / "0 broken.jpg").write_bytes(b"not an image")
    process = evaluate("--json")
    document = json.loads(process.stdout)
    assert process.returncode == 1
    assert [f["source"] for f in document["failures"]] == [
        str(dataset_directories[0] / "0" / "0 broken.jpg")
    ]
    assert document["deployed"]["known_rejected"]["of"] == 49
    assert document["deployed"]["accepted_known_misnamed"]["count"] == 0


@pytest.mark.parametrize(
    ("extra", "status", "message"),
    [
        (["--false-reject", "5"], 2, "such as 0.05"),
        (["--save-images", "generated"], 2, "needs --fooling"),
        (["--train", "missing"], 1, "missing is not a directory"),
        (["--detections", "missing"], 1, "cannot read the detections"),
    ],
)
def test_command_rejects_invalid_options(evaluate, extra, status, message):
    process = evaluate(*extra)
    assert (process.returncode, process.stdout) == (status, "")
    assert message in process.stderr


def test_duplicate_across_directories_is_reported(color_recognizer, dataset_directories):
    shutil.copy(dataset_directories[0] / "1/1.png", dataset_directories[1] / "duplicate.png")
    assert (
        "1 of the unknown images are also among the known ones."
        in run_study(color_recognizer, *dataset_directories).notes
    )


def test_shorter_tail_fits_small_classes(evaluate):
    default, short = evaluate("--json"), evaluate("--json", "--openmax-tail", 3)
    assert "3 use a pooled tail" in default.stderr
    assert "pooled" not in short.stderr
    before, after = (json.loads(process.stdout)["methods"] for process in (default, short))
    assert [name for name in before if before[name] != after[name]] == ["openmax"]


def test_seed_determines_draws(color_recognizer, dataset_directories):
    first, repeated, other = (
        run_study(color_recognizer, *dataset_directories, seed=seed).as_json() for seed in (1, 1, 2)
    )
    assert first == repeated != other


def test_interval_matches_wilson_reference():
    np.testing.assert_allclose(Proportion(5, 100).interval, [0.02154, 0.11175], atol=1e-5)
    np.testing.assert_allclose(Proportion(0, 10).interval, [0, 0.27753], atol=1e-5)
