"""Accuracy of the zoo ResNets: against timm, int8 against fp32, and at each zoo threshold."""

import tempfile

import numpy as np
import timm
import torch
from PIL import Image

import lcsdk
from benchmarks.baselines.pytorch import TIMM_NAMES
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.calibration.scoring import compute_auroc, compute_scores
from lcsdk.calibration.split import split_samples
from lcsdk.images.dataset import find_images, read_image_directory
from tests.support import data


def predict_with_timm(name, paths):
    network = timm.create_model(TIMM_NAMES[name], pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    with torch.inference_mode():
        return [
            network(transform(Image.open(p).convert("RGB"))[None]).argmax().item() for p in paths
        ]


def compute_outputs(recognizer, images):
    return recognizer.compute_outputs(images)[0]


def evaluate_zoo_model(name, unknown):
    recognizers = {p: lcsdk.Recognizer(name, device="cpu", precision=p) for p in ("fp32", "int8")}
    known = read_image_directory(
        data.require_data("data/imagenet/known"), recognizers["fp32"].labels
    )
    # Images that calibration used for no range, statistic or score selection.
    held_out = split_samples(range(len(known.paths)), 0.05, 0.95, tune=True).held_out
    columns = "precision", "score", "threshold", "known rejected", "unknown accepted", "AUROC"
    table, predictions, auroc = Table(f"{name}: thresholds", *columns), {}, {}
    for precision, recognizer in recognizers.items():
        known_outputs = compute_outputs(recognizer, known.paths)
        unknown_outputs = compute_outputs(recognizer, unknown)
        predictions[precision] = known_outputs.logits.argmax(axis=1)
        calibration = recognizer.model.get_calibration(precision)
        for score, threshold in calibration.thresholds.items():
            known_scores, unknown_scores = (
                compute_scores(outputs, score, calibration.statistics)
                for outputs in (known_outputs, unknown_outputs)
            )
            auroc[precision, score] = 100 * compute_auroc(known_scores[held_out], unknown_scores)
            error_rates = np.mean(known_scores < threshold), np.mean(unknown_scores >= threshold)
            table.print_row(
                precision,
                score,
                f"{threshold:.6g}",
                *(f"{rate:.1%}" for rate in error_rates),
                f"{auroc[precision, score]:.1f}",
            )

    table, score = Table(f"{name}: targets", "metric", "measured"), recognizers["int8"].score
    if name == "resnet18":
        agreement = np.mean(predictions["fp32"] == predict_with_timm(name, known.paths))
        table.print_row("fp32's top-1 equals timm's", format_min_target(agreement, 0.99, "{:.1%}"))
        gain = auroc["fp32", score] - auroc["fp32", "exp"]
        table.print_row(
            f"AUROC points of `{score}` above `exp`", format_min_target(gain, 5, "{:.1f}")
        )
    accuracy = {
        p: 100 * np.mean((predicted == known.classes)[held_out])
        for p, predicted in predictions.items()
    }
    table.print_row("top-1, fp32 and int8", f"{accuracy['fp32']:.1f}%, {accuracy['int8']:.1f}%")
    table.print_row(
        "int8's top-1 equals fp32's", f"{np.mean(predictions['fp32'] == predictions['int8']):.1%}"
    )
    table.print_row(
        "top-1 points that int8 loses",
        format_max_target(accuracy["fp32"] - accuracy["int8"], 1, "{:.1f}"),
    )
    auroc_loss = auroc["fp32", score] - auroc["int8", score]
    table.print_row("AUROC points that int8 loses", format_max_target(auroc_loss, 0.5, "{:.1f}"))


def evaluate_reduced_decoding():
    """Compare reduced and full decoding. Upscaled images lack detail, so add mosaics."""
    paths = list(find_images(data.require_data("data/imagenet/known")))
    recognizer = lcsdk.Recognizer(device="cpu", precision="fp32")
    table = Table(
        "A 2400 x 2400 JPEG as a path, against its decoded image",
        "images",
        "same decision",
        "median score difference",
    )
    for kind, column_count in ("upscaled", 1), ("mosaics of 8 x 8", 8):
        pairs = []
        for n in range(0, 900, 15):
            mosaic, tile_size = Image.new("RGB", (2400, 2400)), 2400 // column_count
            for tile_index in range(column_count**2):
                tile = Image.open(paths[n + tile_index]).resize((tile_size, tile_size))
                row, column = divmod(tile_index, column_count)
                mosaic.paste(tile, (column * tile_size, row * tile_size))
            with tempfile.NamedTemporaryFile(suffix=".jpg") as file:
                mosaic.save(file.name, quality=92)
                pairs.append((recognizer(file.name), recognizer(Image.open(file.name))))
        match_count = sum(reduced.label == full.label for reduced, full in pairs)
        difference = np.median([abs(reduced.score - full.score) for reduced, full in pairs])
        table.print_row(kind, f"{match_count} of {len(pairs)}", f"{difference:.3f}")


if __name__ == "__main__":
    for model in TIMM_NAMES:
        evaluate_zoo_model(model, list(find_images(data.require_data("data/imagenet/unknown"))))
    evaluate_reduced_decoding()
