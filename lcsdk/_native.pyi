from collections.abc import Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_FRAME_DIMENSION: int
MAX_INPUT_DIMENSION: int
MIN_CONTRAST: float

class DType(Enum):
    uint8 = ...
    float16 = ...
    float32 = ...
    float64 = ...

class Fit(Enum):
    crop = ...
    stretch = ...
    pad = ...

class Filter(Enum):
    antialias = ...
    linear = ...
    nearest = ...
    bicubic = ...

class Order(Enum):
    rgb = ...
    bgr = ...
    gray = ...

class Layout(Enum):
    nchw = ...
    nhwc = ...

class Recipe:
    def __init__(
        self,
        width: int,
        height: int,
        fit: Fit,
        crop_fraction: float,
        filter: Filter,
        order: Order,
        scale: float,
        mean: Sequence[float],
        deviation: Sequence[float],
        layout: Layout,
        dtype: DType,
    ) -> None: ...

class Statistics:
    def __init__(
        self,
        classes: int,
        features: int,
        bias: NDArray[np.float32] | None,
        inverse_distances: NDArray[np.float32] | None,
        feature_mean: NDArray[np.float32] | None,
        neighbours: NDArray[np.float32] | None,
        parts: Sequence[tuple[float, float]],
    ) -> None: ...

class Rule:
    def __init__(
        self,
        score: str,
        threshold: float,
        min_contrast: float,
        statistics: Statistics | None,
        background_index: int = -1,
    ) -> None: ...

def decide_frames(
    logits: NDArray[Any], features: NDArray[Any], contrast: Sequence[float], rule: Rule, /
) -> list[tuple[int, float, bool, bool]]: ...
def list_variants() -> list[str]: ...
def get_variant() -> str: ...
def set_variant(name: str, /) -> None: ...
def count_available_cores() -> int: ...
def needs_features(score: str, /) -> bool: ...
def decide(
    logits: NDArray[Any],
    threshold: float,
    score: str,
    masking: bool,
    features: NDArray[Any] | None,
    statistics: Statistics | None,
    threads: int,
    /,
) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.bool_]]: ...
def run_dense_stack(
    layers: Sequence[tuple[NDArray[Any], NDArray[np.float32] | None, NDArray[np.float32], bool]],
    activations: Sequence[NDArray[np.float32]],
    threads: int,
) -> None: ...
def list_encoder_variants() -> list[str]: ...
def run_encoder(
    weights: NDArray[np.int8],
    parameters: NDArray[np.float32],
    mask: NDArray[np.float32],
    epsilon: float,
    input: NDArray[np.float32],
    output: NDArray[np.float32],
    threads: int,
    variant: str = "",
) -> None: ...
def supports_lrn(channels: int, size: int, alpha: float, bias: float, /) -> bool: ...
def apply_lrn(
    input: NDArray[np.float32], output: NDArray[np.float32], size: int, alpha: float, bias: float
) -> None: ...
def get_frame_size(image: object, pixels: str, /) -> tuple[int, int]: ...
def preprocess(
    image: object,
    pixels: str,
    box: tuple[int, int, int, int] | None,
    recipe: Recipe,
    out: NDArray[Any],
    threads: int,
    /,
) -> float: ...
