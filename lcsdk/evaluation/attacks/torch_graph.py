"""Runs a model's ONNX graph in PyTorch, to compute input gradients."""

from collections.abc import Callable
from functools import partial
from typing import Any

import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from lcsdk.errors import ModelError
from lcsdk.evaluation.attacks.operators import OPERATORS, apply_flattened_softmax
from lcsdk.graph import editing
from lcsdk.graph.definition import INPUT, LOGITS
from lcsdk.models.model import Model


class TorchGraph:
    """Maps a float32 input, in the layout of the graph's signature, to logits."""

    def __init__(self, model: Model) -> None:
        source = onnx.load_from_string(model.graph.read())
        nodes = source.graph.node
        if missing := sorted({_get_operator_name(node) for node in nodes} - set(OPERATORS)):
            is_quantized = any(name.endswith("Integer") or "QLinear" in name for name in missing)
            raise ModelError(
                f"cannot compute gradients of {model.name}: these operators are not supported: "
                f"{', '.join(missing)}"
                + (". Use the model as it was before it was quantized" if is_quantized else "")
            )
        self._model_name, self._batch_size = model.name, model.graph.signature.batch_size
        self._constants = {entry.name: _convert_tensor(entry) for entry in source.graph.initializer}
        self._steps = [
            (
                node.op_type,
                _bind_attributes(node, editing.get_opset(source)),
                [*node.input],
                [*node.output],
            )
            for node in nodes
        ]

    def __call__(self, images: Tensor) -> Tensor:
        if self._batch_size is None:
            return self._run_graph(images)
        padded = torch.cat([images, images[:1].expand(-len(images) % self._batch_size, -1, -1, -1)])
        return torch.cat([self._run_graph(part) for part in torch.split(padded, self._batch_size)])[
            : len(images)
        ]

    def _run_graph(self, images: Tensor) -> Tensor:
        values = {**self._constants, INPUT: images}
        for operator, function, inputs, outputs in self._steps:
            try:
                result = function(*(values[name] if name else None for name in inputs))
            except (TypeError, RuntimeError, KeyError, IndexError) as error:
                raise ModelError(
                    f"cannot compute gradients of {self._model_name}: this form of the operator "
                    f"{operator} is not supported ({error})"
                ) from error
            results = result if isinstance(result, tuple) else (result,)
            values.update(zip(outputs, results, strict=False))
        return values[LOGITS]


def _get_operator_name(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def _convert_tensor(proto: TensorProto) -> Tensor:
    tensor = torch.from_numpy(numpy_helper.to_array(proto).copy())
    if not tensor.is_floating_point():
        return tensor
    layout = torch.channels_last if tensor.ndim == 4 else torch.contiguous_format
    return tensor.float().contiguous(memory_format=layout)


def _bind_attributes(node: NodeProto, opset: int) -> Callable[..., Any]:
    attributes: dict[str, Any] = {
        entry.name: _convert_tensor(entry.t)
        if entry.HasField("t")
        else helper.get_attribute_value(entry)
        for entry in node.attribute
    }
    if node.op_type == "Split":
        attributes["num_outputs"] = len(node.output)
    is_flat = node.op_type == "Softmax" and opset < 13
    return partial(apply_flattened_softmax if is_flat else OPERATORS[node.op_type], **attributes)
