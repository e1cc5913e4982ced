"""`Model`: the immutable value that a zoo name, an ONNX file or a bundle is loaded into."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.errors import SettingError
from lcsdk.graph.definition import Graph, Ranges, Signature
from lcsdk.images.preprocess import RECIPES, Preprocess
from lcsdk.images.regions import Roi
from lcsdk.models.training_set import TrainingSet
from lcsdk.scoring.feature_statistics import Statistics

PRECISIONS = ("fp32", "fp16", "int8")
# TensorRT runs a differently quantized graph than the CPU, so it has a calibration of its own.
CUDA_INT8 = "int8-cuda"
CALIBRATION_KEYS = (*PRECISIONS, CUDA_INT8)
BACKGROUND_LABEL = "(background)"


def get_calibration_key(precision: str, device: str) -> str:
    """Return the key in `Model.calibrations` of the graph that `device` runs in `precision`."""
    return CUDA_INT8 if precision == "int8" and device != "cpu" else precision


def adapt_recipe(recipe: Preprocess, signature: Signature) -> Preprocess:
    """Return `recipe` with the graph's size and channels."""
    size = signature.height, signature.width
    if signature.channels == 3 and recipe.order == "gray":
        raise SettingError(
            "`preprocess` has order=gray, but the model takes 3 channels: use rgb or bgr"
        )
    unscaled = replace(recipe, scale=1, mean=0, std=1)
    if signature.dtype == "uint8" and recipe != unscaled:
        raise SettingError(
            f"the model takes unscaled uint8 pixels: use preprocess='raw'; got '{recipe}'"
        )
    if signature.channels == 3:
        return replace(recipe, size=size)
    if any(isinstance(part, tuple) and len(set(part)) > 1 for part in (recipe.mean, recipe.std)):
        raise SettingError(
            f"the model takes one gray channel, so `preprocess` needs one mean and one std; got "
            f"mean={recipe.mean}, std={recipe.std}"
        )
    return replace(recipe, size=size, order="gray")


@dataclass(frozen=True, eq=False)
class Rule:
    """The acceptance rule that maps an engine's outputs to a decision."""

    score: str
    threshold: float
    statistics: Statistics | None = None
    """None unless the score needs features."""
    min_contrast: float = 0.0
    """An image with less contrast is blank, and never known."""
    background_index: int = -1
    """The logit of the empty scene, which is never known; -1 without one."""


@dataclass(frozen=True, eq=False)
class ReferenceScores:
    """Synthetic images and their scores, to verify that another engine reproduces them."""

    images: NDArray[np.uint8]
    """(N, size, size, 3), RGB."""
    score: str
    expected: tuple[float, ...]
    standard_deviation: float
    """The standard deviation of known images' scores."""


@dataclass(frozen=True, eq=False)
class Calibration:
    """Thresholds and statistics, valid for one graph, recipe and precision only."""

    score: str
    thresholds: Mapping[str, float]
    """By score; a threshold is never used with another score."""
    statistics: Statistics | None = None
    reference_scores: ReferenceScores | None = None
    known_scores: tuple[float, ...] = ()
    """The held-out known images' values of `score`, ascending, from which p-values come."""


@dataclass(frozen=True, eq=False)
class Model:
    name: str
    graph: Graph
    labels: tuple[str, ...]
    """One for each logit."""
    preprocess: Preprocess | None = None
    """With the graph's size and channels. None until the user or a calibration gives it."""
    calibrations: Mapping[str, Calibration] = field(default_factory=dict)
    """By `get_calibration_key`."""
    min_contrast: float = 0.0
    """An image with less contrast is blank, and never known."""
    ranges: Ranges = field(default_factory=dict)
    """The minimum and maximum of each tensor, by name; required for int8."""
    roi: Roi | None = None
    """The region that was calibrated. It applies to every frame that has no box of its own."""
    image_statistics: NDArray[np.float32] | None = field(default=None, kw_only=True)
    """The baseline of `DriftMonitor`: a row for each of a sample of the known images."""
    has_background: bool = False
    """Whether the last logit is the empty scene's, with the label `BACKGROUND_LABEL`."""
    training: TrainingSet | None = None
    """None unless `lcsdk train` made the model."""

    @property
    def background_index(self) -> int:
        return len(self.labels) - 1 if self.has_background else -1

    @property
    def class_labels(self) -> tuple[str, ...]:
        """`labels` without the background's."""
        return self.labels[:-1] if self.has_background else self.labels

    @property
    def min_decode_size(self) -> int | None:
        """The smallest decoded size (shorter dimension) that loses no detail the model can use."""
        recipe, signature = self.preprocess, self.graph.signature
        if self.roi is not None:
            return None  # the region may be any fraction of the image
        if recipe is None or recipe.filter not in ("antialias", "bicubic"):
            return None  # the other filters sample single pixels, at any size
        return round(max(signature.height, signature.width) / recipe.crop_fraction)

    def get_backbone(self) -> "Model":
        """Return a trained model's backbone, as `load_backbone` does."""
        assert self.training is not None
        name, graph = self.training.backbone_name, self.graph.get_backbone()
        return Model(name, graph, (), self.preprocess, roi=self.roi)

    def get_calibration(self, precision: str) -> Calibration | None:
        """Return the calibration. fp16 defaults to that of fp32, against which it is verified."""
        fallback = self.calibrations.get("fp32") if precision == "fp16" else None
        return self.calibrations.get(precision, fallback)

    def get_rule(self, precision: str) -> Rule | None:
        calibration = self.get_calibration(precision)
        if calibration is None or calibration.score not in calibration.thresholds:
            return None
        statistics = calibration.statistics if _native.needs_features(calibration.score) else None
        min_contrast = max(self.min_contrast, _native.MIN_CONTRAST)
        threshold = calibration.thresholds[calibration.score]
        return Rule(calibration.score, threshold, statistics, min_contrast, self.background_index)

    def require_preprocess(self) -> Preprocess:
        if self.preprocess is None:
            raise SettingError(
                f"{self.name} has no preprocessing recipe, and an ONNX graph stores none. Give "
                f"preprocess= (--preprocess) as it was trained: {', '.join(RECIPES)} or your "
                "own; or let `lcsdk calibrate` find it from labeled images"
            )
        return self.preprocess

    def require_ranges(self) -> Ranges:
        if not self.ranges:
            raise SettingError(
                f"{self.name} has not been calibrated in int8 with this recipe: use fp32, or run "
                "`lcsdk calibrate` with 300 images or more"
            )
        return self.ranges

    def require_rule(self, precision: str) -> Rule:
        if rule := self.get_rule(precision):
            return rule
        calibration = self.get_calibration(precision)
        if precision == CUDA_INT8 and calibration is None:
            raise SettingError(
                f"{self.name} has no threshold for int8 on TensorRT, which runs a differently "
                "quantized graph than the CPU. Run `lcsdk calibrate --device cuda --precision "
                "int8` with 300 images or more, or use precision='fp16'"
            )
        qualifier = f" for the score {calibration.score!r}" if calibration else ""
        raise SettingError(
            f"{self.name} has no threshold{qualifier} "
            "with this recipe. Give score= and threshold= (--score, --threshold), or measure "
            "them with `lcsdk calibrate`"
        )
