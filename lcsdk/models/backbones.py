"""Loads the backbone that `lcsdk train` fits a head on: a built-in ViT, or any other model."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lcsdk.errors import EmbeddingModelError, ModelError, SettingError
from lcsdk.graph.definition import Graph
from lcsdk.images.preprocess import IMAGENET_SIZE, RECIPES, Preprocess
from lcsdk.models.download import WeightsSource, fetch_weights
from lcsdk.models.graph_cache import load_cached_graph
from lcsdk.models.load import load_model
from lcsdk.models.model import Model
from lcsdk.storage.filesystem import StrPath

DEFAULT_BACKBONE = "vit-small"

_GEOMETRY = Preprocess(IMAGENET_SIZE, fit="crop", crop_fraction=0.9, filter="bicubic")
_AUGREG_RECIPE = replace(_GEOMETRY, mean=0.5, std=0.5)


class BackboneEntry(NamedTuple):
    weights: WeightsSource
    recipe: Preprocess


BACKBONES = {
    "vit-small": BackboneEntry(
        WeightsSource(
            "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
            "7e2c55630205e1266030f18370f4c6ed1a514b52",
            "model.safetensors",
            "79c03c635cdfd798a364a9d8c4e5c0b7255b975ea2c9616046d4f77ab01435aa",
            "vit-small.safetensors",
        ),
        _AUGREG_RECIPE,
    ),
    "vit-tiny": BackboneEntry(
        WeightsSource(
            "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
            "7d3afdd0cf93ad84d986eb2d6bcc5812ebd0b106",
            "model.safetensors",
            "fecf81b492bd13ee7a5297cb74d1d417aac8bf7e1b7d96aed89c4691984587ed",
            "vit-tiny.safetensors",
        ),
        _AUGREG_RECIPE,
    ),
    "dinov2-small": BackboneEntry(
        WeightsSource(
            "timm/vit_small_patch14_dinov2.lvd142m",
            "4610ca143709d58a633b6397a74412c2c3842454",
            "model.safetensors",
            "04d27f3400d059fc0cfd7d17dd1909a75bf3ea8fb3eeb48b97cb99e57ee20081",
            "dinov2-small.safetensors",
        ),
        replace(_GEOMETRY, mean=RECIPES["imagenet"].mean, std=RECIPES["imagenet"].std),
    ),
}


def get_backbone_name(source: StrPath) -> str | None:
    """Return the key in `BACKBONES` that `source` is, or whose timm name it is; else None."""
    if not isinstance(source, str):
        return None
    for name, entry in BACKBONES.items():
        timm_name = entry.weights.repository.removeprefix("timm/")
        if source.lower() in (name, timm_name, f"timm:{timm_name}"):
            return name
    return None


def load_backbone(
    source: StrPath,
    cache_directory: Path,
    preprocess: str | Preprocess | None = None,
    output_name: str | None = None,
) -> Model:
    """Return a model with a recipe, no labels, and a graph whose only output is an embedding.

    `source` is a built-in backbone's name, or anything that `load_model` takes. The embedding is
    the input of a classifier's last linear layer, or else the graph's output. `preprocess` and
    `output_name` are `load_model`'s.

    Raises `ModelError` if `source` cannot be loaded, and `SettingError` if it needs a recipe or
    takes none.
    """
    if name := get_backbone_name(source):
        if preprocess is not None or output_name is not None:
            raise SettingError(f"{name} takes neither --preprocess nor --output-name")
        entry = BACKBONES[name]
        build = partial(_convert_weights, entry, cache_directory)
        graph = load_cached_graph(cache_directory, f"{name}-{entry.weights.sha256[:12]}", build)
        return Model(name, graph, (), entry.recipe)

    load = partial(
        load_model, source, cache_directory, preprocess=preprocess, output_name=output_name
    )
    try:
        model = load()
        use_logits = model.graph.head is None
    except EmbeddingModelError:
        model, use_logits = load(allow_embedding=True), True
    except ModelError as error:
        raise ModelError(f"{error}. The built-in backbones are {', '.join(BACKBONES)}") from error
    if model.training is not None:
        return model.get_backbone()
    if model.preprocess is None:
        raise SettingError(
            f"{model.name} has no preprocessing recipe. Give preprocess= (--preprocess) as it was "
            f"trained: {', '.join(RECIPES)} or your own"
        )
    from lcsdk.graph.embedding import convert_to_backbone  # onnx is slow to import

    return Model(model.name, convert_to_backbone(model.graph, use_logits), (), model.preprocess)


def _convert_weights(entry: BackboneEntry, cache_directory: Path) -> Graph:
    # Slow to import, and needed only once.
    from safetensors.numpy import load_file

    from lcsdk.graph.embedding import build_vit_backbone

    mean, std = (np.asarray(values).tolist() for values in (entry.recipe.mean, entry.recipe.std))
    with fetch_weights(entry.weights, cache_directory) as path:
        return build_vit_backbone(load_file(path), IMAGENET_SIZE[0], mean, std)
