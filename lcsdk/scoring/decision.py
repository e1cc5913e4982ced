"""Scores and decisions from logits, for applications that run their own model."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.cuda.detection import is_cuda_array, require_kernels
from lcsdk.errors import InputError
from lcsdk.scoring.feature_statistics import Statistics

LOGIT_SCORES = ("exp", "cubic", "softmax", "gen")
FEATURE_SCORES = ("scale", "fdbd", "blend", "nearest")
SCORES = LOGIT_SCORES + FEATURE_SCORES
"""The scores that calibration and evaluation compare."""
MAX_SCORE = "max"
"""The largest logit, which is the score of a trained head."""
ALL_SCORES = (*SCORES, MAX_SCORE)


@dataclass(slots=True, eq=False)
class Decision:
    """One element for each row of logits, on the device that held them.

    On a GPU the three are CudaArrays, which `torch.from_dlpack` and `cupy.asarray` wrap
    without a copy and `numpy.asarray` copies to the host.
    """

    index: NDArray[np.int64]
    score: NDArray[np.float64]
    known: NDArray[np.bool_]

    def __bool__(self) -> NoReturn:
        raise TypeError("a Decision is neither true nor false: test its known array")


def decide(
    logits: Any,
    threshold: float,
    score: str = "exp",
    *,
    features: Any = None,
    statistics: Statistics | None = None,
    threads: int | None = None,
) -> Decision:
    """Compute the argmax, the score and `score >= threshold` of each row, in one pass.

    Args:
        logits: (N, K) floats, on the host or a GPU. -inf masks a class.
        threshold: The minimum score of a known row.
        score: "exp" (log-sum-exp), "cubic", "softmax", "gen" or "max"; or, with `features`
            and `statistics`, "scale", "fdbd", "blend" or "nearest".
        features: The (N, D) input of the last layer, on the device of `logits`.
        statistics: The result of `Statistics.fit`.
        threads: The maximum number of CPU threads. None uses the available cores.

    Returns:
        Arrays of length N. A row with NaN or +inf, or with every class masked, has a NaN score and
        is not known.

    Raises:
        InputError: An argument has an invalid type, shape or value.
    """
    try:
        if type(logits) is not np.ndarray:
            if is_cuda_array(logits):
                return Decision(
                    *_load_cuda_decide()(logits, threshold, score, features, statistics)
                )
            logits = _convert_host_array(logits, "logits")
        if features is not None:
            features = _convert_host_array(features, "features")
        tables = None if statistics is None else statistics.native
        return Decision(
            *_native.decide(logits, threshold, score, True, features, tables, threads or 0)
        )
    except TypeError:
        for name, value, accepted, description in (
            ("threshold", threshold, Real, "a number"),
            ("score", score, str, "a string"),
            ("threads", threads or 0, Integral, "an int or None"),
        ):
            if not isinstance(value, accepted):
                raise InputError(f"`{name}` must be {description}; got {value!r}") from None
        raise InputError(f"`threshold` or `threads` is too large: {threshold}, {threads}") from None


def cognizance(
    logits: Any,
    score: str = "exp",
    *,
    features: Any = None,
    statistics: Statistics | None = None,
    threads: int | None = None,
) -> NDArray[np.float64]:
    """Compute the score of each row. Higher means more known.

    Args:
        logits: (N, K) floats, on the host or a GPU. -inf masks a class.
        score: A score name, as in `decide`. "exp" is log-sum-exp.
        features: The (N, D) input of the last layer, for the feature scores.
        statistics: The result of `Statistics.fit`, for the feature scores.
        threads: The maximum number of CPU threads. None uses the available cores.

    Returns:
        The (N,) scores, on the device of `logits`.

    Raises:
        InputError: An argument has an invalid type, shape or value.
    """
    return decide(
        logits, math.inf, score, features=features, statistics=statistics, threads=threads
    ).score


@cache
def _load_cuda_decide() -> Callable[..., tuple[Any, Any, Any]]:
    require_kernels()
    from lcsdk.scoring.cuda_decision import decide_on_cuda

    return decide_on_cuda


def _convert_host_array(values: Any, name: str) -> NDArray[Any]:
    if type(values) is np.ndarray:
        return values
    if is_cuda_array(values):
        raise InputError(f"the logits are on the host, so the {name} must be there too")
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind == "f":
        return np.asarray(values.filled(-np.inf))
    try:
        if isinstance(values, list | tuple):
            return np.array(values, np.float64)
        # A tensor with requires_grad cannot be converted until it is detached.
        return np.asarray(values.detach() if hasattr(values, "detach") else values)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of floats: {error}") from error
