import threading
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lcsdk
from lcsdk.scoring.decision import FEATURE_SCORES, LOGIT_SCORES, MAX_SCORE, SCORES
from tests.gpu import device
from tests.support import reference

SIZES = [1, 2, 3, 4, 5, 15, 16, 17, 31, 33, 100, 101, 129, 1000, 1001, 1024, 1025, 2049, 21843]
DTYPES = [np.float16, np.float32, np.float64]


@pytest.fixture(params=device.DEVICES)
def decide(request):
    """Run on each available instruction set and on the GPU."""
    if request.param == "cuda":
        yield device.run_decide
    else:
        with device.use_variant(request.param):
            yield lcsdk.decide


def create_logits(row_count, class_count, dtype=np.float32, standard_deviation=4):
    return (
        np.random.default_rng(class_count).normal(size=(row_count, class_count))
        * standard_deviation
    ).astype(dtype)


def create_last_layer(row_count, class_count, feature_count):
    random = np.random.default_rng(class_count + feature_count)
    features = np.maximum(random.normal(size=(row_count + 20, feature_count)), -0.1).astype(
        np.float32
    )
    weight = (random.normal(size=(class_count, feature_count)) * 3 / feature_count**0.5).astype(
        np.float32
    )
    bias = random.normal(size=class_count).astype(np.float32)
    logits = features @ weight.T + bias
    return (
        logits[20:],
        features[20:],
        lcsdk.Statistics.fit(logits[:20], features[:20], weight, bias),
    )


