"""`lcsdk train` beside kNN, Mahalanobis and softmax on the same backbone: quality, time and scale.

Usage: python -m benchmarks.training [quality] [time] [scale] [timm] [backbones]
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

import lcsdk
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk import _native
from lcsdk.adapters.onnx_runtime import open_session
from lcsdk.backends.base import Settings
from lcsdk.backends.cpu.backend import CpuBackend
from lcsdk.graph import vit
from lcsdk.graph.definition import FEATURES
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from lcsdk.models.backbones import BACKBONES, DEFAULT_BACKBONE, load_backbone
from lcsdk.models.download import fetch_weights
from lcsdk.models.model import Model
from lcsdk.models.training_set import EmbeddedImages
from lcsdk.storage.filesystem import get_cache_directory
from lcsdk.timing import time_interleaved
from lcsdk.training.head import Samples, fit_head, normalize_rows
from lcsdk.training.head_graph import attach_head
from lcsdk.training.threshold import fit_calibrated_head
from tests.support import data

# The head's constants were chosen on class splits with seeds below 10.
SPLIT_SEEDS = range(1000, 1020)
train = partial(lcsdk.train, device="cpu")


def list_images(part):
    return list(find_images(data.require_data(f"data/grocery/{part}")))


def link_images(paths, directory):
    for path in paths:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
        (directory / path.parent.name / path.name).symlink_to(path)
    return directory


def compute_accepted_fraction(known_scores, unknown_scores):
    """At the threshold that rejects 5% of `known_scores`."""
    return float(np.mean(unknown_scores >= np.sort(known_scores)[len(known_scores) // 20]))


def preprocess_images(name, paths):
    recipe = BACKBONES[name].recipe.to_native("nchw", "float32")
    batch = np.empty((len(paths), 3, 224, 224), np.float32)
    for path, slot in zip(paths, batch, strict=True):
        _native.preprocess(*load_frame(path), recipe, slot, 1)
    return batch


def compute_class_tokens(name, paths):
    """The backbone's usual feature, which `compare_with_timm` holds equal to timm's."""
    from safetensors.numpy import load_file

    with fetch_weights(BACKBONES[name].weights, get_cache_directory()) as file:
        session = open_session(vit.build_vit(load_file(file), 224).SerializeToString())
    batches = (preprocess_images(name, [path]) for path in paths)
    return np.array([session.run(None, {vit.IMAGE: batch})[0][0, 0] for batch in batches])


def score_baselines(features, targets, queries):
    """Return each baseline's scores for `queries`, higher for known, and its classes or None."""
    import torch
    from pytorch_ood.detector import KNN, Mahalanobis

    from tests.support.logistic_regression import fit_logistic_regression

    torch.set_num_threads(1)  # the matrices are too small to share

    detectors = {f"kNN, k = {k}": KNN(None, k=k) for k in (1, 5)}
    results = {}
    for name, detector in {**detectors, "Mahalanobis": Mahalanobis(None)}.items():
        detector.fit_features(torch.from_numpy(features), torch.from_numpy(targets))
        results[name] = -detector.predict_features(torch.from_numpy(queries)).numpy(), None
    weight, bias = fit_logistic_regression(features, targets.tolist())
    logits = queries @ weight.T + bias
    results["logistic head, softmax"] = lcsdk.cognizance(logits, "softmax"), logits.argmax(axis=1)
    return results


