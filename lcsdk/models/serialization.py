"""Stores a `Graph` in an archive, and reads it back."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

from lcsdk.errors import ModelError
from lcsdk.graph.definition import Graph, Head, Signature
from lcsdk.storage import archive

GRAPH_MEMBER = "graph.onnx"
# The fields of `Signature` whose keys in the bundle format differ from their names.
_MANIFEST_KEYS = {"class_count": "classes", "feature_count": "features", "batch_size": "batch"}
# Present if the features do not feed a linear layer. It is 0 for a backbone alone.
_BACKBONE_KEY = "backbone_size"
_FIELD_NAMES = {key: name for name, key in _MANIFEST_KEYS.items()}


def write_graph(writer: archive.ArchiveWriter, graph: Graph) -> dict[str, Any]:
    """Add `graph` to `writer`. Return the manifest entry that `read_graph` needs."""
    writer.add_member(GRAPH_MEMBER, graph.read())
    if graph.head is not None:
        writer.add_array("head/weight", graph.head.weight)
        writer.add_array("head/bias", graph.head.bias)
    entry = {
        _MANIFEST_KEYS.get(name, name): value for name, value in asdict(graph.signature).items()
    }
    if graph.signature.feature_count and graph.head is None:
        entry[_BACKBONE_KEY] = graph.backbone_size
    return entry


def read_graph(reader: archive.ArchiveReader, entry: Mapping[str, Any], lazy: bool = True) -> Graph:
    """Return the graph of the manifest `entry`. If `lazy`, its bytes are read on demand."""
    with reader.translate_errors():
        fields = dict(entry)
        backbone_size = fields.pop(_BACKBONE_KEY, None)
        signature, head = _read_signature(fields), None
        if signature.feature_count and backbone_size is None:
            weight = reader.read_array(
                "head/weight", signature.class_count, signature.feature_count
            )
            head = Head(weight, reader.read_array("head/bias", signature.class_count))
        if not lazy or backbone_size:
            serialized = reader.read_member(GRAPH_MEMBER)
            if backbone_size and not 0 < backbone_size < len(serialized):
                raise ValueError(f"`graph.{_BACKBONE_KEY}` is {backbone_size}, outside the graph")
            return Graph.from_bytes(serialized, signature, head, backbone_size or 0)
        digest = reader.manifest["sha256"][GRAPH_MEMBER]
        return Graph(signature, head, digest, partial(reader.read_member, GRAPH_MEMBER))


def _read_signature(entry: Mapping[str, Any]) -> Signature:
    try:
        return Signature(**{_FIELD_NAMES.get(key, key): value for key, value in entry.items()})
    except ModelError:  # name the manifest's keys, not the fields
        values = ", ".join(f"{key}={value!r}" for key, value in entry.items())
        raise ModelError(f"lcsdk cannot run a graph with {values}") from None