def assert_close(actual, expected, tolerance=1e-5):
    assert np.all(np.abs(actual - expected) <= tolerance * np.maximum(1, np.abs(expected)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("score", [*LOGIT_SCORES, MAX_SCORE])
def test_logit_scores_match_reference(decide, score, dtype):
    for class_count in SIZES:
        logits = create_logits(19, class_count, dtype)
        expected = reference.compute_score(score, logits)
        threshold = float(np.median(expected))
        decision = decide(logits, threshold, score)
        assert_close(decision.score, expected)
        assert np.array_equal(decision.index, logits.argmax(axis=1))
        assert np.array_equal(decision.known, decision.score >= threshold)


@pytest.mark.parametrize("score", FEATURE_SCORES)
@pytest.mark.parametrize(
    ("class_count", "feature_count"), [(2, 3), (10, 512), (33, 31), (1000, 2048)]
)
def test_feature_scores_match_reference(decide, score, class_count, feature_count):
    logits, features, statistics = create_last_layer(18, class_count, feature_count)
    logits[::3, 0] = -np.inf
    for dtype in DTYPES:
        a, f = logits.astype(dtype), np.asfortranarray(features, dtype)
        actual = decide(a, 0, score, features=f, statistics=statistics).score
        assert_close(actual, reference.compute_score(score, a, f, statistics), 1e-4)


@pytest.mark.parametrize(("neighbor_count", "feature_count"), [(1, 5), (17, 3), (19, 40), (133, 9)])
def test_nearest_scores_match_reference_for_every_neighbor(decide, neighbor_count, feature_count):
    logits, _, statistics = create_last_layer(neighbor_count, 2, feature_count)
    features = create_logits(neighbor_count, feature_count)
    directions = features / np.linalg.norm(features, axis=1, keepdims=True)
    statistics = replace(statistics, neighbours=directions)
    for f in features, -features:
        actual = decide(logits, 0, "nearest", features=f, statistics=statistics).score
        assert_close(actual, reference.compute_score("nearest", logits, f, statistics), 1e-4)


@given(
    st.sampled_from([*LOGIT_SCORES, MAX_SCORE]),
    arrays.arrays(
        np.float32,
        arrays.array_shapes(min_dims=2, max_dims=2, max_side=130),
        elements=st.floats(-1e4, 1e4, width=32),
    ),
)
def test_random_finite_logits_match_reference(decide, score, logits):
    decision = decide(logits, 0, score)
    assert_close(decision.score, reference.compute_score(score, logits))
    assert np.array_equal(decision.index, logits.argmax(axis=1))


@pytest.mark.parametrize("offset", [-1e4, 1e4])
def test_large_logit_offset_keeps_precision(decide, offset):
    logits = create_logits(8, 1000) + np.float32(offset)
    assert np.abs(decide(logits, 0).score - reference.compute_score("exp", logits)).max() < 1e-5


def test_long_constant_row_keeps_precision(decide):
    logits = np.full((1, 1_000_003), -0.3, np.float32)
    logits[0, -1] = 0
    assert_close(decide(logits, 0).score, reference.compute_score("exp", logits), 1e-6)


@pytest.mark.parametrize("score", ["softmax", "gen"])
def test_large_margins_give_distinct_scores(decide, score):
    margins = np.array([17, 20, 25, 30] + ([100, 200] if score == "gen" else []), np.float32)
    logits = np.stack([margins, 0 * margins, 0 * margins], axis=1)
    actual = decide(logits, 0, score).score
    assert np.all(np.diff(actual) > 0)
    np.testing.assert_allclose(actual, reference.compute_score(score, logits), rtol=1e-4)


def test_every_float16_value_converts_exactly(decide):
    float16_values = np.arange(2**16, dtype=np.uint16).view(np.float16)[:, None]
    expected = np.where(np.isfinite(float16_values), float16_values, np.nan)[:, 0]
    np.testing.assert_array_equal(decide(float16_values, 0).score, expected)


@pytest.mark.parametrize("class_count", [2, 7, 33, 1000])
def test_ties_go_to_the_lowest_index(decide, class_count):
    upper = np.triu(np.ones((class_count, class_count), np.float32))
    assert np.array_equal(decide(upper, 0).index, np.arange(class_count))


def test_score_equal_to_threshold_is_known(decide):
    logits = create_logits(1, 50)
    score = decide(logits, 0).score[0]
    assert decide(logits, score).known[0]
    assert not decide(logits, np.nextafter(score, np.inf)).known[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("score", [*LOGIT_SCORES, MAX_SCORE])
def test_masked_classes_are_excluded(decide, score, dtype):
    for class_count in 3, 40, 150, 1000:
        logits = create_logits(5, class_count, dtype)
        logits[:, ::2] = -np.inf
        decision = decide(logits, 0, score)
        assert_close(decision.score, reference.compute_score(score, logits[:, 1::2]))
        assert np.array_equal(decision.index, logits.argmax(axis=1))


@pytest.mark.parametrize("score", [*SCORES, "max"])
@pytest.mark.parametrize("class_count", [1, 2, 5, 37, 131])
@pytest.mark.parametrize("non_finite", [np.nan, np.inf])
def test_non_finite_row_is_never_known(decide, score, class_count, non_finite):
    logits, features, statistics = create_last_layer(class_count + 4, class_count, 9)
    logits[np.arange(class_count), np.arange(class_count)] = non_finite
    logits[-4], logits[-3] = non_finite, -np.inf
    features[-2, 4] = non_finite
    decision = decide(logits, -np.inf, score, features=features, statistics=statistics)
    is_finite = np.arange(len(logits)) >= len(logits) - (1 if score in FEATURE_SCORES else 2)
    assert np.array_equal(decision.known, is_finite)
    assert np.array_equal(np.isnan(decision.score), ~is_finite)
    assert np.all((decision.index >= 0) & (decision.index < class_count))


def test_score_that_overflows_from_finite_inputs_is_never_known(decide):
    logits, features, statistics = create_last_layer(2, 5, 9)
    logits[0, :2] = 3e38, -3e38  # their difference overflows float32
    decision = decide(logits, -np.inf, "fdbd", features=features, statistics=statistics)
    assert decision.known.tolist() == [False, True]
    assert np.isnan(decision.score[0])


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_equal_their_copies(decide, dtype):
    base = create_logits(70, 190, dtype)
    views = base[::2], base[:, ::3], base.T, base[::-1, ::-1], np.broadcast_to(base[0], (4, 190))
    for view in views:
        actual, expected = decide(view, 0), decide(view.copy(), 0)
        assert_close(actual.score, expected.score, 1e-6)
        assert np.array_equal(actual.index, expected.index)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("score", [*LOGIT_SCORES, "max"])
@pytest.mark.parametrize("class_count", [2, 3, 7, 12, 24, 43, 64, 65])
def test_score_is_independent_of_row_index_and_other_rows(decide, score, dtype, class_count):
    logits = create_logits(83, class_count, dtype)
    logits[::5, 0] += 150  # the other classes' mass underflows in float32
    logits[1::7, -1], logits[2::11, 0], logits[3::13, 1] = -np.inf, np.nan, np.inf
    expected = decide(logits, 0, score)
    is_valid = (logits < np.inf).all(axis=1)
    assert np.array_equal(np.isnan(expected.score), ~is_valid)
    assert_close(expected.score[is_valid], reference.compute_score(score, logits[is_valid]))
    for rows in np.random.default_rng(0).permutation(83), [0], [4], np.arange(9, 26):
        actual = decide(logits[rows], 0, score)
        assert np.array_equal(actual.score, expected.score[rows], equal_nan=True)
        assert np.array_equal(actual.index, expected.index[rows])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("class_count", [2, 7, 20])
def test_strides_and_threads_do_not_change_scores_of_few_classes(variant, dtype, class_count):
    base = create_logits(120_001, 2 * class_count, dtype)
    for view in base[:, :class_count], base[::-1, ::-2], np.asfortranarray(base[:, ::2]):
        actual, expected = lcsdk.decide(view, 0, threads=3), lcsdk.decide(view.copy(), 0, threads=1)
        assert np.array_equal(actual.score, expected.score)
        assert np.array_equal(actual.index, view.argmax(axis=1))


def test_empty_input_gives_empty_decision(decide):
    decision = decide(np.empty((0, 10), np.float32), 0)
    assert decision.index.shape == decision.score.shape == decision.known.shape == (0,)


def test_unaligned_logits_match_aligned():
    logits = create_logits(3, 40)
    shifted = np.frombuffer(b"\0" + logits.tobytes(), np.float32, offset=1).reshape(3, 40)
    assert np.array_equal(lcsdk.cognizance(shifted), lcsdk.cognizance(logits))


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_is_independent_of_thread_count(dtype):
    logits = create_logits(5003, 1001, dtype)
    serial, parallel = lcsdk.decide(logits, 14, threads=1), lcsdk.decide(logits, 14, threads=7)
    assert np.array_equal(serial.score, parallel.score)
    assert np.array_equal(parallel.index, logits.argmax(axis=1))


def test_decide_releases_gil():
    logits = np.broadcast_to(create_logits(1, 1000), (300_000, 1000))
    worker = threading.Thread(target=lcsdk.cognizance, args=(logits, "gen"), kwargs={"threads": 1})
    worker.start()
    wakeup_count = 0
    while worker.is_alive():
        worker.join(0.001)
        wakeup_count += 1
    assert wakeup_count > 20


def test_lists_and_masked_arrays_are_accepted():
    assert lcsdk.cognizance([[0, 0]])[0] == pytest.approx(np.log(2))
    assert lcsdk.cognizance(np.ma.array([[1.0, 9.0]], mask=[[False, True]]))[0] == 1


@pytest.mark.parametrize(
    ("logits", "options", "message"),
    [
        (np.zeros((2, 3), np.int32), {}, "float32.*int32"),
        (np.zeros((2, 3), ">f4"), {}, "got >f4"),
        (np.zeros(3), {}, r"add \[None\]"),
        (np.zeros((1, 2, 3)), {}, r"\(1, 2, 3\)"),
        (np.zeros((2, 0)), {}, "columns"),
        ([[1], [2, 3]], {}, "array of floats"),
        (np.zeros((2, 3)), {"threshold": np.nan}, "NaN"),
        (np.zeros((2, 3)), {"threshold": None}, "must be a number"),
        (np.zeros((2, 3)), {"score": "energy"}, "choose from exp, cubic"),
        (np.zeros((2, 3)), {"score": "blend"}, "features"),
    ],
)
def test_invalid_argument_error_names_cause(logits, options, message):
    with pytest.raises(lcsdk.Error, match=message):
        lcsdk.decide(logits, **{"threshold": 0, **options})


def test_mismatched_statistics_are_rejected():
    logits, features, statistics = create_last_layer(4, 5, 6)
    with pytest.raises(lcsdk.Error, match="features must be 4 x 6"):
        lcsdk.cognizance(logits, "scale", features=features[:3], statistics=statistics)
    with pytest.raises(lcsdk.Error, match="for 5 classes"):
        lcsdk.cognizance(logits[:, :4], "scale", features=features, statistics=statistics)


def test_decision_has_no_truth_value():
    with pytest.raises(TypeError, match="known"):
        bool(lcsdk.decide([[1.0]], 0))
