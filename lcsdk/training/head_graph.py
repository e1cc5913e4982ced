"""Appends a trained head to its backbone, in standard ONNX operators."""

from dataclasses import replace

import numpy as np
from onnx import helper

from lcsdk.graph import editing
from lcsdk.graph.definition import FEATURES, LOGITS, Graph
from lcsdk.graph.node_builder import NodeBuilder
from lcsdk.training.head import KERNEL_GAMMA, HeadWeights

_NAME_PREFIX = "lcsdk_head/"


def attach_head(backbone: Graph, weights: HeadWeights) -> Graph:
    """Return the classifier that applies `weights` to the features of `backbone`.

    Protobuf merges concatenated messages, so the backbone's bytes are reused without parsing them.
    The operators have one form in every opset from 13.
    """
    signature = replace(backbone.signature, class_count=len(weights.bias))
    shape = [signature.batch_size or "N", signature.class_count]
    head = helper.make_model(
        helper.make_graph([], "head", [], [editing.make_value_info(LOGITS, np.float32, shape)])
    )
    ops = NodeBuilder(head, _NAME_PREFIX)
    whitened = ops("MatMul", ops("Sub", FEATURES, weights.center), weights.projection)
    whitened = ops.add_unit_length(whitened)
    exponents = ops("Mul", ops("Sub", ops("MatMul", whitened, weights.landmarks), 1), KERNEL_GAMMA)
    kernel_term = ops("MatMul", ops("Exp", exponents), weights.coefficients)
    logits = ops("Add", ops("MatMul", whitened, weights.prototypes), kernel_term)
    ops.editor.add_node("Add", logits, ops.editor.add_constant(weights.bias), output=LOGITS)
    head.ClearField("opset_import")
    head.ClearField("ir_version")
    prefix = backbone.read()
    return Graph.from_bytes(prefix + head.SerializeToString(), signature, None, len(prefix))
