"""ONNX convolution and pooling operators in PyTorch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Window(NamedTuple):
    """The attributes that convolutions and pools share, under their ONNX names."""

    kernel_shape: Sequence[int] = ()
    strides: Sequence[int] = (1, 1)
    dilations: Sequence[int] = (1, 1)
    pads: Sequence[int] = (0, 0, 0, 0)
    auto_pad: bytes = b"NOTSET"
    ceil_mode: int = 0

    def compute_padding(self, x: Tensor) -> tuple[list[int], list[int]]:
        """Return the padding and ceil_mode's extra padding, each as (left, right, top, bottom)."""
        if x.ndim != 4:
            raise NotImplementedError("only two-dimensional windows are supported")
        padding, extra_padding = [], []
        for axis in 1, 0:
            size, stride = x.shape[2 + axis], self.strides[axis]
            kernel_extent = (self.kernel_shape[axis] - 1) * self.dilations[axis] + 1
            before, after = self.pads[axis], self.pads[2 + axis]
            if self.auto_pad.startswith(b"SAME"):
                total = max(0, (math.ceil(size / stride) - 1) * stride + kernel_extent - size)
                before = total // 2 if self.auto_pad == b"SAME_UPPER" else total - total // 2
                after = total - before
            last = math.ceil((before + size + after - kernel_extent) / stride) * stride
            needs_extra_padding = self.ceil_mode and last < before + size
            padding += [before, after]
            extra_padding += [
                0,
                last + kernel_extent - (before + size + after) if needs_extra_padding else 0,
            ]
        return padding, extra_padding


def apply_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, group: int
) -> Tensor:
    (left, right, top, bottom), _ = window._replace(kernel_shape=weight.shape[2:]).compute_padding(
        x
    )
    if (left, top) != (right, bottom):
        x, left, top = functional.pad(x, [left, right, top, bottom]), 0, 0
    # The layout that PyTorch's CPU kernels are fastest in.
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.conv2d(x, weight, bias, window.strides, (top, left), window.dilations, group)


def apply_max_pool(x: Tensor, window: Window) -> Tensor:
    margins = [sum(parts) for parts in zip(*window.compute_padding(x), strict=True)]
    padded = functional.pad(x, margins, value=-math.inf)
    return torch.max_pool2d(
        padded, [*window.kernel_shape], [*window.strides], 0, [*window.dilations]
    )


def apply_average_pool(x: Tensor, window: Window, count_padding: int) -> Tensor:
    if set(window.dilations) != {1}:
        raise NotImplementedError("a dilated average is not supported")
    padding, extra_padding = window.compute_padding(x)

    def compute_average(values: Tensor, fill: float) -> Tensor:
        padded = functional.pad(functional.pad(values, padding, value=fill), extra_padding)
        return functional.avg_pool2d(padded, list(window.kernel_shape), list(window.strides))

    return compute_average(x, 0) / compute_average(torch.ones_like(x[:1, :1]), count_padding)
