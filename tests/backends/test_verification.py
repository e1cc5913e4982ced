import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk.backends.verification import compare_outputs


@given(st.integers(0, 99), st.floats(1e-3, 1))
def test_scaled_error_matches_allclose(seed, tolerance):
    expected, noise = np.random.default_rng(seed).normal(size=(2, 3, 4))
    actual = expected + noise * tolerance
    is_close = compare_outputs(actual, expected).max_scaled <= tolerance
    assert is_close == np.allclose(actual, expected, tolerance, tolerance)


def test_errors_of_one_value_per_image():
    assert compare_outputs([4, 0, 1], [4, 0, 4]) == pytest.approx((3, 3**0.5, 0.6, 0.75))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_actual_value_fails_every_tolerance(value):
    assert not np.isfinite(compare_outputs([[1, value]], [[1, 2]])).any()
    assert compare_outputs([[1, value]], [[1, value]]) == (0, 0, 0, 0)
