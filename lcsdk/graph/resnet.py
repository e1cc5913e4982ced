"""Builds a ResNet's ONNX graph from torchvision-style weights, without PyTorch."""

from collections.abc import Mapping
from itertools import count, takewhile
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, helper

from lcsdk.graph.editing import GraphEditor, make_value_info

_BATCH_NORM_EPSILON = 1e-5


def build_resnet(weights: Mapping[str, NDArray[Any]]) -> ModelProto:
    image = make_value_info("image", np.float32, ["N", 3, 224, 224])
    logits = make_value_info("logits", np.float32, ["N", len(weights["fc.bias"])])
    model = helper.make_model(
        helper.make_graph([], "resnet", [image], [logits]),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    )
    editor = GraphEditor(model.graph)

    def add_convolution(source: str, conv: str, norm: str, stride: int = 1) -> str:
        """Add the convolution `conv`, with the batch normalization `norm` folded into it."""
        variance = weights[f"{norm}.running_var"].astype(np.float64)
        gain = weights[f"{norm}.weight"] / np.sqrt(variance + _BATCH_NORM_EPSILON)
        kernel = weights[f"{conv}.weight"] * gain.reshape(-1, 1, 1, 1)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * gain
        kernel_size = kernel.shape[-1]
        return editor.add_node(
            "Conv",
            source,
            editor.add_constant(kernel, np.float32),
            editor.add_constant(bias, np.float32),
            output=conv,
            kernel_shape=[kernel_size] * 2,
            strides=[stride] * 2,
            pads=[kernel_size // 2] * 4,
        )

    def add_residual_block(source: str, name: str, stride: int) -> str:
        depth = 3 if f"{name}.conv3.weight" in weights else 2
        x = source
        for n in range(1, depth + 1):
            # The stride belongs to the first 3 x 3 convolution.
            x = add_convolution(
                x, f"{name}.conv{n}", f"{name}.bn{n}", stride if n == depth - 1 else 1
            )
            x = editor.add_node("Relu", x, output=f"{name}.relu{n}") if n < depth else x
        if f"{name}.downsample.0.weight" in weights:
            source = add_convolution(source, f"{name}.downsample.0", f"{name}.downsample.1", stride)
        return editor.add_node(
            "Relu", editor.add_node("Add", x, source, output=f"{name}.sum"), output=name
        )

    x = editor.add_node("Relu", add_convolution("image", "conv1", "bn1", 2), output="relu1")
    x = editor.add_node(
        "MaxPool", x, output="pool", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4
    )
    for layer in range(1, 5):
        names = (f"layer{layer}.{n}" for n in count())
        for n, name in enumerate(takewhile(lambda name: f"{name}.conv1.weight" in weights, names)):
            x = add_residual_block(x, name, 2 if layer > 1 and n == 0 else 1)
    x = editor.add_node(
        "Flatten", editor.add_node("GlobalAveragePool", x, output="mean"), output="features"
    )
    weight, bias = (
        editor.add_constant(weights["fc.weight"]),
        editor.add_constant(weights["fc.bias"]),
    )
    editor.add_node("Gemm", x, weight, bias, output="logits", transB=1)
    return model
