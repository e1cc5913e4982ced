"""The paper's experiments on ten grocery classes, each with enough images to fit OpenMax."""

import numpy as np
import onnx

import lcsdk
from benchmarks.table import Table
from lcsdk.evaluation.study import run_study
from lcsdk.evaluation.tables import build_all_tables
from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.images.dataset import read_image_directory
from lcsdk.models.model import Model
from tests.support import data
from tests.support.logistic_regression import fit_logistic_regression


def create_grocery_recognizer():
    """ResNet-18 with a new last layer, trained on the training images."""
    train = data.require_data("data/grocery/train")
    labels = tuple(sorted(directory.name for directory in train.iterdir()))
    listing = read_image_directory(train, labels)
    with lcsdk.Recognizer("resnet18", device="cpu", precision="fp32") as base:
        features = base.compute_outputs(listing.paths)[0].features
        recipe, source = base.preprocess, onnx.load_from_string(base.model.graph.read())
    network = onnx.compose.add_prefix(source, "base_")
    editor = editing.GraphEditor(network.graph)
    head = (
        editor.add_constant(x, np.float32)
        for x in fit_logistic_regression(features, listing.classes)
    )
    logits = editor.add_node("Gemm", f"base_{FEATURES}", *head, transB=1)
    editing.set_repeated_field(
        network.graph.output, [editing.make_value_info(logits, np.float32, None)]
    )
    model = Model("grocery", prepare_graph(network), labels, recipe)
    return lcsdk.Recognizer(model, device="cpu", precision="fp32")


def print_study(study):
    print(*study.notes, sep="\n")
    for table in build_all_tables(study):
        print(f"\n### {table.title}\n\n{table.note}\n", *table.format_lines(), sep="\n")


def tune_openmax(recognizer, directory, samples):
    """Find OpenMax's best result: shorter tails, and images that the head was not trained on."""
    real = samples[samples.get_group_mask("known", "unknown")]
    table = Table("OpenMax, tuned on the test images", "fitted on", "tail", "AUROC", "Q1")
    for name in "train", "calibration":
        listing = read_image_directory(directory / name, recognizer.labels)
        logits = recognizer.logits(listing.paths)
        for tail in 20, 10, 5, 3:
            openmax = lcsdk.OpenMax.fit(logits, listing.classes, tail, partial=True)
            metrics = lcsdk.evaluate(real.truth, *openmax.predict(real.outputs.logits))
            table.print_row(name, tail, f"{metrics.auroc:.3f}", f"{metrics.q1:.3f}")


def main():
    directory = data.require_data("data/grocery")
    known, unknown, train = (directory / name for name in ("test", "unknown", "train"))
    with create_grocery_recognizer() as recognizer:
        study = run_study(recognizer, known, unknown, train=train, fooling=30, adversarial=60)
        print_study(study)
        tune_openmax(recognizer, directory, study.tested)


if __name__ == "__main__":
    main()
