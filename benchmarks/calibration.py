"""Quality of the choices of `calibrate` on third-party models, from labeled directories only."""

import sys
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch

import lcsdk
from benchmarks.paper_grocery import create_grocery_recognizer
from benchmarks.quality import compute_outputs
from benchmarks.table import Table, format_max_target
from lcsdk.backends.reduced_decoding import apply_rule
from lcsdk.calibration import scoring
from lcsdk.images.dataset import find_images, read_image_directory
from lcsdk.models.model import Model
from tests.support import data

TIMM_MODELS = "resnet18.a1_in1k", "resnet50.a1_in1k", "efficientnet_b0.ra_in1k"


def simulate_guarantee():
    columns = "score count", "threshold rank", "coverage", "coverage with the next rank"
    table = Table("At most 5% rejected, in 20,000 simulated calibrations", *columns)
    for score_count in 59, 100, 1000:
        # A uniform score's threshold is also its false-reject rate.
        runs = np.sort(np.random.default_rng(score_count).random((20_000, score_count)))
        thresholds = np.array([lcsdk.find_threshold(scores) for scores in runs])
        rank = int(np.searchsorted(runs[0], thresholds[0])) + 1
        table.print_row(
            score_count,
            rank,
            f"{np.mean(thresholds <= 0.05):.1%}",
            f"{np.mean(runs[:, rank] <= 0.05):.1%}",
        )


def evaluate_calibration(table, model, training_recipe, directory, known, classes, unknown):
    """Calibrate on `directory`, then evaluate on the held-out `known` and `unknown` images."""
    recognizer = lcsdk.Recognizer(model, device="cpu", precision="fp32")
    report = recognizer.calibrate(directory)
    known_outputs = compute_outputs(recognizer, known)
    unknown_outputs = compute_outputs(recognizer, unknown)
    statistics = recognizer.model.get_calibration("fp32").statistics
    if "nearest" in report.auroc and statistics.neighbours is None:
        nearest_recognizer = lcsdk.Recognizer(
            recognizer.model, device="cpu", precision="fp32", score="nearest"
        )
        nearest_recognizer.calibrate(directory)
        statistics = nearest_recognizer.model.get_calibration("fp32").statistics
    auroc = {}
    for score in scoring.list_available_scores(statistics, None):
        known_scores = scoring.compute_scores(known_outputs, score, statistics)
        unknown_scores = scoring.compute_scores(unknown_outputs, score, statistics)
        auroc[score] = 100 * scoring.compute_auroc(known_scores, unknown_scores)
    best_score = max(auroc, key=auroc.get)
    trained = lcsdk.Recognizer(model, device="cpu", precision="fp32", preprocess=training_recipe)
    accuracies = [
        np.mean(logits.argmax(axis=1) == classes)
        for logits in (known_outputs.logits, trained.logits(known))
    ]
    rule = replace(recognizer.rule, min_contrast=0)  # the score alone, without the blank check
    acceptance_rates = [
        np.mean([is_known for _, _, is_known, _ in apply_rule(rule, outputs)])
        for outputs in (known_outputs, unknown_outputs)
    ]
    table.print_row(
        recognizer.model.name.removesuffix(".onnx"),
        f"`{replace(report.preprocess, size=None)}`",
        "{:.1%} / {:.1%}".format(*accuracies),
        *(f"{score} {auroc[score]:.1f}" for score in (report.score, best_score, "exp")),
        format_max_target(auroc[best_score] - auroc[report.score], 2, "{:.1f}"),
        f"{1 - acceptance_rates[0]:.1%}",
        f"{acceptance_rates[1]:.0%}",
    )


def evaluate_timm_model(table, name, temporary_directory):
    network = timm.create_model(name, pretrained=True).eval()
    path, config = Path(temporary_directory, f"{name}.onnx"), network.pretrained_cfg
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(network, (torch.zeros(1, *config["input_size"]),), path, verbose=False)
    data_directory = data.require_data("data/imagenet")
    examples = read_image_directory(data_directory / "known", [str(n) for n in range(1000)])
    paths, classes = examples.paths, examples.classes
    order = np.random.default_rng(1).permutation(len(paths))
    for n in order[:300]:
        link = Path(temporary_directory, name, str(classes[n]), paths[n].name)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(paths[n])
    recipe = lcsdk.Preprocess(
        None, "crop", config["crop_pct"], mean=config["mean"], std=config["std"]
    )
    test_set = [paths[n] for n in order[300:]], np.take(classes, order[300:])
    evaluate_calibration(
        table,
        path,
        recipe,
        Path(temporary_directory, name),
        *test_set,
        list(find_images(data_directory / "unknown")),
    )


def evaluate_grocery_model(table):
    trained, data_directory = create_grocery_recognizer().model, data.require_data("data/grocery")
    test = read_image_directory(data_directory / "test", trained.labels)
    uncalibrated = Model("grocery, 10 classes", trained.graph, trained.labels)
    unknown = list(find_images(data_directory / "unknown"))
    evaluate_calibration(
        table,
        uncalibrated,
        trained.preprocess,
        data_directory / "calibration",
        test.paths,
        test.classes,
        unknown,
    )


def main(names):
    simulate_guarantee()
    columns = (
        "model",
        "selected recipe",
        "top-1: selected / training recipe",
        "AUROC: selected",
        "best",
        "paper's",
    )
    table = Table(
        "Calibrated with no unknown examples",
        *columns,
        "AUROC gap",
        "known rejected",
        "unknown accepted",
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in names:
            if name == "grocery":
                evaluate_grocery_model(table)
            else:
                evaluate_timm_model(table, name, temporary_directory)


if __name__ == "__main__":
    main(sys.argv[1:] or [*TIMM_MODELS, "grocery"])
