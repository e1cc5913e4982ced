"""On-disk cache of compiled programs."""

import platform
from dataclasses import replace
from pathlib import Path
from typing import Any

from lcsdk import _native
from lcsdk._version import __version__
from lcsdk.adapters import onnx_runtime
from lcsdk.backends.cpu.program import Program
from lcsdk.backends.cpu.program_serialization import read_program, write_program
from lcsdk.graph.definition import Graph
from lcsdk.models.model import Model
from lcsdk.storage.archive import ArchiveWriter
from lcsdk.storage.artifact_cache import ArtifactCache

# Increment it when a change to the compiler invalidates cached programs.
_COMPILER_VERSION = 3
_MAX_CACHE_BYTES = 2 << 30


def add_int8_program(writer: ArchiveWriter, model: Model, cache_directory: Path) -> dict[str, Any]:
    """Add the program that C++ runs to a bundle, if `model` has int8. Return its manifest key."""
    if model.get_rule("int8") is None:
        return {}
    return write_program(writer, load_program(model, "int8", cache_directory, portable=True))


def load_program(
    model: Model, precision: str, cache_directory: Path, *, portable: bool = False
) -> Program:
    """Return the cached program of `model`, compiling it on a miss.

    A trained head is a separate entry, always in fp32, so that all heads share their backbone's.
    """
    cache = ArtifactCache(cache_directory / "cpu", _MAX_CACHE_BYTES)
    if model.graph.backbone_size:
        backbone = replace(model, graph=model.graph.get_backbone())
        program = load_program(backbone, precision, cache_directory, portable=portable)
        return program._replace(head=_load_head(model.graph, cache))

    def compile_program() -> Program:
        from lcsdk.backends.cpu.compiler import compile_model  # onnx is slow to import

        return compile_model(model, precision, portable=portable)

    # The recipe affects the statistics of an encoder's activations.
    ranges = (sorted(model.ranges.items()), model.preprocess) if precision == "int8" else None
    machine = (
        platform.machine(),
        _native.list_variants()[0],
        _native.list_encoder_variants()[0],  # ONNX Runtime compiles differently without VNNI
        onnx_runtime.import_onnxruntime().__version__,
    )
    key = __version__, _COMPILER_VERSION, machine, model.graph.digest, precision, ranges, portable
    path = cache.get_path(key, ".program")
    return cache.load_or_build(path, compile_program, write_program, read_program)


def _load_head(graph: Graph, cache: ArtifactCache) -> bytes:
    def compile_head() -> Program:
        from lcsdk.backends.cpu.compiler import extract_head  # onnx is slow to import

        return Program([extract_head(graph)], [], None, [], b"")

    path = cache.get_path((__version__, _COMPILER_VERSION, graph.digest), ".program")
    program = cache.load_or_build(path, compile_head, write_program, read_program)
    return program.segments[0]
