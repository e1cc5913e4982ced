"""Stores a `Program` in an archive: in the cache, and in bundles for csrc/runtime/program.cpp."""

from typing import Any

from lcsdk.backends.cpu.program import DenseLayer, Encoder, LrnLayer, Program
from lcsdk.storage.archive import ArchiveReader, ArchiveWriter

# Increment it, here and in C++, when the keys, the members or a kernel's array layout change. C++
# runs a bundle with another version in fp32.
_VERSION = 1
_ENCODER_PARAMETER_COUNT = 5
_OPTIONAL_GRAPHS = "program/batched_stack", "program/head"


def write_program(writer: ArchiveWriter, program: Program) -> dict[str, Any]:
    """Add `program` to `writer`. Return the manifest key that `read_program` needs."""
    for index, segment in enumerate(program.segments):
        writer.add_member(f"program/segment{index}", segment)
    for name, graph in zip(_OPTIONAL_GRAPHS, (program.batched_stack, program.head), strict=True):
        if graph:
            writer.add_member(name, graph)
    entry = {
        "version": _VERSION,
        "input_quantization": program.input_quantization,
        "layers": [
            _write_layer(writer, f"program/layer{index}/", layer)
            for index, layer in enumerate(program.layers)
        ],
        "stack": [
            _write_dense_layer(writer, f"program/stack{index}/", layer)
            for index, layer in enumerate(program.stack)
        ],
    }
    return {"program": entry}


def read_program(reader: ArchiveReader) -> Program:
    entry = reader.manifest["program"]
    layers = [
        _read_layer(reader, f"program/layer{index}/", layer)
        for index, layer in enumerate(entry["layers"])
    ]
    stack = [
        _read_dense_layer(reader, f"program/stack{index}/", layer)
        for index, layer in enumerate(entry["stack"])
    ]
    segments = [reader.read_member(f"program/segment{index}") for index in range(len(layers) + 1)]
    batched_stack, head = (
        reader.read_member(name) if reader.has_member(name) else b"" for name in _OPTIONAL_GRAPHS
    )
    return Program(segments, layers, entry["input_quantization"], stack, batched_stack, head)


def _write_layer(writer: ArchiveWriter, prefix: str, layer: LrnLayer | Encoder) -> dict[str, Any]:
    if isinstance(layer, LrnLayer):
        return {"type": "lrn", **layer._asdict()}
    writer.add_array(f"{prefix}weights", layer.weights, "i1")
    writer.add_array(f"{prefix}parameters", layer.parameters)
    writer.add_array(f"{prefix}mask", layer.mask)
    block_count, matrix_count, _, width = layer.parameters.shape
    return {
        "type": "encoder",
        "blocks": block_count,
        "matrices": matrix_count,
        "width": width,
        "tokens": len(layer.mask),
        "output_tokens": layer.output_token_count,
        "epsilon": layer.epsilon,
    }


def _read_layer(reader: ArchiveReader, prefix: str, entry: dict[str, Any]) -> LrnLayer | Encoder:
    if entry["type"] == "lrn":
        return LrnLayer(*(entry[key] for key in LrnLayer._fields))
    matrices, width = (entry["blocks"], entry["matrices"]), entry["width"]
    return Encoder(
        reader.read_array(f"{prefix}weights", *matrices, width * width, dtype="i1"),
        reader.read_array(f"{prefix}parameters", *matrices, _ENCODER_PARAMETER_COUNT, width),
        reader.read_array(f"{prefix}mask", entry["tokens"], entry["tokens"]),
        entry["epsilon"],
        entry["output_tokens"],
    )


def _write_dense_layer(writer: ArchiveWriter, prefix: str, layer: DenseLayer) -> dict[str, Any]:
    writer.add_array(f"{prefix}weight", layer.weight, layer.weight.dtype.str)
    writer.add_array(f"{prefix}bias", layer.bias)
    if layer.scale is not None:
        writer.add_array(f"{prefix}scale", layer.scale)
    input_count, output_count = layer.weight.shape
    return {"inputs": input_count, "outputs": output_count, "relu": layer.relu}


def _read_dense_layer(reader: ArchiveReader, prefix: str, entry: dict[str, Any]) -> DenseLayer:
    shape, is_int8 = (entry["inputs"], entry["outputs"]), reader.has_member(f"{prefix}scale")
    return DenseLayer(
        reader.read_array(f"{prefix}weight", *shape, dtype="i1" if is_int8 else "<f4"),
        reader.read_array(f"{prefix}scale", shape[1]) if is_int8 else None,
        reader.read_array(f"{prefix}bias", shape[1]),
        entry["relu"],
    )
