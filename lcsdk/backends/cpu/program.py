"""A model compiled for this CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.array_types import Float32Array

ACTIVATIONS = "lcsdk_activations"  # the last segment's output when a dense stack follows
HEAD_WIDTH = 64  # of the attention heads that the encoder kernel supports


class DenseLayer(NamedTuple):
    weight: NDArray[Any]
    """(inputs, outputs): int8 with a scale for each output, and float32 without."""
    scale: Float32Array | None
    bias: Float32Array
    relu: bool


class LrnLayer(NamedTuple):
    shape: tuple[int, int, int]
    """Height, width and channels."""
    size: int
    alpha: float
    bias: float

    @property
    def tensor_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one frame's input and output."""
        return self.shape, self.shape

    def run(self, inputs: Float32Array, outputs: Float32Array, thread_count: int) -> None:
        _native.apply_lrn(inputs, outputs, self.size, self.alpha, self.bias)


class Encoder(NamedTuple):
    """Transformer blocks in int8. csrc/cpu/encoder.h describes the arrays."""

    weights: NDArray[np.int8]
    parameters: Float32Array
    mask: Float32Array
    epsilon: float
    output_token_count: int

    @property
    def tensor_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of one frame's input and output."""
        width = self.parameters.shape[-1]
        return (len(self.mask), width), (self.output_token_count, width)

    def run(self, inputs: Float32Array, outputs: Float32Array, thread_count: int) -> None:
        constants = self.weights, self.parameters, self.mask, self.epsilon
        for tokens, output in zip(inputs, outputs, strict=True):
            _native.run_encoder(*constants, tokens, output, thread_count)


class Program(NamedTuple):
    segments: list[bytes]
    """Graphs for ONNX Runtime. Most models have one."""
    layers: Sequence[LrnLayer | Encoder]
    """The layer that a native kernel runs between each two segments."""
    input_quantization: tuple[float, int] | None
    """The scale and zero point of a uint8 NHWC input; None if the input is the graph's own."""
    stack: list[DenseLayer]
    """The layers that a native kernel runs after the last segment, if any."""
    batched_stack: bytes
    """The same layers as a graph, for batches on which ONNX Runtime is faster; else empty."""
    head: bytes = b""
    """A trained head, as a graph from the last segment's features to the logits; else empty."""
