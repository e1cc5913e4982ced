import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from html.parser import HTMLParser

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lcsdk
from lcsdk.cli import main
from lcsdk.evaluation.confusion import list_class_outcomes
from lcsdk.evaluation.report import charts, write_report
from lcsdk.evaluation.report.confusion_matrix import render_confusion_matrix
from lcsdk.evaluation.study import run_study
from tests.evaluation.conftest import save_image
from tests.support import requirements, synthetic, training_data

MARKUP = "<b>\"'&amp;"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def find_all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def read_table(source, css_class):
    table = re.search(f'class="scroll {css_class}[^>]*><table>(.*?)</table>', source, re.S)[1]
    return [
        [Page(cell).text for cell in re.findall("<t[hd][ >].*?</t[hd]>", row, re.S)]
        for row in re.findall("<tr>(.*?)</tr>", table, re.S)
    ]


@pytest.fixture(scope="module")
def report_path(color_model_path, dataset_template_directory, tmp_path_factory):
    tmp_path = shutil.copytree(
        dataset_template_directory, tmp_path_factory.mktemp("report") / "data"
    )
    known, unknown = tmp_path / "known", tmp_path / "unknown"
    (unknown / "looks red.png").rename(unknown / f"{MARKUP}.png")
    (unknown / f"{MARKUP}.jpg").write_bytes(b"broken")
    model = tmp_path / f"{MARKUP}.onnx"
    model.write_bytes(color_model_path.read_bytes())
    settings = synthetic.COLOR_SETTINGS | {"labels": [MARKUP, "green", "blue"]}
    with lcsdk.Recognizer(model, device="cpu", **settings) as recognizer:
        write_report(run_study(recognizer, known, unknown), tmp_path / "report.html")
    return tmp_path / "report.html"


def test_report_is_complete_and_self_contained(report_path):
    source = report_path.read_text(encoding="utf-8")
    page = Page(source)
    assert "accepts 2.0% of the 49 unknown images and rejects 2.0% of the 49 known" in page.text
    assert "rejected ← 4 → accepted" in page.text
    captions = [svg["aria-label"] for svg in page.find_all("svg")]
    assert {"Q1 against comfort ratio", "Scores by group", "Finding the unknown images"} < {
        *captions
    }
    assert [i["alt"] for i in page.find_all("img")] == [f"unknown/{MARKUP}.png", "0/looks gray.png"]
    assert all(image["src"].startswith("data:image/jpeg") for image in page.find_all("img"))
    assert not page.find_all("script") + page.find_all("link") + page.find_all("b")
    assert "http:" not in source
    assert "https:" not in source
    assert str(report_path.parent) not in source


def test_browser_shows_markup_in_labels_as_text(report_path, tmp_path):
    command = [
        requirements.require_program("chromium"),
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *(["--no-sandbox"] if os.geteuid() == 0 else []),
        f"--user-data-dir={tmp_path / 'profile'}",
        *("--dump-dom", report_path.as_uri()),
    ]
    page = Page(subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout)
    assert f"called {MARKUP}" in page.text
    assert f"Evaluation of {MARKUP}.onnx" in page.text
    assert not page.find_all("b")


def test_report_accepts_one_image_per_directory(color_recognizer, tmp_path):
    save_image(tmp_path / "known/red/1.png", "green", 0)
    save_image(tmp_path / "unknown/1.png", "gray", 0)
    study = run_study(color_recognizer, tmp_path / "known", tmp_path / "unknown")
    write_report(study, tmp_path / "report.html")
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "OpenMax is omitted" in source
    assert not re.search(r"\bnan\b", source)


@pytest.fixture
def without_charts(monkeypatch):
    """Skip the layout and drawing of each chart, which take most of a report's time."""
    monkeypatch.setattr(charts.Figure, "savefig", lambda *_, **__: None)


def test_report_opens_with_deployment_and_ends_with_comparison(report_path):
    text = Page(report_path.read_text(encoding="utf-8")).text
    fragments = (
        "98.0%known images correct48 of 4995% interval: 89.3% to 99.6%",
        "0.0%known images misclassified0 of 49",
        "2.0%known images rejected1 of 49",
        "2.0%unknown images accepted1 of 49",
        *("By class", "Confusion matrix", "Operating points", "Unknown images that are accepted"),
        "Every method",
    )
    positions = [text.index(fragment) for fragment in fragments]
    assert positions == sorted(positions)


@pytest.mark.usefixtures("without_charts")
def test_tables_equal_recognizer_decisions(color_recognizer, dataset_directories, tmp_path):
    known, unknown = dataset_directories
    for seed in range(3):
        save_image(known / "1" / f"blue {seed}.png", "blue", 400 + seed)
    study = run_study(color_recognizer, known, unknown)
    write_report(study, tmp_path / "report.html")
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert read_table(source, "matrix")[1:] == [
        ["red", "16", "", "", "1"],
        ["green", "", "16", "3", ""],
        ["blue", "", "", "16", ""],
        ["unknown", "1", "", "", "48"],
    ]
    assert read_table(source, "classes")[1:3] == [
        ["green", "84.2%", "62.4% to 94.5%", "19", "16", "3", "0", "0", "blue"],
        ["red", "94.1%", "73.0% to 99.0%", "17", "16", "0", "1", "1", ""],
    ]
    assert Page(source).text.count("is greencalled blue") == 3
    deployed = study.as_json()["deployed"]
    assert (deployed["known_correct"]["count"], deployed["known_misclassified"]["count"]) == (48, 3)
    assert [row["label"] for row in deployed["classes"]] == ["green", "red", "blue"]


