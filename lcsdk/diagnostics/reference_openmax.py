"""OpenMax in the reference code's order of work: class by class, crop by crop, in Python.

A timing baseline. It gives the same results as `lcsdk.OpenMax`, and omits the reference's
reading of files and its calls into SciPy and libMR.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk.array_types import Float64Array
from lcsdk.openmax.distances import EUCLIDEAN_UNIT
from lcsdk.openmax.estimator import OpenMax
from lcsdk.openmax.weibull import Weibull, fit_weibull


class ClassModel(NamedTuple):
    """One class in one crop."""

    mean: Float64Array
    weibull: Weibull


def fit_classes(
    logits: NDArray[Any], labels: NDArray[Any], tail: int = 20, offset: float = 10_000
) -> dict[int, list[ClassModel]]:
    """Fit the classes in `labels` from (N, crops, K) `logits`."""
    classes = {}
    for index in np.unique(labels).tolist():
        samples = logits[labels == index].astype(np.float64)
        correct_samples = np.array(
            [x for x in samples if _compute_softmax(x).mean(axis=0).argmax() == index]
        )
        crops = []
        for crop in range(logits.shape[1]):
            mean = correct_samples[:, crop].mean(axis=0)
            distances = sorted(
                _compute_distance(sample, mean) for sample in correct_samples[:, crop]
            )
            crops.append(ClassModel(mean, fit_weibull(np.array(distances[-tail:]), offset)))
        classes[index] = crops
    return classes


def convert_openmax(openmax: OpenMax) -> dict[int, list[ClassModel]]:
    """Return the result of `fit_classes` from a fitted `openmax`, which is much faster."""
    parts = np.stack(openmax.weibull, axis=-1).tolist()
    return {
        index: [
            ClassModel(mean, Weibull(*part)) for mean, part in zip(means, parts[index], strict=True)
        ]
        for index, means in enumerate(openmax.means)
    }


def compute_probabilities(
    classes: dict[int, list[ClassModel]],
    logits: NDArray[Any],
    alpha: int = 10,
    offset: float = 10_000,
) -> Float64Array:
    """Return the probabilities for one image's (crops, K) logits."""
    image = logits.astype(np.float64)
    weights = np.zeros(len(classes))
    weights[np.argsort(-_compute_softmax(image).mean(axis=0))[:alpha]] = (
        np.arange(alpha, 0, -1) / alpha
    )
    revised = []
    for crop, values in enumerate(image):
        revised_logits = []
        for index in range(len(classes)):
            mean, (shift, shape, log_scale) = classes[index][crop]
            ratio = max(1 + (_compute_distance(values, mean) - float(shift)) / offset, 1e-300)
            power = float(shape) * (math.log(ratio) - float(log_scale))
            outlier = -math.expm1(-math.exp(min(power, 700)))
            revised_logits.append(values[index] * (1 - outlier * weights[index]))
        revised.append([*revised_logits, values.sum() - sum(revised_logits)])
    mean_over_crops: Float64Array = _compute_softmax(np.array(revised)).mean(axis=0)
    return mean_over_crops


def _compute_distance(a: Float64Array, mean: Float64Array) -> float:
    cosine = a @ mean / math.sqrt((a @ a) * (mean @ mean))
    return float(np.linalg.norm(a - mean) / EUCLIDEAN_UNIT + 1 - cosine)


def _compute_softmax(logits: Float64Array) -> Float64Array:
    powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Float64Array = powers / powers.sum(axis=-1, keepdims=True)
    return probabilities
