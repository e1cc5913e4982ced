"""Real networks with seeded weights. For speed and parity checks, never for accuracy."""

from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper

from lcsdk import _native
from lcsdk.adapters import onnx_runtime
from lcsdk.graph import editing
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from lcsdk.images.frame import Frame
from lcsdk.images.preprocess import RECIPES
from lcsdk.images.regions import crop_boxes
from lcsdk.images.samples import SAMPLES
from lcsdk.models import zoo
from lcsdk.models.model import Model

TRAINED_DENSITY = 0.35  # Han et al., "EIE", ISCA 2016

_TOPOLOGY = Path(onnx.__file__).parent / "backend/test/data/light/light_bvlc_alexnet.onnx"


def build_seeded_alexnet_onnx() -> ModelProto:
    """Return Caffe's AlexNet as published, with its Softmax and its batch size of 1."""
    model = onnx.load(_TOPOLOGY)
    graph, random = model.graph, np.random.default_rng(0)
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            shape = numpy_helper.to_array(
                next(t for t in graph.initializer if t.name == node.input[0])
            )
            # He initialization preserves the variance; the first layer also rescales 0-255 inputs.
            gain = np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.01
            gain /= 50 if node.output[0] == "conv1_w_0" else 1
            weight = random.standard_normal(shape, np.float32) * np.float32(gain)
            graph.initializer.append(numpy_helper.from_array(weight, node.output[0]))
    editing.set_repeated_field(
        graph.node, [n for n in graph.node if n.op_type != "ConstantOfShape"]
    )
    editing.set_repeated_field(
        graph.input, [entry for entry in graph.input if entry.name == "data_0"]
    )
    editing.sort_and_prune_graph(graph)
    model.ir_version = helper.find_min_ir_version_for(list(model.opset_import))
    return model


def build_seeded_alexnet(density: float | None = None) -> Model:
    """Return the zoo's alexnet with seeded weights.

    `density` is the non-zero fraction of each dense layer's inputs on real images, which sets the
    sparse kernel's speed. With the trained weights it is TRAINED_DENSITY.
    """
    network = build_seeded_alexnet_onnx()
    if density is not None:
        _set_density(network, density)
    return replace(
        zoo.create_zoo_model("alexnet", prepare_graph(network)), name="alexnet (seeded weights)"
    )


def generate_sample_crops(count: int, seed: int = 0) -> list[Frame]:
    """Return `count` random crops of the bundled sample images."""
    images, random = (
        [load_frame(path) for path in find_images(SAMPLES)],
        np.random.default_rng(seed),
    )
    crops = []
    for image in islice(cycle(images), count):
        corners = np.tile(image.size, 2) * (
            random.uniform(0, 0.35, 4) + np.array([0, 0, 0.65, 0.65])
        )
        crops += crop_boxes(image, [corners])
    return crops


def _set_density(network: ModelProto, density: float) -> None:
    """Shift each unit's bias, so that the active units vary by image, as after training."""
    graph, producers = network.graph, editing.map_producers(network.graph)
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    convolution = [node for node in graph.node if node.op_type == "Conv"][-1]
    dense = [node for node in graph.node if node.op_type == "Gemm"]

    subgraph = ModelProto(ir_version=8, opset_import=network.opset_import)
    needed = editing.find_ancestors(graph, pooled := producers[dense[0].input[0]].input[:1])
    subgraph.graph.node.extend(node for node in graph.node if node.output[0] in needed)
    subgraph.graph.initializer.extend(tensor for name, tensor in tensors.items() if name in needed)
    subgraph.graph.input.append(editing.make_value_info("data_0", np.float32, ["N", 3, 224, 224]))
    subgraph.graph.output.append(editing.make_value_info(pooled[0], np.float32, None))
    # Without its last ReLU, which commutes with the pooling, the subgraph outputs negative values.
    next(
        node for node in subgraph.graph.node if convolution.output[0] in node.input
    ).op_type = "Identity"

    recipe = replace(RECIPES["caffe"], size=224).to_native("nchw", "float32")
    images = np.empty((40, 3, 224, 224), np.float32)
    for crop, image in zip(generate_sample_crops(len(images)), images, strict=True):
        _native.preprocess(*crop, recipe, image, 1)
    (x,) = onnx_runtime.open_session(subgraph.SerializeToString()).run(None, {"data_0": images})

    for node in convolution, *dense[:-1]:
        weight, bias = (numpy_helper.to_array(tensors[name]) for name in node.input[1:])
        if node.op_type == "Gemm":
            x = x.reshape(len(x), -1) @ weight.T + bias
        cutoff = np.quantile(x, 1 - density, axis=(0, *range(2, x.ndim)), keepdims=True).astype(
            "f4"
        )
        tensors[node.input[2]].CopyFrom(
            numpy_helper.from_array(bias - cutoff.ravel(), node.input[2])
        )
        x = np.maximum(x - cutoff, 0)
