"""The `Backend` protocol, with its settings and outputs."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.array_types import Float32Array
from lcsdk.errors import SettingError
from lcsdk.images.frame import Frame
from lcsdk.models.model import PRECISIONS, Rule


@dataclass(frozen=True)
class Settings:
    """The runtime options of a `Recognizer`."""

    cache_directory: Path
    device: str = "auto"
    precision: str | None = None
    threads: int | None = None
    build: bool = True

    def __post_init__(self) -> None:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", str(self.device)):
            raise SettingError(f"device must be auto, cpu, cuda or cuda:N; got {self.device!r}")
        if self.precision not in (None, *PRECISIONS):
            raise SettingError(
                f"precision must be one of {', '.join(PRECISIONS)}; got {self.precision!r}"
            )
        if self.threads is not None and not (
            isinstance(self.threads, Integral) and 1 <= self.threads <= 1024
        ):
            raise SettingError(f"threads must be from 1 to 1024; got {self.threads!r}")

    @property
    def thread_count(self) -> int:
        return self.threads or onnx_runtime.get_default_thread_count()


RowDecision = tuple[int, float, bool, bool]
"""One frame's class index, score, known and blank. A non-finite output gives a NaN score."""


def convert_rule(rule: Rule) -> _native.Rule:
    """Return `rule` in the form that the decision kernels take."""
    statistics = rule.statistics.native if rule.statistics else None
    return _native.Rule(
        rule.score, rule.threshold, rule.min_contrast, statistics, rule.background_index
    )


class Outputs(NamedTuple):
    """One row per frame, in host memory that the caller owns."""

    logits: Float32Array
    features: Float32Array
    """No columns when the graph has no head."""
    contrast: Float32Array

    @classmethod
    def concatenate(cls, parts: Sequence["Outputs"]) -> "Outputs":
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def select_rows(self, rows: slice | NDArray[Any]) -> "Outputs":
        return Outputs(*(column[rows] for column in self))

    @property
    def finite_mask(self) -> NDArray[np.bool_]:
        """For each frame, whether its logits and features are all finite."""
        return np.asarray(np.isfinite(self.logits).all(1) & np.isfinite(self.features).all(1))


class Backend(Protocol):
    """Runs one model, with its recipe and its rule for `precision`. Not thread-safe."""

    @property
    def device(self) -> str: ...

    @property
    def precision(self) -> str: ...

    @property
    def calibration_key(self) -> str:
        """The key in `Model.calibrations` of the graph that it runs."""

    @property
    def batch_size(self) -> int:
        """The number of frames per call at which it reaches its full throughput."""

    @property
    def threshold(self) -> float:
        """The threshold that `decide` applies; NaN if the model has none."""

    def decide(self, frames: Sequence[Frame]) -> list[RowDecision]:
        """Return the decision for each of one or more `frames`."""

    def decide_arrays(
        self, images: tuple[Any, ...], pixels: str | None
    ) -> list[RowDecision] | None:
        """As `decide`, on the caller's own arrays; None if they must be wrapped as frames."""

    def compute_outputs(self, frames: Sequence[Frame]) -> Outputs:
        """Return the outputs of one or more `frames`. The model needs no rule."""

    def close(self) -> None: ...
