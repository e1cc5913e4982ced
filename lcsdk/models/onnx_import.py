"""Creates a `Model` from an ONNX file and the labels and preprocessing in or beside it."""

import ast
import json
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnx import ModelProto, TensorProto

from lcsdk.errors import ModelError, SettingError
from lcsdk.graph import editing
from lcsdk.graph.importer import reading
from lcsdk.graph.importer.outputs import pool_hidden_state
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.models.hub_config import HubConfig, find_config_files, read_hub_config
from lcsdk.models.labels import JSON_KEYS, extract_names, read_labels
from lcsdk.models.model import Model, adapt_recipe
from lcsdk.storage.filesystem import StrPath

log = logging.getLogger("lcsdk")


def import_onnx(
    path: Path,
    size: tuple[int, int] | None = None,
    output_name: str | None = None,
    labels: Sequence[str] | StrPath | None = None,
    allow_embedding: bool = False,
    config: HubConfig | None = None,
) -> Model:
    """Return the model at `path`. `size` applies only if the graph's input size is dynamic.

    `labels` only confirm a classifier that resembles an embedding model; they are not applied.
    With `allow_embedding`, an embedding becomes the logits instead of an `EmbeddingModelError`.
    `config` defaults to the configuration files beside `path`.
    """
    config = config or read_hub_config(*find_config_files(path))

    def has_labels(class_count: int) -> bool:
        with suppress(ModelError):
            return labels is not None and bool(read_labels(labels, class_count))
        return False

    try:
        model = reading.read_onnx(path)
        if [output.name for output in model.graph.output][:3] == ["index", "score", "known"]:
            raise ModelError("`lcsdk export` wrote it for other runtimes; give lcsdk the bundle")
        if allow_embedding:
            pool_hidden_state(model)
        names = [*read_embedded_labels(model), list(config.labels)]
        graph = prepare_graph(
            model,
            size or config.input_size,
            output_name,
            lambda count: allow_embedding or count in map(len, names) or has_labels(count),
        )
    except ModelError as error:
        raise type(error)(f"cannot use {path}: {error}") from error
    class_count = graph.signature.class_count
    embedded = next((entry for entry in names if len(entry) == class_count), range(class_count))
    recipe = None
    try:
        recipe = config.preprocess and adapt_recipe(config.preprocess, graph.signature)
    except SettingError as error:
        log.warning("ignoring the preprocessing configuration of %s: %s", path.name, error)
    return Model(path.name, graph, tuple(map(str, embedded)), recipe)


def read_embedded_labels(model: ModelProto) -> list[list[str]]:
    """Return every list of class names in the graph and its metadata."""
    label_lists = []
    for node in model.graph.node:
        if names := editing.get_attribute(node, "classlabels_strings"):
            label_lists.append([name.decode(errors="replace") for name in names])
        elif numbers := editing.get_attribute(node, "classlabels_int64s"):
            label_lists.append([str(number) for number in numbers])
    tensors = [*model.graph.initializer, *(a.t for n in model.graph.node for a in n.attribute)]
    label_lists += [
        [name.decode(errors="replace") for name in tensor.string_data]
        for tensor in tensors
        if tensor.data_type == TensorProto.STRING
    ]
    for entry in model.metadata_props:
        if entry.key.lower() in JSON_KEYS:
            # Ultralytics writes a Python dictionary, other exporters comma-separated text.
            for parse in json.loads, ast.literal_eval, lambda text: text.split(","):
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    label_lists.append([name.strip() for name in extract_names(parse(entry.value))])
                    break
    return label_lists
