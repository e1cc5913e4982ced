import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lcsdk
from lcsdk.diagnostics import reference_openmax
from lcsdk.openmax.weibull import fit_weibull


def create_training_data(classes=6, samples_per_class=30, crops=(), seed=0):
    labels = np.arange(classes * samples_per_class) % classes
    logits = np.random.default_rng(seed).normal(size=(len(labels), *crops, classes))
    logits[np.arange(len(labels)), ..., labels] += 10
    return logits, labels


@pytest.mark.parametrize("prefix", ["", "crops_"])
@pytest.mark.parametrize("offset", [10_000, 1])
def test_openmax_matches_reference_code(data_directory, prefix, offset):
    saved = np.load(data_directory / "paper/openmax.npz")
    options = {} if offset == 10_000 else {"offset": offset}
    fitted = lcsdk.OpenMax.fit(
        saved[f"{prefix}train_logits"], saved[f"{prefix}train_labels"], **options
    )
    shift, shape, log_scale = fitted.weibull
    for actual, name, tolerance in (
        (fitted.means, "mav", {"atol": 1e-12, "rtol": 0}),
        (fitted.tails, "tail", {"atol": 1e-12, "rtol": 0}),
        (shift, "shift", {"atol": 1e-12, "rtol": 0}),
        (shape, f"shape_t{offset}", {"rtol": 2e-5}),
        (offset * np.exp(log_scale), f"scale_t{offset}", {"rtol": 2e-5}),
        (
            fitted.probabilities(saved[f"{prefix}test_logits"]),
            f"probs_t{offset}",
            {"atol": 2e-5, "rtol": 0},
        ),
    ):
        np.testing.assert_allclose(actual.squeeze(), saved[prefix + name], **tolerance)


@pytest.mark.parametrize("crops", [1, 3])
def test_probabilities_match_per_class_loop_at_any_batch_size(crops):
    logits, labels = create_training_data(12, crops=[crops])
    images = np.random.default_rng(1).normal(size=(4000, crops, 12)) + logits[np.arange(4000) % 99]
    fitted, reference = (
        lcsdk.OpenMax.fit(logits, labels),
        reference_openmax.fit_classes(logits, labels),
    )
    batch_probabilities = fitted.probabilities(images)
    assert np.ptp(batch_probabilities[:, -1]) > 0.5
    for row in range(0, 4000, 131):
        expected = reference_openmax.compute_probabilities(reference, images[row])
        np.testing.assert_allclose(batch_probabilities[row], expected, atol=1e-7)
        np.testing.assert_allclose(fitted.probabilities(images[[row]])[0], expected, atol=1e-7)


@given(
    st.lists(st.integers(0, 1000), min_size=3, max_size=40).filter(lambda x: len(set(x)) > 1),
    st.sampled_from([1e-6, 1e-3, 1]),
    st.sampled_from([1, 10_000]),
)
def test_weibull_fit_maximizes_likelihood(values, unit, offset):
    tail = np.array(values) * unit
    shift, shape, log_scale = fit_weibull(np.append(np.nan, tail), offset)
    logs = np.log1p((tail - shift) / offset)

    def compute_likelihood(k, scale):
        return (np.log(k) + k * (logs - scale) - np.exp(k * (logs - scale))).sum()

    for change in -0.01, 0.01:
        assert compute_likelihood(shape, log_scale) > compute_likelihood(
            shape * (1 + change), log_scale
        )
        assert compute_likelihood(shape, log_scale) > compute_likelihood(
            shape, log_scale + change / shape
        )


def test_fit_names_class_with_too_few_samples():
    logits, labels = create_training_data()
    logits[np.flatnonzero(labels == 4)[:11], 0] = 99
    with pytest.raises(lcsdk.Error, match="class 4 has 19 correctly classified samples of the 20"):
        lcsdk.OpenMax.fit(logits, labels)


def test_fit_names_class_with_constant_tail():
    logits, labels = create_training_data()
    logits[labels == 2] = logits[2]
    with pytest.raises(lcsdk.Error, match="class 2 has a constant tail"):
        lcsdk.OpenMax.fit(logits, labels)
    assert lcsdk.OpenMax.fit(logits, labels, partial=True).pooled == (2,)


def test_partial_fit_pools_small_classes_and_skips_empty_ones():
    logits, labels = create_training_data()
    is_selected = (labels > 1) | (np.arange(len(labels)) == 1)
    fitted = lcsdk.OpenMax.fit(logits[is_selected], labels[is_selected], alpha=1, partial=True)
    assert (fitted.unfitted, fitted.pooled) == ((0,), (1,))
    complete = lcsdk.OpenMax.fit(logits, labels)
    np.testing.assert_array_equal(fitted.tails[2:], complete.tails[2:])
    near, far_from_0, far_from_1 = logits[1], [9, -30, 0, 0, 0, 0], [-30, 9, 0, 0, 0, 0]
    assert fitted.predict([near, far_from_0, far_from_1])[0].tolist() == [1, 0, -1]


def test_partial_fit_raises_without_samples_to_pool():
    with pytest.raises(lcsdk.Error, match=r"class 0 has 1 .* too few even to pool"):
        lcsdk.OpenMax.fit(*create_training_data(samples_per_class=1), partial=True)


def test_alpha_is_limited_to_class_count():
    logits, labels = create_training_data(3)
    default, three = lcsdk.OpenMax.fit(logits, labels), lcsdk.OpenMax.fit(logits, labels, alpha=3)
    np.testing.assert_array_equal(default.probabilities(-logits), three.probabilities(-logits))
    np.testing.assert_allclose(default.probabilities(-logits).sum(axis=1), 1)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_non_finite_row_is_unknown_and_isolated(non_finite):
    logits, labels = create_training_data()
    fitted = lcsdk.OpenMax.fit(logits, labels, alpha=2)
    images = np.array([fitted.means[0, 0], fitted.means[1, 0], np.zeros(6), logits[2] * 1e30])
    images[1, 3] = non_finite
    predicted, scores = fitted.predict(images)
    assert predicted[:2].tolist() == [0, -1]
    assert np.isnan(scores).tolist() == [False, True, False, False]


def test_unknown_prediction_scores_sum_of_other_classes():
    fitted = lcsdk.OpenMax.fit(*create_training_data())
    image = [[5, 5, 5, 4, 4, 4]]
    predicted, scores = fitted.predict(image)
    assert predicted[0] == -1
    assert scores[0] == pytest.approx(fitted.probabilities(image)[0, :-1].sum())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: lcsdk.OpenMax.fit(x[0], y), "shape"),
        (lambda x, y: lcsdk.OpenMax.fit(x, y[1:]), "180 class indices"),
        (lambda x, y: lcsdk.OpenMax.fit(x, y - 1), "from 0 to 5; got -1"),
        (lambda x, y: lcsdk.OpenMax.fit(x * np.nan, y), "class 0 has logits that are NaN"),
        (lambda x, y: lcsdk.OpenMax.fit(x[:0], y[:0], partial=True), "class 0 has 0"),
        (lambda x, y: lcsdk.OpenMax.fit(x, y, tail=2), "tail must be"),
        (lambda x, y: lcsdk.OpenMax.fit(x, y, alpha=0), "alpha must be"),
        (lambda x, y: lcsdk.OpenMax.fit(x, y, offset=0), "offset must be"),
        (lambda x, y: lcsdk.OpenMax.fit(x, y).probabilities(x[:, :5]), "6 classes"),
    ],
)
def test_openmax_rejects_invalid_arguments(call, message):
    with pytest.raises(lcsdk.Error, match=message):
        call(*create_training_data())
