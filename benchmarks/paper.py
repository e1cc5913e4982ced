"""The paper's speed table, OpenMax beside pytorch-ood's, and the sweep of a million samples."""

import time
import warnings

import numpy as np
import torch
from pytorch_ood.detector import OpenMax as BaselineOpenMax

import lcsdk
from benchmarks.baselines import preprocessing
from benchmarks.table import Table, format_max_target, format_min_target
from lcsdk.diagnostics import reference_openmax
from lcsdk.diagnostics.paper_speed_table import CLASS_COUNT, generate_logits, measure_speed_table
from lcsdk.timing import format_duration, time_interleaved


def print_cognizance_targets(speeds):
    table = Table("cognizance at batch 1, in fp32 AlexNet classifications", "method", "relative")
    for row in speeds.per_image:
        if "cognizance" in row.method and row.batch == 1:
            table.print_row(
                row.method, format_max_target(row.relative, row.published_relative / 2, "{:.1e}")
            )


def time_call(call):
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def print_openmax_rows(table, class_count):
    """pytorch-ood's output depends on the batch, so lcsdk's is checked against the reference."""
    logits, labels = generate_logits(30 * class_count, 1, class_count)
    logits = np.ascontiguousarray(logits[:, 0, :class_count])
    openmax, lcsdk_seconds = time_call(lambda: lcsdk.OpenMax.fit(logits, labels))
    # Its closest setting to the reference distance: Euclidean and cosine, 1 to 200.
    baseline = BaselineOpenMax(None, tailsize=20, alpha=10, euclid_weight=1 / 201)
    _, baseline_seconds = time_call(
        lambda: baseline.fit_logits(torch.from_numpy(logits), torch.from_numpy(labels))
    )
    ratio = format_min_target(baseline_seconds / lcsdk_seconds, 2)
    table.print_row(
        class_count,
        f"fit {len(logits):,}",
        format_duration(lcsdk_seconds),
        format_duration(baseline_seconds),
        ratio,
    )

    images = np.ascontiguousarray(
        generate_logits(256, 1, class_count, seed=1)[0][:, 0, :class_count]
    )
    reference = reference_openmax.convert_openmax(openmax)
    expected = [
        reference_openmax.compute_probabilities(reference, image[None]) for image in images[:8]
    ]
    np.testing.assert_allclose(openmax.probabilities(images[:8]), expected, atol=1e-6)
    for batch_size in 1, 16, 256:
        array, tensor = images[:batch_size], torch.from_numpy(images[:batch_size])
        times = time_interleaved(
            {
                "lcsdk": lambda array=array: openmax.probabilities(array),
                "baseline": lambda tensor=tensor: baseline.predict_logits(tensor),
            },
            0.5,
        )
        lcsdk_median, baseline_median = (t.median for t in times.values())
        table.print_row(
            class_count,
            f"batch {batch_size}",
            format_duration(lcsdk_median),
            format_duration(baseline_median),
            format_min_target(baseline_median / lcsdk_median, 2),
        )


def print_sweep_row():
    random, count = np.random.default_rng(0), 1_000_000
    truth = np.where(random.random(count) < 0.5, random.integers(0, CLASS_COUNT, count), -1)
    predicted = np.where(random.random(count) < 0.4, random.integers(0, CLASS_COUNT, count), truth)
    predicted = np.where(predicted < 0, random.integers(0, CLASS_COUNT, count), predicted)
    scores = random.normal(truth >= 0)
    best, seconds = time_call(lambda: lcsdk.evaluate(truth, predicted, scores))
    for step in -0.1, 0.1:
        assert lcsdk.evaluate(truth, predicted, scores, best.threshold + step).q1 < best.q1
    Table("lcsdk.evaluate", "samples", "classes", "time").print_row(
        f"{count:,}", CLASS_COUNT, format_max_target(seconds, 3, "{:.2f} s")
    )


def main():
    torch.set_num_threads(preprocessing.THREAD_COUNT)
    speeds = measure_speed_table(device="cpu", threads=preprocessing.THREAD_COUNT)
    print(speeds.format_text())
    print_cognizance_targets(speeds)
    table = Table("OpenMax, one crop", "classes", "work", "lcsdk", "pytorch-ood", "speedup")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # overflow inside the baseline's Weibull
        for class_count in CLASS_COUNT, 10:
            print_openmax_rows(table, class_count)
    print_sweep_row()


if __name__ == "__main__":
    main()