@pytest.mark.parametrize("has_threshold", [True, False])
@pytest.mark.usefixtures("without_charts")
def test_each_command_reproduces_its_operating_point(
    color_recognizer, color_model_path, dataset_directories, tmp_path, monkeypatch, has_threshold
):
    monkeypatch.chdir(tmp_path)
    if has_threshold:
        color_recognizer.save(model_path := tmp_path / "my shop's.lcsdk")
    else:
        (model_path := tmp_path / "my shop's.onnx").write_bytes(color_model_path.read_bytes())
    known, unknown = map(str, dataset_directories)
    arguments = ["evaluate", "--model", str(model_path), "--known", known, "--unknown", unknown]
    arguments += ["--preprocess", "unit"] * (not has_threshold)
    result = CliRunner().invoke(main, [*arguments, "--device", "cpu", "--report", "report.html"])
    assert result.exit_code == 0, result.output
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"Evaluation of {model_path.name}" in Page(source).text
    assert str(tmp_path) not in source

    rows = read_table(source, "operating-points")[1:]
    assert len({row[3] for row in rows}) >= 4
    for *_, known_rejected, unknown_accepted, command in rows:
        for directory, is_known, expected in (
            (known, False, known_rejected),
            (unknown, True, unknown_accepted),
        ):
            arguments = [*shlex.split(command)[1:], "--device", "cpu", "--json", directory]
            lines = CliRunner().invoke(main, arguments).stdout.splitlines()
            assert (
                f"{np.mean([json.loads(line)['known'] == is_known for line in lines]):.1%}"
                == expected
            )


@pytest.mark.usefixtures("without_charts")
def test_background_is_never_an_accepted_class(tmp_path):
    kinds = "Apple", "Lemon", "Pear"
    backbone = synthetic.save_model(training_data.build_embedding_model(), tmp_path / "cells.onnx")
    known = training_data.write_classes(tmp_path / "known", *kinds, count=6, first_seed=100)
    unknown = training_data.write_images(tmp_path / "unknown", "tray", 12, 100)
    with lcsdk.train(
        training_data.write_classes(tmp_path / "images", *kinds),
        background=training_data.write_images(tmp_path / "empty", "tray"),
        backbone=backbone,
        preprocess="unit",
        device="cpu",
    ) as trained:
        assert sum(result.background for result in trained.batch(unknown.iterdir())) >= 6
        study = run_study(trained, known, unknown)
    assert study.operating_points[0].rates["unknown_accepted"] == (0, 12)
    assert study.summaries["max"].auroc == 1
    write_report(study, tmp_path / "report.html")
    source = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert read_table(source, "matrix")[0] == ["", *kinds, "unknown"]
    assert "3 classes" in source


def test_large_confusion_matrix_keeps_worst_pairs_and_every_image():
    confusion = {index: Counter({index: 5, (index + 1) % 1000: 1, -1: 1}) for index in range(1000)}
    confusion[700][42] = 9
    confusion[-1] = Counter({-1: 50, 3: 2, 999: 4})
    labels = [f"class {index}" for index in range(1000)]
    source = render_confusion_matrix(confusion, list_class_outcomes(confusion), labels)
    header, *rows = read_table(source, "matrix")
    assert header[1:3] + header[-2:] == ["class 700", "class 42", "other classes", "unknown"]
    assert (len(rows), rows[0][2]) == (22, "9")
    assert sum(int(cell or 0) for row in rows for cell in row[1:]) == 7000 + 9 + 56


def test_evaluation_without_report_does_not_import_matplotlib(
    color_model_path, dataset_directories
):
    known, unknown = dataset_directories
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "lcsdk",
        "evaluate",
        *synthetic.COLOR_FLAGS,
    ]
    command += [
        "--model",
        color_model_path,
        "--device",
        "cpu",
        "--known",
        known,
        "--unknown",
        unknown,
    ]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "lcsdk.evaluation.study" in imports
    assert "matplotlib" not in imports


def create_score_strategy(**options):
    return st.lists(st.floats(width=32, **options), min_size=1, max_size=20).map(np.array)


FINITE = {"allow_nan": False, "allow_infinity": False}


@given(create_score_strategy(**FINITE), st.floats(width=32))
def test_bins_cover_scores_with_edge_on_threshold(scores, threshold):
    edges = charts.compute_bin_edges(scores, threshold)
    assert np.histogram(scores, edges)[0].sum() == len(scores)
    assert threshold in edges or not np.isfinite(threshold)
    assert len(edges) < 50


@settings(max_examples=2)
@example(np.array([np.nan]), np.array([np.inf]), np.nan)
@example(np.array([-3e38, 3e38]), np.array([0.0]), -np.inf)
@given(create_score_strategy(), create_score_strategy(), st.floats(width=32))
def test_charts_accept_any_scores(known, unknown, threshold):
    groups = {"known": known, "unknown": unknown}
    page = Page(
        charts.render_histogram("", "", groups, threshold) + charts.render_box_plot("", "", groups)
    )
    assert len(page.find_all("svg")) == 2
    assert not any(re.search("nan|inf", path["d"]) for path in page.find_all("path") if "d" in path)