def measure_quality():
    parts = [list_images(part) for part in ("train", "test", "unknown")]
    paths = [path for part in parts for path in part]
    part_indices = np.arange(3).repeat([len(part) for part in parts])
    kinds = np.array([path.parent.name for path in paths])
    recognizer = train(data.require_data("data/grocery/train"))
    stored = recognizer.model.training.images
    assert len(stored.names) == len(parts[0])
    (logits, features, _), _ = recognizer.compute_outputs(parts[1] + parts[2])
    embeddings = np.concatenate([stored.embeddings, features])
    tokens = compute_class_tokens(DEFAULT_BACKBONE, paths)

    def measure_split(labels):
        is_known, is_training = np.isin(kinds, labels), part_indices == 0
        rows, targets = is_known & is_training, np.searchsorted(labels, kinds)
        samples, queries = Samples(embeddings[rows], targets[rows]), embeddings[~is_training]
        split_logits = fit_head(samples, samples).compute_logits(queries)
        results = {"lcsdk": (split_logits.max(axis=1), split_logits.argmax(axis=1))}
        results |= score_baselines(tokens[rows], targets[rows], tokens[~is_training])
        for name, result in score_baselines(*samples, queries).items():
            results[f"{name}, on lcsdk's embedding"] = result
        is_known, expected = is_known[~is_training], targets[~is_training]
        return {
            name: (
                compute_accepted_fraction(scores[is_known], scores[~is_known]),
                np.nan if classes is None else np.mean((classes == expected)[is_known]),
            )
            for name, (scores, classes) in results.items()
        }

    labels = np.array(recognizer.labels)
    whole = measure_split(labels)
    splits = [
        measure_split(np.sort(np.random.default_rng(seed).permutation(labels)[:5]))
        for seed in SPLIT_SEEDS
    ]
    columns = "method", "10 classes", "top-1", f"{len(splits)} random splits of 5 classes"
    table = Table("Unknown images accepted at 5% false rejects", *columns)
    for name, (accepted, accuracy) in whole.items():
        mean = np.mean([split[name][0] for split in splits])
        table.print_row(
            name, f"{accepted:.1%}", f"{accuracy:.1%}".replace("nan%", ""), f"{mean:.1%}"
        )

    known, unknown = np.split(logits.max(axis=1), [len(parts[1])])
    accepted = compute_accepted_fraction(known, unknown)
    best = min(value for name, (value, _) in whole.items() if "lcsdk" not in name)
    accuracy = np.mean(labels[logits[: len(known)].argmax(axis=1)] == kinds[part_indices == 1])
    # The first half of each kind is given; file order is the order in which they were taken.
    is_given = np.arange(len(unknown)) % 20 < 10
    with tempfile.TemporaryDirectory() as directory:
        examples = link_images(np.array(parts[2])[is_given], Path(directory))
        updated = train(model=recognizer, unknown=examples)
    after = updated.logits(parts[1] + list(np.array(parts[2])[~is_given])).max(axis=1)
    known_after, unknown_after = np.split(after, [len(known)])
    table = Table("Quality targets, through the recognizer", "what", "measured")
    table.print_row("unknown accepted at 5% false rejects", format_max_target(accepted, 0.15))
    table.print_row("against the best baseline", format_max_target(accepted / best, 0.5, "{:.2f}x"))
    table.print_row(
        "the same, other images of the kinds given as --unknown",
        format_max_target(compute_accepted_fraction(known_after, unknown_after), 0.03),
    )
    table.print_row("top-1", format_min_target(accuracy, 0.97, "{:.1%}"))
    for title, threshold, above, below in (
        ("default threshold", recognizer.threshold, known, unknown),
        ("default threshold, with --unknown", updated.threshold, known_after, unknown_after),
    ):
        rejected = np.mean(above < threshold)
        table.print_row(f"{title}: known rejected", format_max_target(rejected, 0.05))
        table.print_row(f"{title}: unknown accepted", f"{np.mean(below >= threshold):.1%}")


