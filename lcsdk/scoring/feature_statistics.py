"""Parameters of the feature scores, from a model's last layer and from known images."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lcsdk import _native
from lcsdk.array_types import Float32Array
from lcsdk.errors import InputError

SCORE_COMPONENTS = ("scale", "fdbd", "exp", "cosine")
MAX_FDBD_CLASSES = 4096  # its table has classes x classes floats
MAX_NEIGHBORS = 256  # each costs a dot product per frame


@dataclass(frozen=True, eq=False)
class Statistics:
    """Parameters for the last layer `logits = features @ weight.T + bias`, created by `fit`."""

    weight: Float32Array
    bias: Float32Array
    feature_mean: Float32Array
    neighbours: Float32Array | None = None
    """L2-normalized features of known images, for the score nearest."""
    parts: NDArray[np.float64] = field(default_factory=lambda: np.tile([0.0, 1.0], (4, 1)))
    """The mean and standard deviation, on known images, of each of `SCORE_COMPONENTS`."""

    @classmethod
    def fit(
        cls, logits: ArrayLike, features: ArrayLike, weight: ArrayLike, bias: ArrayLike
    ) -> "Statistics":
        """Fit the statistics to known images.

        Set the threshold on other images: these score higher than new images will.

        Args:
            logits: (N, K), with N >= 2.
            features: The (N, D) input of the last layer.
            weight: The (K, D) weight of the last layer.
            bias: The (K,) bias of the last layer.

        Returns:
            The `statistics` argument of `decide` and `cognizance`.

        Raises:
            InputError: The shapes do not match, or a value is not finite.
        """
        a, f, w, b = (np.array(x, np.float32, order="C") for x in (logits, features, weight, bias))
        if not (
            a.ndim == f.ndim == 2
            and len(a) == len(f) >= 2
            and w.shape == (a.shape[1], f.shape[1])
            and b.shape == a.shape[1:]
        ):
            raise InputError(
                "logits, features, weight and bias must be (N, K), (N, D), (K, D) and (K,), with "
                f"N of 2 or more; got {a.shape}, {f.shape}, {w.shape} and {b.shape}"
            )
        if not all(np.isfinite(x).all() for x in (a, f, w, b)):
            raise InputError("logits, features, weight and bias must be finite")

        directions = f / np.maximum(np.linalg.norm(f, axis=1, keepdims=True), np.float32(1e-12))
        neighbor_indices = (
            np.linspace(0, len(f) - 1, min(len(f), MAX_NEIGHBORS)).round().astype(int)
        )
        cosines = directions @ directions[neighbor_indices].T
        cosines[
            neighbor_indices, np.arange(len(neighbor_indices))
        ] = -1  # a new image is never its own neighbour
        unstandardized = cls(
            w, b, f.mean(axis=0, dtype=np.float64).astype(np.float32), directions[neighbor_indices]
        )

        parts = unstandardized.parts.copy()
        for row, component in enumerate(SCORE_COMPONENTS):
            if component == "cosine":
                values = cosines.max(axis=1).astype(np.float64)
            elif component in ("exp", *unstandardized.scores):
                values = _native.decide(a, 0, component, True, f, unstandardized.native, 0)[1]
            else:
                continue
            parts[row] = values.mean(), values.std() or 1
        return replace(unstandardized, parts=parts)

    @property
    def scores(self) -> tuple[str, ...]:
        """The feature scores that these statistics support."""
        boundary_scores = ("fdbd", "blend") if len(self.bias) <= MAX_FDBD_CLASSES else ()
        return ("scale", *boundary_scores, *(() if self.neighbours is None else ("nearest",)))

    @cached_property
    def inverse_distances(self) -> Float32Array | None:
        """1 / |W_i - W_j| for each pair of classes, and 0 where the two are equal."""
        if "fdbd" not in self.scores:
            return None
        weight = self.weight.astype(np.float64)
        # In place: page faults on (K, K) temporaries would cost more than the product does.
        squared_distances = weight @ weight.T
        squared_norms = squared_distances.diagonal().copy()
        squared_distances *= -2
        squared_distances += squared_norms
        squared_distances += squared_norms[:, None]
        is_equal = squared_distances <= 2e-12 * squared_norms[:, None]
        squared_distances[is_equal] = np.inf
        inverse: Float32Array = np.empty(is_equal.shape, np.float32)
        np.sqrt(squared_distances, out=inverse, casting="same_kind")
        return np.reciprocal(inverse, out=inverse)

    @cached_property
    def native(self) -> _native.Statistics:
        class_count, feature_count = self.weight.shape
        tables = self.bias, self.inverse_distances, self.feature_mean, self.neighbours
        return _native.Statistics(class_count, feature_count, *tables, self.parts.tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        # Worker processes rebuild the cached tables.
        return Statistics, (self.weight, self.bias, self.feature_mean, self.neighbours, self.parts)
