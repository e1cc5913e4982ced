"""Writes float32 formulas as ONNX nodes."""

from typing import Any

import numpy as np
from onnx import ModelProto

from lcsdk.graph import editing


class NodeBuilder:
    """Adds nodes to a model. An input is a tensor name, or a number or array: a constant."""

    def __init__(self, model: ModelProto, namespace: str = "") -> None:
        self.editor = editing.GraphEditor(model.graph, namespace)
        self.opset = editing.get_opset(model)

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = (
            x if isinstance(x, str) else self.editor.add_constant(x, np.float32) for x in inputs
        )
        return self.editor.add_node(op, *names, **attributes)

    def add_int64_constant(self, *values: int) -> str:
        return self.editor.add_constant(values, np.int64)

    def add_reduction(self, op: str, x: str, *axes: int) -> str:
        if op == "ReduceSum" or self.opset >= 18:
            return self(op, x, self.add_int64_constant(*axes))
        return self(op, x, axes=axes)

    def add_unit_length(self, x: str, axis: int = 1) -> str:
        """Scale `x` to unit length along `axis`. The lower bound is nonzero in float16 too."""
        length = self("Sqrt", self.add_reduction("ReduceSum", self("Mul", x, x), axis))
        return self("Div", x, self("Max", length, 1e-6))