def measure_seconds(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def measure_time(round_count=3):
    """The backbone is downloaded and compiled, and no embedding is cached."""
    paths = (list_images("train") + list_images("calibration"))[:300]
    added = [path for path in list_images("unknown") if path.parent.name == "Leek"]
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        images, more = link_images(paths, root / "images"), link_images(added, root / "more")
        train_cached = partial(train, cache_dir=root / "cache")
        # Training embeds in fp32, so that is the baseline.
        recognizer = lcsdk.Recognizer(train_cached(more).model, device="cpu", precision="fp32")
        recognizer.embed(added[:8])

        def train_and_save(output, *arguments, **options):
            train_cached(*arguments, **options).save(root / output)

        rounds = []
        for _ in range(round_count):
            (root / "cache" / "embeddings.sqlite").unlink()
            rounds.append(
                [
                    measure_seconds(recognizer.embed, paths),
                    measure_seconds(train_and_save, "first.lcsdk", images),
                    measure_seconds(train_and_save, "first.lcsdk", images),
                    measure_seconds(recognizer.embed, added),
                    measure_seconds(train_and_save, "next.lcsdk", more, model=root / "first.lcsdk"),
                ]
            )
    embed, first, cached, embed_added, update = np.median(rounds, axis=0)
    table = Table("Time, with loading and saving", "what", "seconds", "against embedding alone")
    table.print_row(
        "train on 300 images", f"{first:.1f}", format_max_target(first / embed, 1.2, "{:.2f}x")
    )
    table.print_row("the same again, cached", f"{cached:.1f}", f"{cached / embed:.2f}x")
    table.print_row(
        "update with 20 images",
        f"{update:.1f}",
        format_max_target(update - embed_added, 1, "{:+.2f} s"),
    )


def fit_synthetic_head(image_count, width):
    """Return the head for 200 classes of seeded embeddings, its seconds and the peak bytes."""
    random = np.random.default_rng(0)
    targets = np.arange(image_count) % 200
    points = random.standard_normal((200, width), np.float32)[targets]
    points += random.standard_normal(points.shape, np.float32)
    unused = np.zeros(image_count)
    images = EmbeddedImages(unused, targets, normalize_rows(points).astype("f2"), unused, unused)
    start = time.perf_counter()
    weights = fit_calibrated_head(images, 0.05, 0.95).weights
    seconds = time.perf_counter() - start
    return weights, seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_scale():
    backbone = load_backbone(DEFAULT_BACKBONE, get_cache_directory())
    width = backbone.graph.signature.feature_count
    columns = "images", "seconds", "ms for each image", "peak memory of the process"
    table = Table("Fit and cross-validation of 200 classes, on seeded embeddings", *columns)
    for image_count in 5000, 10_000, 20_000:
        with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
            weights, seconds, peak = pool.submit(fit_synthetic_head, image_count, width).result()
        memory = format_max_target(peak / 1e9, 1, "{:.2f} GB")
        table.print_row(image_count, f"{seconds:.1f}", f"{1e3 * seconds / image_count:.2f}", memory)

    graph = attach_head(backbone.graph, weights)
    model = Model("seeded", graph, ("",) * 200, backbone.preprocess)
    backend = CpuBackend(model, Settings(get_cache_directory()))
    frames = [load_frame(Image.open(list_images("test")[0]))]
    session = open_session(backend._program.head)
    feed = {FEATURES: backend.compute_outputs(frames).features}

    def run_head():
        return session.run(None, feed)

    # In a stream the backbone evicts the head's weights from the CPU's caches.
    head_seconds = np.median(
        [backend.compute_outputs(frames) and measure_seconds(run_head) for _ in range(30)]
    )
    frame = time_interleaved({"frame": lambda: backend.compute_outputs(frames)})["frame"].median
    table = Table("The head of 200 classes and 20,000 images", "frame", "head", "fraction")
    table.print_row(
        f"{1e3 * frame:.1f} ms",
        f"{1e3 * head_seconds:.2f} ms",
        format_max_target(head_seconds / frame, 0.1),
    )


def compare_with_timm():
    import timm
    import torch

    paths = list_images("test")[::50]
    table = Table("The class token against timm's", "backbone", "largest relative difference")
    for name, entry in BACKBONES.items():
        timm_name = entry.weights.repository.removeprefix("timm/")
        network = timm.create_model(timm_name, pretrained=True, num_classes=0, img_size=224).eval()
        with torch.inference_mode():
            expected = network(torch.from_numpy(preprocess_images(name, paths))).numpy()
        error = np.abs(compute_class_tokens(name, paths) - expected).max() / np.abs(expected).max()
        table.print_row(name, format_max_target(error, 1e-4, "{:.0e}"))


def compare_backbones():
    test, unknown = list_images("test"), list_images("unknown")
    table = Table("Backbones", "backbone", "unknown accepted at 5% false rejects", "top-1")
    for name in BACKBONES:
        recognizer = train(data.require_data("data/grocery/train"), backbone=name)
        results = recognizer.batch(test + unknown)
        scores = np.array([result.score for result in results])
        accepted = compute_accepted_fraction(*np.split(scores, [len(test)]))
        accuracy = np.mean(
            [r.closest == p.parent.name for r, p in zip(results, test, strict=False)]
        )
        table.print_row(name, f"{accepted:.1%}", f"{accuracy:.1%}")


PARTS = {
    "timm": compare_with_timm,
    "quality": measure_quality,
    "backbones": compare_backbones,
    "time": measure_time,
    "scale": measure_scale,
}

if __name__ == "__main__":
    for part_name in sys.argv[1:] or PARTS:
        PARTS[part_name]()
