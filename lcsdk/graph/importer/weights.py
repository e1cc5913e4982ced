"""Locates and loads the weights that an ONNX file stores in external files."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from lcsdk.errors import ModelError
from lcsdk.graph.definition import MAX_GRAPH_BYTES

SIZE_LIMIT_MESSAGE = "its size, including weights, exceeds the limit of 2 GB"


def list_weight_files(model: ModelProto, model_path: Path) -> list[Path]:
    """Return every path at which `load_external_weights` can look for a weight file."""
    locations = {_get_fields(tensor)["location"] for tensor in _find_external_tensors(model)}
    return [directory / name for directory in _list_directories(model_path) for name in locations]


def load_external_weights(model: ModelProto, model_path: Path) -> None:
    """Embed every external tensor in `model`.

    Not onnx's loader, which rejects the symbolic and hard links of Hugging Face and DVC caches.
    """
    total_bytes = 0
    for tensor in _find_external_tensors(model):
        fields = _get_fields(tensor)
        try:
            path = _locate_file(fields["location"], model_path)
            file_size, offset = path.stat().st_size, int(fields.get("offset") or 0)
            length = int(fields.get("length") or 0) or file_size - offset
            if not 0 <= offset <= offset + length <= file_size:
                raise ValueError(
                    f"it has {file_size} bytes, but {tensor.name!r} needs {length} at offset "
                    f"{offset}"
                )
            if (total_bytes := total_bytes + length) > MAX_GRAPH_BYTES:
                raise ModelError(SIZE_LIMIT_MESSAGE)
            with path.open("rb") as file:
                file.seek(offset)
                tensor.raw_data = file.read(length)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelError(
                f"cannot read its external weights {fields['location']!r}: {reason}"
            ) from error
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _locate_file(location: str, model_path: Path) -> Path:
    """Return the weight file. A model must not be able to copy arbitrary files into a bundle."""
    relative_path = PurePosixPath(location)
    if relative_path.is_absolute() or ".." in relative_path.parts:
        raise ValueError("the location is outside the model's directory")
    directories = _list_directories(model_path)
    for directory in directories:
        if (directory / relative_path).is_file():
            # A cache links the model and its weights into one store, so both are below this root.
            root = os.path.commonpath([directory, directories[0]])
            if not (path := (directory / relative_path).resolve()).is_relative_to(root):
                raise ValueError(f"it is a link to {path}, outside {root}; copy the file instead")
            return path
    raise ValueError(f"there is no such file in {' or '.join(map(str, directories))}")


def _list_directories(model_path: Path) -> list[Path]:
    """Return the directory of each link that leads to the model file, starting at that file.

    A link to a model is often placed among other models' weights, so the real file comes first.
    """
    paths = [model_path]
    while paths[-1].is_symlink():
        paths.append(paths[-1].parent / paths[-1].readlink())
    return list(dict.fromkeys(path.parent.resolve() for path in reversed(paths)))


def _get_fields(tensor: TensorProto) -> dict[str, str]:
    # Protobuf returns bytes for a string that is not UTF-8.
    return {"location": ""} | {e.key: os.fsdecode(e.value) for e in tensor.external_data}


def _find_external_tensors(model: ModelProto) -> list[TensorProto]:
    function_nodes = (node for function in model.functions for node in function.node)
    tensors = *_walk_graph(model.graph), *_walk_nodes(function_nodes)
    return [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]


def _walk_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _walk_nodes(graph.node)


def _walk_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            sparse = attribute.sparse_tensor
            yield from (attribute.t, *attribute.tensors, sparse.values, sparse.indices)
            for graph in attribute.g, *attribute.graphs:
                yield from _walk_graph(graph)
