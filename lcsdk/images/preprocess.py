"""Preprocessing recipes: the conversion of an image to a model's input tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from lcsdk import _native
from lcsdk.errors import SettingError

IMAGENET_SIZE = (224, 224)
IMAGENET_CROP_FRACTION = 0.875


@dataclass(frozen=True)
class Preprocess:
    """Resize, then `(pixel_value * scale - mean) / std` for pixel values from 0 to 255.

    Args:
        size: One dimension or (height, width). None uses the model's input size.
        fit: "crop" resizes to cover `size / crop_fraction` and takes the center, "stretch" ignores
            the aspect ratio, and "pad" letterboxes with black.
        crop_fraction: From 0.01 to 1; requires `fit="crop"`.
        filter: "antialias", "linear", "nearest" or "bicubic".
        order: The model's channel order: "rgb", "bgr" or "gray".
        scale: The factor applied to pixel values.
        mean: One number, or three in channel `order`.
        std: One number, or three in channel `order`.

    Raises:
        SettingError: A value is out of range or not one of the choices.
    """

    size: int | tuple[int, int] | None = None
    fit: str = "stretch"
    crop_fraction: float = 1.0
    filter: str = "antialias"
    order: str = "rgb"
    scale: float = 1 / 255
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0

    def __post_init__(self) -> None:
        choices = ("fit", _native.Fit), ("filter", _native.Filter), ("order", _native.Order)
        for name, enum_class in choices:
            if (value := getattr(self, name)) not in list(enum_class.__members__):
                raise SettingError(
                    f"{name} must be one of {', '.join(enum_class.__members__)}; got {value!r}"
                )
        # Canonical form for each value, so that equal recipes compare equal.
        object.__setattr__(self, "size", None if self.size is None else _normalize_size(self.size))
        for name, count in ("crop_fraction", 1), ("scale", 1), ("mean", 3), ("std", 3):
            numbers = _broadcast_numbers(name, getattr(self, name), count)
            if name != "mean" and min(numbers) <= 0:
                raise SettingError(f"{name} must be above 0; got {getattr(self, name)!r}")
            object.__setattr__(self, name, numbers if count == 3 else numbers[0])
        if not 0.01 <= self.crop_fraction <= 1:
            raise SettingError(f"crop_fraction must be from 0.01 to 1; got {self.crop_fraction}")
        if self.crop_fraction != 1 and self.fit != "crop":
            raise SettingError(f"crop_fraction needs fit='crop'; got fit={self.fit!r}")

    @classmethod
    def parse(cls, text: str) -> "Preprocess":
        """Parse a recipe.

        Args:
            text: A recipe name, settings, or both: "imagenet,order=bgr,size=240x320".

        Returns:
            The named recipe ("unit" by default) with the settings applied.

        Raises:
            SettingError: The name, a setting or a value is invalid.
        """
        name, changes = split_recipe(text)
        if changes.get("fit", "crop") != "crop":
            changes.setdefault("crop_fraction", 1)
        return replace(RECIPES[name or "unit"], **changes)

    @property
    def input_size(self) -> tuple[int, int] | None:
        """`size` as (height, width)."""
        return None if self.size is None else _normalize_size(self.size)

    def __str__(self) -> str:
        """Return the shortest text that `parse` converts to this recipe."""
        candidates = (
            [
                name,
                *(
                    f"{key}={_format_value(key, getattr(self, key))}"
                    for key in (field.name for field in fields(self))
                    if getattr(self, key) != getattr(base, key)
                    and not (key == "crop_fraction" and self.fit != "crop")
                ),
            ]
            for name, base in RECIPES.items()
        )
        return min((",".join(tokens) for tokens in candidates), key=len)

    def to_native(self, layout: str, dtype: str) -> _native.Recipe:
        if self.input_size is None:
            raise SettingError("this recipe has no size")
        return _native.Recipe(
            height=self.input_size[0],
            width=self.input_size[1],
            fit=_native.Fit[self.fit],
            crop_fraction=self.crop_fraction,
            filter=_native.Filter[self.filter],
            order=_native.Order[self.order],
            scale=self.scale,
            mean=_broadcast_numbers("mean", self.mean, 3),
            deviation=_broadcast_numbers("std", self.std, 3),
            layout=_native.Layout[layout],
            dtype=_native.DType[dtype],
        )


def split_recipe(text: str) -> tuple[str | None, dict[str, Any]]:
    """Return the recipe name in `text` (None if absent) and the settings that follow it."""
    tokens = [token.strip() for token in text.lower().split(",") if token.strip()]
    name = tokens.pop(0) if tokens and "=" not in tokens[0] else None
    if (name is None and not tokens) or (name is not None and name not in RECIPES):
        raise SettingError(f"there is no recipe {name or ''!r}; choose from {', '.join(RECIPES)}")
    changes = {}
    for token in tokens:
        key, _, value = (part.strip() for part in token.partition("="))
        if key not in _PARSERS:
            raise SettingError(
                f"cannot parse {token!r} in the recipe: write setting=value, with a setting from "
                f"{', '.join(_PARSERS)}, and three numbers as mean=0.485:0.456:0.406"
            )
        try:
            changes[key] = _PARSERS[key](value)
        except (ValueError, ZeroDivisionError):
            raise SettingError(f"cannot parse the value of {token!r} in the recipe") from None
    return name, changes


def _normalize_size(size: Any) -> tuple[int, int]:
    dimensions = tuple(size) if isinstance(size, Sequence) else (size,)
    if len(dimensions) not in (1, 2) or not all(
        isinstance(dimension, Integral) and 1 <= int(dimension) <= _native.MAX_INPUT_DIMENSION
        for dimension in dimensions
    ):
        raise SettingError(
            f"size must be one integer or (height, width), up to {_native.MAX_INPUT_DIMENSION}; "
            f"got {size!r}"
        )
    return int(dimensions[0]), int(dimensions[-1])


def _broadcast_numbers(name: str, value: Any, count: int) -> tuple[float, ...]:
    try:
        numbers = np.broadcast_to(np.asarray(value, np.float64), count).tolist()
    except (TypeError, ValueError):
        numbers = [math.nan]
    if not all(map(math.isfinite, numbers)):
        raise SettingError(f"{name} must be a number{' or three' * (count == 3)}; got {value!r}")
    return tuple(numbers)


def _parse_number(text: str) -> float:
    numerator, slash, denominator = text.partition("/")
    return float(numerator) / float(denominator) if slash else float(numerator)


def _parse_numbers(text: str) -> list[float]:
    return [_parse_number(number) for number in text.split(":")]


def _format_value(key: str, value: Any) -> str:
    if key == "size":
        return "x".join(map(str, value))
    if key == "scale" and value == 1 / 255:
        return "1/255"
    values = value if isinstance(value, tuple) else (value,)
    return ":".join(
        str(part).removesuffix(".0") for part in (values if len(set(values)) > 1 else values[:1])
    )


_PARSERS: dict[str, Callable[[str], Any]] = {
    "size": lambda text: tuple(int(dimension) for dimension in text.split("x")),
    "fit": str,
    "crop_fraction": _parse_number,
    "filter": str,
    "order": str,
    "scale": _parse_number,
    "mean": _parse_numbers,
    "std": _parse_numbers,
}

RECIPES = {
    "imagenet": Preprocess(
        fit="crop",
        crop_fraction=IMAGENET_CROP_FRACTION,
        mean=(0.485, 0.456, 0.406),
        std=(0.229, 0.224, 0.225),
    ),
    "caffe": Preprocess(order="bgr", scale=1, mean=(103.939, 116.779, 123.68)),
    "unit": Preprocess(),
    "raw": Preprocess(scale=1),
    "inception": Preprocess(mean=0.5, std=0.5),
}
