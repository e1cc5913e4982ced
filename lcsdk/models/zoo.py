"""Pretrained ImageNet models that are loaded by name."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lcsdk.graph.definition import Graph
from lcsdk.images.preprocess import IMAGENET_SIZE, RECIPES
from lcsdk.models.bundle import read_measurements
from lcsdk.models.download import WeightsSource, fetch_weights
from lcsdk.models.graph_cache import load_cached_graph
from lcsdk.models.labels import read_imagenet_labels
from lcsdk.models.model import Model
from lcsdk.storage.archive import ArchiveReader

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
DEFAULT_MODEL = "resnet18"


class ZooEntry(NamedTuple):
    weights: WeightsSource
    recipe: str


ENTRIES = {
    "resnet18": ZooEntry(
        WeightsSource(
            "timm/resnet18.tv_in1k",
            "bbd144b3e5565108aad885f145491d11bc6ce807",
            "model.safetensors",
            "694f673df6520a3158624e8a89af086f59923ee4cd7436fe5bc3bc71d295ad81",
            "resnet18.safetensors",
        ),
        "imagenet",
    ),
    "resnet50": ZooEntry(
        WeightsSource(
            "timm/resnet50.tv_in1k",
            "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
            "model.safetensors",
            "5d061a3c593d795bfe682d9b152bafbcf550579873492def3515b46db1189888",
            "resnet50.safetensors",
        ),
        "imagenet",
    ),
    "alexnet": ZooEntry(
        WeightsSource(
            "onnxmodelzoo/bvlcalexnet-12",
            "main",
            "bvlcalexnet-12.onnx",
            "6b0da9510f27f234ee96a85dc3809dd210150fdefad87f6850f9788513216945",
            "bvlcalexnet-12.onnx",
        ),
        "caffe",
    ),
}
MODEL_NAMES = tuple(ENTRIES)


def load_zoo_model(name: str, cache_directory: Path) -> Model:
    return create_zoo_model(name, load_graph(name, cache_directory))


def create_zoo_model(name: str, graph: Graph) -> Model:
    """Return `graph` with the labels, recipe and calibrations that ship for `name`."""
    recipe = replace(RECIPES[ENTRIES[name].recipe], size=IMAGENET_SIZE)
    reader = ArchiveReader(get_measurements_path(name))
    return read_measurements(reader, Model(name, graph, tuple(read_imagenet_labels()), recipe))


def get_measurements_path(name: str) -> Path:
    """Return the archive that holds the calibration keys and arrays of a bundle, but no graph."""
    return DATA_DIRECTORY / "zoo" / f"{name}.zip"


def load_graph(name: str, cache_directory: Path) -> Graph:
    """Return the cached graph. On a cache miss, download and convert the weights."""
    weights = ENTRIES[name].weights
    return load_cached_graph(
        cache_directory,
        f"{name}-{weights.sha256[:12]}",
        partial(_convert_weights, weights, cache_directory),
    )


def _convert_weights(weights: WeightsSource, cache_directory: Path) -> Graph:
    # Slow to import, and not needed on a cache hit.
    from safetensors.numpy import load_file

    from lcsdk.graph.importer.preparation import prepare_graph
    from lcsdk.graph.resnet import build_resnet
    from lcsdk.models.onnx_import import import_onnx

    with fetch_weights(weights, cache_directory) as file:
        if file.suffix == ".onnx":
            return import_onnx(file).graph
        return prepare_graph(build_resnet(load_file(file)))
