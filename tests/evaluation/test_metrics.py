import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcsdk
from tests.support.paper_data import PUBLISHED_TABLE11, convert_table11_arrays, read_table8_rows


@pytest.mark.parametrize("method", PUBLISHED_TABLE11)
def test_metrics_match_table_11(data_directory, method):
    saved = np.load(data_directory / "paper/table11.npz")
    metrics = lcsdk.evaluate(*convert_table11_arrays(saved, method))
    assert metrics.q1 == pytest.approx(saved[f"{method}_q1"], abs=1e-9)
    assert metrics.pr_auc == pytest.approx(saved[f"{method}_pr_auc"], abs=1e-9)
    assert metrics.threshold == saved[f"{method}_threshold"]
    np.testing.assert_array_equal(metrics.counts[1:], saved[f"{method}_counts"])


def test_plain_classifier_matches_table_11(data_directory):
    saved = np.load(data_directory / "paper/table11.npz")
    metrics = lcsdk.evaluate(*convert_table11_arrays(saved, "exp"), threshold=-math.inf)
    assert metrics.q1 == pytest.approx(saved["no_rejection_q1"], abs=1e-9)


def test_metrics_match_table_8(data_directory):
    rows = read_table8_rows(data_directory / "paper/tables678.csv")
    assert len(rows) == 8
    for row, outcomes in rows:
        truth, predicted, scores, fooling = np.repeat(
            [
                [0, 0, -1, -1, 0, -1, -1],
                [0, 1, 0, 0, 0, 0, 0],
                [1, 1, 1, 1, 0, 0, 0],
                [0, 0, 1, 0, 0, 1, 0],
            ],
            outcomes,
            axis=1,
        )
        metrics = lcsdk.evaluate(truth, predicted, scores, 0.5, fooling=fooling)
        assert metrics.outcomes == outcomes
        assert metrics.f_acc == pytest.approx(float(row["f_acc_recomputed"]), abs=1e-9)
        assert metrics.c_acc == pytest.approx(float(row["c_acc_recomputed"]), abs=1e-9)
        assert metrics.c_acc == pytest.approx(float(row["c_acc_printed"]), abs=5e-4)
        is_erratum = (row["method"], row["case"]) == ("exp", "III")
        assert (abs(metrics.f_acc - float(row["f_acc_printed"])) > 5e-4) == is_erratum


def compute_reference_metrics(samples, threshold):
    """Q1, and the unknown class's precision and recall, counted one sample at a time."""
    tp, fp, fn = Counter(), Counter(), Counter()
    for truth, predicted, score in samples:
        decision = predicted if score >= threshold else -1
        tp[truth] += decision == truth
        fn[truth] += decision != truth
        fp[decision] += decision != truth
    p = {c: tp[c] / (tp[c] + fp[c] + 1e-4) for c in tp}
    r = {c: tp[c] / (tp[c] + fn[c]) for c in tp}
    f = {c: 2 * p[c] * r[c] / (p[c] + r[c] + 1e-4) for c in tp}
    return (f.pop(-1) + sum(f.values()) / len(f)) / 2, p[-1], r[-1]


SCORES = st.sampled_from([-math.inf, -1.0, 0.0, 0.5, 1.0, 2.0, 3.0, math.inf, math.nan])
SAMPLES = st.lists(
    st.tuples(
        st.sampled_from([-1, -1, 0, 1, 700]), st.sampled_from([-1, 0, 1, 5, 700, 900]), SCORES
    ),
    max_size=40,
).map(lambda samples: [(0, 0, 1.0), (-1, 1, 0.5), *samples])


@given(SAMPLES)
def test_sweep_equals_exhaustive_search(samples):
    metrics = lcsdk.evaluate(*zip(*samples, strict=True))
    thresholds = sorted({score for *_, score in samples if not math.isnan(score)})
    points = {threshold: compute_reference_metrics(samples, threshold) for threshold in thresholds}
    best = max(q1 for q1, *_ in points.values())
    assert metrics.q1 == pytest.approx(best, abs=1e-12)
    assert metrics.threshold == max(t for t, (q1, *_) in points.items() if q1 > best - 1e-12)
    precisions = {recall: precision for _, precision, recall in points.values()}
    assert metrics.pr_auc == pytest.approx(np.diff([0, *precisions]) @ list(precisions.values()))


@given(SAMPLES, st.floats(-2, 4))
def test_q1_at_given_threshold_matches_reference(samples, threshold):
    metrics = lcsdk.evaluate(*zip(*samples, strict=True), threshold)
    assert (metrics.q1, metrics.threshold) == (
        pytest.approx(compute_reference_metrics(samples, threshold)[0]),
        threshold,
    )


@given(SAMPLES)
def test_auroc_equals_pair_count_with_rejections_lowest(samples):
    ranks = [(t, (0, 0) if p == -1 or math.isnan(s) else (1, s)) for t, p, s in samples]
    pairs = [(k > u) + (k == u) / 2 for a, k in ranks if a >= 0 for b, u in ranks if b < 0]
    assert lcsdk.evaluate(*zip(*samples, strict=True)).auroc == pytest.approx(np.mean(pairs))


def test_unknown_accepted_follows_false_reject_rate():
    truth, scores = [0] * 100 + [-1] * 4, [*range(100), 4.5, 5, 29, 200]
    for rate, accepted in (0, 1), (0.05, 0.75), (0.06, 0.5), (0.29, 0.5), (0.3, 0.25):
        metrics = lcsdk.evaluate(truth, [0] * 104, scores, false_reject=rate)
        assert metrics.unknown_accepted == accepted
    assert math.isnan(lcsdk.evaluate(truth, [-1] * 6 + [0] * 98, scores).unknown_accepted)


def test_nan_scores_are_rejected():
    metrics = lcsdk.evaluate([0, -1], [0, 0], [math.nan] * 2)
    assert (metrics.outcomes.known_rejected, metrics.outcomes.unknown_rejected) == (1, 1)
    assert math.isnan(metrics.c_acc)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([0, 1], [0, 1], [1, 2]), {}, "2 known and 0 unknown"),
        (([], [], []), {}, "0 known and 0 unknown"),
        (([0, -1], [0], [1, 2]), {}, "equal lengths"),
        (([0, -2], [0, 0], [1, 2]), {}, "truth must hold class indices"),
        (([0, -1], [0.5, 0], [1, 2]), {}, "predicted must hold class indices"),
        ((["a", "b"], [0, 0], [1, 2]), {}, "truth must be numbers"),
        (([0, -1], [0, 0], [[1], [2]]), {}, r"shape \(N,\)"),
        (([0, -1], [0, 0], [1, 2], math.nan), {}, "threshold must be a number"),
        (([0, -1], [0, 0], [1, 2]), {"false_reject": 5}, "0.05"),
        (([0, -1], [0, 0], [1, 2]), {"fooling": [1, 0]}, "truth is -1"),
    ],
)
def test_evaluate_rejects_invalid_arguments(arguments, options, message):
    with pytest.raises(lcsdk.Error, match=message):
        lcsdk.evaluate(*arguments, **options)
