"""Reads labels and preprocessing from the configuration files of Transformers and timm."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lcsdk.images.preprocess import RECIPES, Preprocess
from lcsdk.models.labels import MAX_LABEL_FILE_BYTES, extract_names, read_imagenet_labels

log = logging.getLogger("lcsdk")

CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"

_IMAGENET = {"image_mean": RECIPES["imagenet"].mean, "image_std": RECIPES["imagenet"].std}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
# With "shortest_edge" in the default `size`, a configuration's bare number means that too.
_CENTER_CROP = {"size": {"shortest_edge": 224}, "do_center_crop": True}
_COMMON_DEFAULTS: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
# Older files omit the values that equal their image processor's defaults.
PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CENTER_CROP | _CLIP,
    "CLIP": _CENTER_CROP | _CLIP,
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True},
    "DINOv3ViT": _IMAGENET | {"resample": 2},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _CENTER_CROP | _IMAGENET,
    "MobileNetV1": _CENTER_CROP | {"size": {"shortest_edge": 256}, "resample": 2},
    "MobileNetV2": _CENTER_CROP | {"size": {"shortest_edge": 256}, "resample": 2},
    "MobileViT": _CENTER_CROP | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CENTER_CROP | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _IMAGENET | {"size": 512, "resample": 2},
    "Siglip": {},
    "ViT": {"resample": 2},
}
# By `model_type`, for files that name no image processor.
_MODEL_PROCESSORS = {name.lower(): name for name in PROCESSOR_DEFAULTS} | {
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("swin", "swinv2"), "ViT"),
}
# By Pillow's number, which Transformers stores, and by timm's name.
_FILTERS = {0: "nearest", 2: "antialias", 3: "bicubic"} | {
    "nearest": "nearest",
    "bilinear": "antialias",
    "bicubic": "bicubic",
}


@dataclass(frozen=True)
class HubConfig:
    architecture: str | None = None
    is_timm: bool = False
    labels: tuple[str, ...] = ()
    preprocess: Preprocess | None = None

    @property
    def input_size(self) -> tuple[int, int] | None:
        return self.preprocess.input_size if self.preprocess else None


def find_config_files(onnx_path: Path) -> list[Path]:
    """Return the paths of both files: beside `onnx_path`, or else above its `onnx` directory."""
    directory = onnx_path.absolute().parent
    paths = [directory / name for name in (CONFIG_FILE, PREPROCESSOR_FILE)]
    if directory.name != "onnx":
        return paths
    return [path if path.is_file() else directory.parent / path.name for path in paths]


def read_hub_config(config_path: Path, preprocessor_path: Path) -> HubConfig:
    """Parse both files. A missing file is ignored, and an unusable one with a warning."""
    config: dict[str, Any] = {}
    result = HubConfig()
    with _warn_on_error(config_path):
        config = _read_json(config_path)
        # Other programs write a config.json too, in which "architecture" means something else.
        is_timm = "architecture" in config and ("pretrained_cfg" in config or "crop_pct" in config)
        architecture = (
            config["architecture"] if is_timm else (config.get("architectures") or [""])[0]
        )
        result = HubConfig(str(architecture) or None, is_timm)
        result = replace(result, labels=_parse_labels(config, is_timm))
    with _warn_on_error(config_path if result.is_timm else preprocessor_path):
        if result.is_timm:
            return replace(result, preprocess=_parse_timm_recipe(config))
        if values := _read_json(preprocessor_path):
            return replace(result, preprocess=_parse_processor(values, config.get("model_type")))
    return result


@contextmanager
def _warn_on_error(path: Path) -> Iterator[None]:
    """The file is optional: `labels=` and `preprocess=` can replace it."""
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        OSError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        log.warning("ignoring %s: %s", path, reason)


def _read_json(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_LABEL_FILE_BYTES >> 20} MB")
    values = json.loads(path.read_bytes())
    return values if isinstance(values, dict) else {}


def _parse_labels(config: dict[str, Any], is_timm: bool) -> tuple[str, ...]:
    if is_timm and (names := config.get("label_names") or config.get("labels")):
        descriptions = config.get("label_descriptions") or {}
        names = [descriptions.get(name, name) for name in extract_names(names)]
    elif is_timm and config.get("num_classes") == 1000:
        names = read_imagenet_labels()  # as timm assumes
    else:
        names = extract_names(config.get("id2label") or [])
    return tuple(" ".join(name.split()) or str(index) for index, name in enumerate(names))


def _parse_timm_recipe(config: dict[str, Any]) -> Preprocess:
    values = config.get("pretrained_cfg", config)
    size = tuple(values["input_size"][1:])
    crop_mode, crop_fraction = values.get("crop_mode", "center"), values.get("crop_pct") or 0.875
    if crop_mode not in ("center", "squash"):
        raise ValueError(f"crop_mode is {crop_mode!r}; expected 'center' or 'squash'")
    recipe = Preprocess(
        size,
        filter=_parse_filter(values.get("interpolation") or "bicubic"),
        mean=values.get("mean", _IMAGENET["image_mean"]),
        std=values.get("std", _IMAGENET["image_std"]),
    )
    return _apply_crop(recipe, crop_fraction, keeps_aspect_ratio=crop_mode == "center")


def _parse_processor(stored: dict[str, Any], model_type: str | None) -> Preprocess:
    class_name = stored.get("image_processor_type") or stored.get("feature_extractor_type")
    processor = (
        re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", class_name)
        if class_name
        else _MODEL_PROCESSORS.get(model_type or "")
    )
    if processor not in PROCESSOR_DEFAULTS:
        raise ValueError(
            f"image_processor_type is {class_name!r}; lcsdk reads those of "
            f"{', '.join(PROCESSOR_DEFAULTS)}"
        )
    defaults = _COMMON_DEFAULTS | PROCESSOR_DEFAULTS[processor]
    values = defaults | {key: value for key, value in stored.items() if value is not None}
    if not values["do_resize"]:
        raise ValueError("do_resize is false, so it does not state how images are resized")

    normalizes = values["do_normalize"] and processor != "MobileViT"
    mean = np.asarray(values["image_mean"] if normalizes else 0, float)
    std = np.asarray(values["image_std"] if normalizes else 1, float)
    if processor == "EfficientNet":
        mean = mean + bool(values["do_rescale"] and values.get("rescale_offset"))
        std = std * values["image_std"] if values["include_top"] else std
    is_flipped = processor == "MobileViT" and values["do_flip_channel_order"]
    recipe = Preprocess(
        filter=_parse_filter(values["resample"]),
        order="bgr" if is_flipped else "rgb",
        scale=values["rescale_factor"] if values["do_rescale"] else 1,
        mean=mean.tolist(),
        std=std.tolist(),
    )
    if isinstance(values["size"], int) and isinstance(defaults["size"], dict):
        values["size"] = {"shortest_edge": values["size"]}
    return _apply_geometry(recipe, processor, values)


def _apply_geometry(recipe: Preprocess, processor: str, values: dict[str, Any]) -> Preprocess:
    edge = values["size"].get("shortest_edge") if isinstance(values["size"], dict) else None
    resized = (edge, edge) if edge else _parse_size(values["size"])
    if processor == "ConvNext":
        recipe = replace(recipe, size=resized)
        return _apply_crop(recipe, values["crop_pct"], True) if resized[0] < 384 else recipe
    if not values["do_center_crop"]:
        if edge:
            raise ValueError("it has `size.shortest_edge` and no crop, so no fixed input size")
        return replace(recipe, size=resized)
    size = _parse_size(values["crop_size"])
    if processor == "PoolFormer" or (processor == "Levit" and edge):
        edge = int(resized[0] / (values["crop_pct"] if processor == "PoolFormer" else 0.875))
        resized = edge, edge
    return _apply_crop(replace(recipe, size=size), min(size) / min(resized), bool(edge))


def _apply_crop(recipe: Preprocess, crop_fraction: float, keeps_aspect_ratio: bool) -> Preprocess:
    if crop_fraction == 1 and not keeps_aspect_ratio:
        return recipe
    if not keeps_aspect_ratio:
        log.warning("the model's configuration stretches before it crops; lcsdk only crops")
    if crop_fraction > 1:
        log.warning("the model's configuration pads its crop; lcsdk uses crop_fraction=1")
    return replace(recipe, fit="crop", crop_fraction=min(crop_fraction, 1))


def _parse_size(value: Any) -> tuple[int, int]:
    if isinstance(value, dict):
        return value["height"], value["width"]
    height, width = (value, value) if isinstance(value, int) else value
    return height, width


def _parse_filter(value: int | str) -> str:
    if value not in _FILTERS:
        log.warning("the model's configuration has the filter %r; lcsdk uses bicubic", value)
    return _FILTERS.get(value, "bicubic")
