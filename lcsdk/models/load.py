"""Resolves a model name or path, and applies the user's labels, recipe and threshold."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path

from lcsdk.errors import ModelError, SettingError
from lcsdk.images.preprocess import IMAGENET_SIZE, Preprocess, split_recipe
from lcsdk.models import zoo
from lcsdk.models.bundle import is_bundle, load_bundle
from lcsdk.models.labels import read_labels
from lcsdk.models.model import Calibration, Model, adapt_recipe
from lcsdk.scoring.decision import ALL_SCORES, FEATURE_SCORES
from lcsdk.storage.filesystem import StrPath, expand_path

HUB_PREFIXES = "hf:", "timm:"


def load_model(
    source: StrPath | Model,
    cache_directory: Path,
    *,
    score: str | None = None,
    threshold: float | None = None,
    labels: Sequence[str] | StrPath | None = None,
    preprocess: str | Preprocess | None = None,
    output_name: str | None = None,
    allow_embedding: bool = False,
) -> Model:
    _validate_rule(score, threshold)
    recipe, size, default_size = _parse_recipe(preprocess)
    model = _open_model(
        source, cache_directory, size, default_size, output_name, labels, allow_embedding
    )
    signature = model.graph.signature
    if size and size != (signature.height, signature.width):
        raise SettingError(
            f"the recipe's size is {size[0]}x{size[1]}, but {model.name} takes "
            f"{signature.height}x{signature.width} (height x width)"
        )
    if labels is not None:
        class_count = len(model.class_labels)
        model = replace(model, labels=read_labels(labels, class_count) + model.labels[class_count:])
    if recipe is not None and (recipe := adapt_recipe(recipe, signature)) != model.preprocess:
        if model.training is not None:
            raise SettingError(
                f"{model.name} was trained with the recipe {model.preprocess}: leave out "
                "preprocess= (--preprocess)"
            )
        # These depend on the recipe. `min_contrast` is in 8-bit pixel values, so it stays valid.
        model = replace(model, preprocess=recipe, calibrations={}, ranges={})
    return model if score is None else _apply_score(model, score, threshold)


def _open_model(
    source: StrPath | Model,
    cache_directory: Path,
    size: tuple[int, int] | None,
    default_size: tuple[int, int] | None,
    output_name: str | None,
    labels: Sequence[str] | StrPath | None,
    allow_embedding: bool,
) -> Model:
    if isinstance(source, Model):
        _reject_output_name(output_name, source.name)
        return source
    if not isinstance(source, str | os.PathLike):
        raise SettingError(f"`model` must be a name or a path; got {type(source).__name__}")
    if isinstance(source, str) and source.lower() in zoo.MODEL_NAMES:
        _reject_output_name(output_name, source)
        return zoo.load_zoo_model(source.lower(), cache_directory)
    path = expand_path(source)
    is_hub_name = isinstance(source, str) and source.lower().startswith(HUB_PREFIXES)
    if is_hub_name or path.is_dir():
        from lcsdk.models import hub  # not needed for a bundle or the zoo

        # Labels confirm a classifier that resembles an embedding model.
        options = hub.LoadOptions(size, output_name, allow_embedding or labels is not None)
        if is_hub_name:
            return hub.load_hub_model(str(source), cache_directory, options)
        if (file := hub.find_model_file(path)).suffix == ".safetensors":
            return hub.load_safetensors_model(path, cache_directory, options)
        path = file
    if not path.is_file():
        raise ModelError(
            f"{source} is not a file, a model directory, a zoo name ({', '.join(zoo.MODEL_NAMES)}) "
            "or a hub name, such as hf:microsoft/resnet-50 or timm:resnet18.a1_in1k"
        )
    if is_bundle(path):
        _reject_output_name(output_name, path)
        return load_bundle(path)
    from lcsdk.models.onnx_import import import_onnx  # onnx is slow to import

    return import_onnx(path, size or default_size, output_name, labels, allow_embedding)


def _reject_output_name(output_name: str | None, model_name: StrPath) -> None:
    if output_name is not None:
        raise SettingError(
            f"output_name={output_name!r} (--output-name) selects an output of an .onnx file, but "
            f"{model_name} has only one"
        )


def _parse_recipe(
    preprocess: str | Preprocess | None,
) -> tuple[Preprocess | None, tuple[int, int] | None, tuple[int, int] | None]:
    """Return the recipe, the size that it requires, and the default for a dynamic input size."""
    if preprocess is None:
        return None, None, None
    if isinstance(preprocess, Preprocess):
        return preprocess, preprocess.input_size, None
    if not isinstance(preprocess, str):
        raise SettingError(f"preprocess must be a name or an lcsdk.Preprocess; got {preprocess!r}")
    recipe = Preprocess.parse(preprocess)
    name, overrides = split_recipe(preprocess)
    is_size_only = name is None and set(overrides) == {"size"}
    return (
        None if is_size_only else recipe,
        recipe.input_size,
        IMAGENET_SIZE if name == "imagenet" else None,
    )


def _validate_rule(score: str | None, threshold: float | None) -> None:
    if score is not None and score not in ALL_SCORES:
        raise SettingError(f"there is no score {score!r}; choose from {', '.join(ALL_SCORES)}")
    if threshold is None:
        return
    if score is None:
        raise SettingError(
            f"threshold={threshold!r} requires its score: also give score= (--score)"
        )
    if not isinstance(threshold, Real) or not math.isfinite(threshold):
        raise SettingError(f"`threshold` must be a finite number; got {threshold!r}")


def _apply_score(model: Model, score: str, threshold: float | None) -> Model:
    if score in FEATURE_SCORES and model.graph.head is None:
        raise SettingError(
            f"the score {score!r} needs a last linear layer, and {model.name} has none"
        )
    calibrations = {}
    for precision, calibration in (model.calibrations or {"fp32": Calibration(score, {})}).items():
        thresholds = dict(calibration.thresholds)
        if threshold is not None:
            if score in FEATURE_SCORES and not (
                calibration.statistics and score in calibration.statistics.scores
            ):
                raise SettingError(
                    f"the score {score!r} needs statistics of known images, which {model.name} "
                    "lacks: measure them with `lcsdk calibrate`"
                )
            thresholds[score] = float(threshold)
        known_scores = calibration.known_scores if score == calibration.score else ()
        calibrations[precision] = replace(
            calibration, score=score, thresholds=thresholds, known_scores=known_scores
        )
    return replace(model, calibrations=calibrations)
