"""Converts transformer blocks to the int8 format of csrc/cpu/encoder.h.

A few channels of a transformer's activations are far larger than the rest, and would use up the
8 bits of each token. So each channel is centered and partly rescaled, and the weights compensate
(SmoothQuant: Xiao et al., ICML 2023). The statistics come from the bundled sample images.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.array_types import Float32Array
from lcsdk.backends.cpu.encoder_extraction import Block, EncoderMatch
from lcsdk.backends.cpu.program import Encoder
from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT
from lcsdk.graph.quantization import quantize_per_channel
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from lcsdk.images.samples import SAMPLES
from lcsdk.models.model import Model

# The linear layers that read one tensor. The first of each names that tensor and its normalization.
_INPUT_GROUPS = ("key", "query", "value"), ("projection",), ("expansion",), ("contraction",)
_SMOOTHING = 0.3  # the fraction, in logarithms, of an activation's range that moves to the weights


def quantize_encoder(model: Model, graph: ModelProto, encoder: EncoderMatch) -> Encoder:
    """Return `encoder`, a part of `graph`, with int8 weights."""
    statistics = _measure_inputs(model, graph, encoder)
    matrices = [m for block in encoder.blocks for m in _quantize_block(block, statistics)]
    weights, parameters = (
        np.reshape(arrays, (len(encoder.blocks), -1, *arrays[0].shape))
        for arrays in zip(*matrices, strict=True)
    )
    return Encoder(weights, parameters, encoder.mask, encoder.epsilon, encoder.output_token_count)


def _measure_inputs(
    model: Model, graph: ModelProto, encoder: EncoderMatch
) -> dict[str, tuple[Float32Array, Float32Array]]:
    """Return the mean and the largest deviation of each channel, by the linear layers' inputs."""
    names = [b.tensors[f"{group[0]}.input"] for b in encoder.blocks for group in _INPUT_GROUPS]
    outputs = list(graph.graph.output)
    graph.graph.output.extend(editing.make_value_info(name, np.float32, None) for name in names)
    session = onnx_runtime.open_session(graph.SerializeToString(), optimize=False)
    editing.set_repeated_field(graph.graph.output, outputs)

    signature = model.graph.signature
    recipe = model.require_preprocess().to_native(signature.layout, signature.dtype)
    batch = np.empty(signature.get_input_shape(signature.batch_size or 1), signature.dtype)
    summaries: list[list[Float32Array]] = [[] for _ in names]
    for path in find_images(SAMPLES):
        _native.preprocess(*load_frame(path), recipe, batch[0], 1)
        batch[1:] = batch[0]
        with onnx_runtime.translate_errors():
            tensors = session.run(names, {INPUT: batch})
        for summary, (tokens, *_) in zip(summaries, tensors, strict=True):
            summary.append(np.array([tokens.mean(0), tokens.min(0), tokens.max(0)]))
    statistics = {}
    for name, summary in zip(names, summaries, strict=True):
        mean, low, high = np.mean(summary, axis=0)
        statistics[name] = mean, np.maximum(high - mean, mean - low)
    return statistics


def _quantize_block(
    block: Block, statistics: dict[str, tuple[Float32Array, Float32Array]]
) -> Iterator[tuple[NDArray[np.int8], Float32Array]]:
    """Yield the packed weights and the parameters of each square matrix, in the kernel's order."""
    constants, layers = block.constants, {}
    for group in _INPUT_GROUPS:
        mean, deviation = statistics[block.tensors[f"{group[0]}.input"]]
        weight_norms = np.linalg.norm(np.hstack([constants[f"{n}.weight"] for n in group]), axis=1)
        smoothing = _clip_small(deviation) ** _SMOOTHING
        smoothing /= _clip_small(weight_norms) ** (1 - _SMOOTHING)
        # The kernel normalizes without a gain or a shift, so both are applied here.
        gain = constants.get(f"{group[0]}.gain", 1) / smoothing
        shift = (constants.get(f"{group[0]}.shift", 0) - mean) / smoothing
        for name in group:
            weight = constants[f"{name}.weight"]
            bias = constants[f"{name}.bias"] + mean @ weight
            layers[name] = gain, shift, weight * smoothing[:, None], bias

    for name in "query", "key", "value", "projection":
        yield _pack_matrix(*layers[name])
    width = len(constants["query.weight"])
    for start in range(0, len(constants["contraction.weight"]), width):
        units = slice(start, start + width)
        gain, shift, weight, bias = layers["expansion"]
        yield _pack_matrix(gain, shift, weight[:, units], bias[units])
        gain, shift, weight, bias = layers["contraction"]
        yield _pack_matrix(gain[units], shift[units], weight[units], bias * (start == 0))


def _clip_small(values: Float32Array) -> Float32Array:
    """Keep a channel that the samples do not activate from being amplified."""
    return np.maximum(values, max(0.25 * float(np.median(values)), 1e-12))


def _pack_matrix(
    gain: Float32Array, shift: Float32Array, weight: Float32Array, bias: Float32Array
) -> tuple[NDArray[np.int8], Float32Array]:
    integers, scale = quantize_per_channel(weight, 1, 127)
    panels = integers.reshape(-1, 4, 16, len(weight) // 16, 16)  # as [g][k][i][p][o]
    parameters = np.array([gain, shift, scale, integers.sum(axis=0) * scale, bias], np.float32)
    return panels.transpose(3, 0, 2, 4, 1).ravel(), parameters
