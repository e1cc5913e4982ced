"""Caches the graphs that are converted from downloaded weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lcsdk.errors import ModelError
from lcsdk.graph.definition import Graph
from lcsdk.models.serialization import read_graph, write_graph
from lcsdk.storage.archive import ArchiveReader
from lcsdk.storage.artifact_cache import ArtifactCache

# Increment it when a change to the importer or to a graph builder invalidates cached graphs.
CONVERSION_VERSION = 1


class GraphEntry(NamedTuple):
    graph: Graph
    metadata: Mapping[str, Any]
    """JSON values, stored in the manifest."""


def load_cached_graph(directory: Path, key: str, build: Callable[[], Graph]) -> Graph:
    """Return the graph cached under `key`, calling `build` on a miss."""
    path = directory / f"{key}-{CONVERSION_VERSION}.graph"
    return load_cached_entry(ArtifactCache(directory), path, lambda: GraphEntry(build(), {})).graph


def load_cached_entry(
    cache: ArtifactCache, path: Path, build: Callable[[], GraphEntry]
) -> GraphEntry:
    """Return the entry at `path`, calling `build` on a miss. The graph's bytes are read lazily."""
    load = partial(
        cache.load_or_build,
        path,
        build,
        lambda writer, entry: {**entry.metadata, "graph": write_graph(writer, entry.graph)},
    )
    graph, metadata = load(_read_entry)

    def read_bytes() -> bytes:
        try:
            return graph.read()
        except ModelError:  # the graph member is corrupt, or the entry was deleted meanwhile
            rebuilt = load(partial(_read_entry, lazy=False)).graph
        if rebuilt.digest != graph.digest:
            raise ModelError(f"the model in {path} changed while it was open: load it again")
        return rebuilt.read()

    return GraphEntry(replace(graph, read=read_bytes), metadata)


def _read_entry(reader: ArchiveReader, lazy: bool = True) -> GraphEntry:
    return GraphEntry(read_graph(reader, reader.manifest["graph"], lazy), reader.manifest)
