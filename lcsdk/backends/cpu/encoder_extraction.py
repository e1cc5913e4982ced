"""Finds the transformer blocks that `graph.vit` builds, and splits a graph around them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from lcsdk.array_types import Float32Array
from lcsdk.backends.cpu.program import HEAD_WIDTH
from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT

_EPSILON = float(np.float32(1e-6))
LINEAR_NAMES = "query", "key", "value", "projection", "expansion", "contraction"


class Block(NamedTuple):
    tensors: dict[str, str]
    """Graph tensor names, by their name in the pattern."""
    constants: dict[str, Float32Array]
    """The values of those that are initializers."""


class EncoderMatch(NamedTuple):
    blocks: list[Block]
    mask: Float32Array
    output_token_count: int
    epsilon: float = _EPSILON

    @property
    def width(self) -> int:
        return len(self.blocks[0].constants["query.weight"])


class _Node(NamedTuple):
    """Matches a node. An input is a `_Node`, a name to capture, or an array: that constant."""

    operator: str
    inputs: tuple[Any, ...]
    attributes: dict[str, Any]
    name: str | None


def _node(operator: str, *inputs: Any, name: str | None = None, **attributes: Any) -> _Node:
    return _Node(operator, inputs, attributes, name)


def _create_block_pattern(is_last: bool) -> _Node:
    def linear(x: _Node, name: str) -> _Node:
        x = x._replace(name=f"{name}.input")
        return _node("Add", _node("MatMul", x, f"{name}.weight"), f"{name}.bias")

    def normalize(x: Any, name: str) -> _Node:
        parameters = f"{name}.gain", f"{name}.shift"
        return _node("LayerNormalization", x, *parameters, axis=-1, epsilon=_EPSILON)

    def select_queries(x: Any) -> Any:
        return _node("Slice", x, np.array([0]), "query_count", np.array([1])) if is_last else x

    def split_heads(x: _Node, name: str, permutation: list[int]) -> _Node:
        return _node("Transpose", _node("Reshape", linear(x, name), "heads"), perm=permutation)

    keys = normalize("input", "key")
    query = split_heads(select_queries(keys), "query", [0, 2, 1, 3])
    scores = _node("Add", _node("MatMul", query, split_heads(keys, "key", [0, 2, 3, 1])), "mask")
    x = _node("MatMul", _node("Softmax", scores, axis=-1), split_heads(keys, "value", [0, 2, 1, 3]))
    x = _node("Reshape", _node("Transpose", x, perm=[0, 2, 1, 3]), "merged_heads")
    x = _node("Add", select_queries("input"), linear(x, "projection"))
    hidden = linear(normalize(x, "expansion"), "expansion")
    gate = _node("Add", _node("Erf", _node("Div", hidden, np.float32(2**0.5))), np.float32(1))
    hidden = _node("Mul", _node("Mul", hidden, gate), np.float32(0.5))
    return _node("Add", x, linear(hidden, "contraction"), name="output")


class _Matcher:
    def __init__(self, model: ModelProto) -> None:
        self._producers = editing.map_producers(model.graph)
        self._initializers = {tensor.name: tensor for tensor in model.graph.initializer}

    def iter_blocks(self, last_output: str) -> Iterator[Block]:
        """Yield consecutive blocks, from the one that produces `last_output` backward."""
        pattern, tensors = _create_block_pattern(is_last=True), {"input": last_output}
        while self._match(pattern, tensors["input"], tensors := {}):
            constants = {
                name: numpy_helper.to_array(self._initializers[tensor])
                for name, tensor in tensors.items()
                if tensor in self._initializers
            }
            yield Block(tensors, constants)
            pattern = _create_block_pattern(is_last=False)

    def _match(self, pattern: Any, tensor: str, captures: dict[str, str]) -> bool:
        if isinstance(pattern, str):
            return captures.setdefault(pattern, tensor) == tensor
        if not isinstance(pattern, _Node):
            constant = self._initializers.get(tensor)
            return constant is not None and np.array_equal(numpy_helper.to_array(constant), pattern)
        node = self._producers.get(tensor)
        return (
            node is not None
            and (node.domain, node.op_type) == ("", pattern.operator)
            and (len(node.input), len(node.output)) == (len(pattern.inputs), 1)
            and {a.name: helper.get_attribute_value(a) for a in node.attribute}
            == pattern.attributes
            and (pattern.name is None or self._match(pattern.name, tensor, captures))
            and all(map(self._match, pattern.inputs, node.input, [captures] * len(node.input)))
        )


def find_encoder(model: ModelProto) -> EncoderMatch | None:
    """Return the blocks of `model`, if it has any and the native kernel supports them."""
    matcher = _Matcher(model)
    candidates = (list(matcher.iter_blocks(node.output[0]))[::-1] for node in model.graph.node)
    blocks = next(filter(None, candidates), [])
    if len(blocks) < 2:
        return None
    try:
        (query_count,) = blocks[-1].constants["query_count"]
        encoder = EncoderMatch(blocks, blocks[0].constants["mask"], int(query_count))
        return encoder if all(_is_supported(encoder, block) for block in blocks) else None
    except (KeyError, TypeError, ValueError):  # an operand is not a constant of the expected rank
        return None


def _is_supported(encoder: EncoderMatch, block: Block) -> bool:
    constants, width, token_count = block.constants, encoder.width, len(encoder.mask)
    _, hidden_width = encoder.blocks[0].constants["expansion.weight"].shape
    shapes = dict.fromkeys(LINEAR_NAMES, (width, width))
    shapes |= {"expansion": (width, hidden_width), "contraction": (hidden_width, width)}
    query_count = encoder.output_token_count if "query_count" in constants else token_count
    return (
        hidden_width % width == 0
        and 0 < query_count <= token_count
        and encoder.mask.shape == (token_count, token_count)
        and np.array_equal(constants["mask"], encoder.mask[:query_count])
        and np.array_equal(constants["heads"], [0, 0, width / HEAD_WIDTH, HEAD_WIDTH])
        and np.array_equal(constants["merged_heads"], [0, 0, width])
        and all(
            constants[f"{name}.weight"].shape == shape
            and constants[f"{name}.weight"].dtype == np.float32
            and constants[f"{name}.bias"].shape == shape[1:]
            for name, shape in shapes.items()
        )
        and all(
            constants[f"{name}.{part}"].shape == (width,)
            for name in ("key", "expansion")
            for part in ("gain", "shift")
        )
        and all(np.isfinite(constant).all() for constant in constants.values())
    )


def split_at_encoder(model: ModelProto, encoder: EncoderMatch) -> list[ModelProto]:
    """Return the subgraphs before and after `encoder`. Both may read the image."""
    source, result = encoder.blocks[0].tensors["input"], encoder.blocks[-1].tensors["output"]
    source_info, result_info = (
        editing.make_value_info(name, np.float32, ["N", token_count, encoder.width])
        for name, token_count in ((source, len(encoder.mask)), (result, encoder.output_token_count))
    )
    (image_info,) = model.graph.input
    before = _extract_subgraph(model, [image_info], [source_info])
    return [before, _extract_subgraph(model, [result_info, image_info], list(model.graph.output))]


def _extract_subgraph(model: ModelProto, inputs: list[Any], outputs: list[Any]) -> ModelProto:
    """Copy only the initializers that it needs: the blocks' weights are most of the model."""
    input_names = {entry.name for entry in inputs}
    nodes = [node for node in model.graph.node if input_names.isdisjoint(node.output)]
    graph = helper.make_graph(nodes, "segment", [], outputs)
    editing.sort_and_prune_graph(graph)
    needed = editing.find_ancestors(graph, (entry.name for entry in outputs))
    graph.initializer.extend(t for t in model.graph.initializer if t.name in needed)
    graph.input.extend(entry for entry in inputs if entry.name in needed or entry.name != INPUT)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
