"""ONNX operators in PyTorch.

Each takes the node's inputs in order and its attributes by their ONNX names. Where a later opset
turned an attribute into an input, one parameter serves for both.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional

from lcsdk.evaluation.attacks.spatial_operators import (
    Window,
    apply_average_pool,
    apply_convolution,
    apply_max_pool,
)

_FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.BFLOAT16)


def _to_list(values: Any) -> list[int]:
    if values is None:
        return []
    return list(values.reshape(-1).tolist() if isinstance(values, Tensor) else values)


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    """Cast every float type to float32. A differentiable tensor stays float, for its gradient."""
    if to in _FLOAT_TYPES or x.requires_grad:
        return x.float()
    return x.bool() if to == TensorProto.BOOL else x.long()


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _apply_gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = alpha * ((a.T if transA else a) @ (b.T if transB else b))
    return product if c is None else product + beta * c


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    sizes = enumerate(_to_list(shape))
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in sizes])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    rank = x.ndim + len(_to_list(axes))
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in _to_list(axes)), x)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis %= x.ndim
    selected = x.index_select(axis, indices.reshape(-1) % x.shape[axis])
    return selected.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    for n, (start, end) in enumerate(zip(_to_list(starts), _to_list(ends), strict=True)):
        axis, step = (
            n if axes is None else _to_list(axes)[n],
            1 if steps is None else _to_list(steps)[n],
        )
        indices = range(x.shape[axis])[start:end:step]
        x = x.index_select(axis, torch.tensor(indices, dtype=torch.long))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return torch.split(x, _to_list(split) or math.ceil(x.shape[axis] / num_outputs), axis)


def _pad(
    x: Tensor, pads: Any, value: Any = None, axes: Any = None, mode: bytes = b"constant"
) -> Tensor:
    sizes, padded_axes = _to_list(pads), _to_list(axes) or range(x.ndim)
    by_axis = {axis % x.ndim: sizes[n :: len(padded_axes)] for n, axis in enumerate(padded_axes)}
    margins = [size for axis in reversed(range(x.ndim)) for size in by_axis.get(axis, (0, 0))]
    if mode == b"constant":
        return functional.pad(x, margins, value=0 if value is None else float(value))
    if any(margins[4:]):
        raise NotImplementedError("only the last two axes can be mirrored or repeated")
    name = {b"reflect": "reflect", b"edge": "replicate", b"wrap": "circular"}[mode]
    return functional.pad(x, margins[:4], name)


def _create_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(
        x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Any:
        if noop_with_empty_axes and not _to_list(axes):
            return x
        return function(x, dim=_to_list(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduce


def _apply_batch_norm(x: Tensor, *parameters: Tensor, epsilon: float = 1e-5, **_: Any) -> Tensor:
    scale, bias, mean, variance = parameters
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _apply_layer_norm(
    x: Tensor, *parameters: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], eps=epsilon) * parameters[0] + sum(
        parameters[1:]
    )


def _broadcast_parameter(parameter: Any, x: Tensor, axis: int) -> Any:
    """Reshape quantization scales or zero points to broadcast against `x` along `axis`."""
    if parameter is None:
        return 0
    return (
        parameter.reshape(())
        if parameter.numel() == 1
        else parameter.reshape(-1, *[1] * len(x.shape[axis:][1:]))
    )


def _quantize(
    x: Tensor, scale: Tensor, zero_point: Any = None, axis: int = 1, saturate: int = 1
) -> Any:
    """Use the straight-through estimator, because rounding has no gradient."""
    limits = torch.iinfo(torch.uint8 if zero_point is None else zero_point.dtype)
    quantized = x / _broadcast_parameter(scale, x, axis)
    quantized = (
        quantized
        + (quantized.round() - quantized).detach()
        + _broadcast_parameter(zero_point, x, axis)
    )
    return quantized.clamp(limits.min, limits.max)


def _dequantize(x: Tensor, scale: Tensor, zero_point: Any = None, axis: int = 1) -> Any:
    return (x.float() - _broadcast_parameter(zero_point, x, axis)) * _broadcast_parameter(
        scale, x, axis
    )


def apply_flattened_softmax(x: Tensor, axis: int = 1) -> Tensor:
    """Softmax before opset 13."""
    return x.flatten(axis).softmax(-1).reshape(x.shape)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": lambda x, count_include_pad=0, **window: apply_average_pool(
        x, Window(**window), count_include_pad
    ),
    "BatchNormalization": _apply_batch_norm,
    "Cast": _cast,
    "Ceil": torch.ceil,
    "Clip": lambda x, min=None, max=None: x if min is max is None else torch.clamp(x, min, max),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": lambda value: value,
    "ConstantOfShape": lambda shape, value=None: (
        torch.zeros(()) if value is None else value.reshape(())
    ).expand(_to_list(shape)),
    "Conv": lambda x, weight, bias=None, group=1, **window: apply_convolution(
        x, weight, bias, Window(**window), group
    ),
    "DequantizeLinear": _dequantize,
    "Div": _divide,
    "Dropout": lambda x, *_, **__: x,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expand": lambda x, shape: x * torch.ones(_to_list(shape), dtype=x.dtype),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Floor": torch.floor,
    "Gather": _gather,
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _apply_gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, scale, bias, epsilon=1e-5: functional.instance_norm(
        x, weight=scale, bias=bias, eps=epsilon
    ),
    "LRN": lambda x, size, alpha=1e-4, beta=0.75, bias=1.0: functional.local_response_norm(
        x, size, alpha, beta, bias
    ),
    "LayerNormalization": _apply_layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "Log": torch.log,
    "MatMul": torch.matmul,
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": lambda x, storage_order=0, **window: apply_max_pool(x, Window(**window)),
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Mod": lambda a, b, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": _pad,
    "Pow": torch.pow,
    "QuantizeLinear": _quantize,
    "Reciprocal": torch.reciprocal,
    "ReduceL2": _create_reduction(torch.linalg.vector_norm),
    "ReduceMax": _create_reduction(torch.amax),
    "ReduceMean": _create_reduction(torch.mean),
    "ReduceSum": _create_reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Sqrt": torch.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_to_list(axes)),
    "Sub": torch.sub,
    "Sum": lambda *parts: functools.reduce(torch.add, parts),
    "Tanh": torch.tanh,
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
