"""Small synthetic models and images, for tests that need no trained weights."""

import numpy as np
import onnx
from onnx import helper
from PIL import Image, ImageDraw

from lcsdk.graph.editing import GraphEditor, make_value_info

COLORS = ("red", "green", "blue")
COLOR_WEIGHT = 10 * (1.5 * np.eye(3, dtype=np.float32) - 0.5)
COLOR_BIAS = np.array([0.02, 0.01, 0], np.float32)
COLOR_SETTINGS = {"preprocess": "unit", "score": "exp", "threshold": 4.0, "labels": COLORS}
COLOR_FLAGS = ("--preprocess", "unit", "--score", "exp", "--threshold", "4")


def build_model(build, shape=("N", 3, 16, 16), dtype=np.float32, opset=13):
    """Build an ONNX model from `build(editor, image)`, which returns the output name or names."""
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", 1)]
    body = helper.make_graph([], "synthetic", [make_value_info("image", dtype, shape)], [])
    model = helper.make_model(body, opset_imports=opsets, ir_version=8)
    outputs = build(GraphEditor(model.graph), "image")
    for name in [outputs] if isinstance(outputs, str) else outputs:
        model.graph.output.append(make_value_info(name, np.float32, None))
    return model


def add_color_logits(editor, image):
    means = editor.add_node("Flatten", editor.add_node("GlobalAveragePool", image))
    weight, bias = editor.add_constant(COLOR_WEIGHT), editor.add_constant(COLOR_BIAS)
    return editor.add_node("Gemm", means, weight, bias, transB=1)


def build_color_model(**options):
    return build_model(add_color_logits, **options)


def save_model(model, path):
    onnx.save(model, path)
    return path


def create_frame(color, height=48, width=64, seed=0):
    """Return a noisy BGR frame. `color` is one of COLORS, or "gray"."""
    random = np.random.default_rng(seed)
    # Per-pixel noise alone would be detected as a blank frame.
    blocks = random.integers(0, 40, (9, 12, 1), np.uint8)
    frame = random.integers(0, 21, (height, width, 3), np.uint8)
    frame += blocks[np.arange(height) * 9 // height][:, np.arange(width) * 12 // width]
    frame[..., slice(None) if color == "gray" else 2 - COLORS.index(color)] += 190
    return frame


def create_covered_frame(overlay, seed=0, noise_std=3):
    """Return a 640 x 480 frame of sensor noise, with a text overlay or a light leak."""
    background = np.random.default_rng(seed).normal(12, noise_std, (480, 640, 3))
    if overlay == "light leak":
        y, x = np.mgrid[:480, :640]
        background += 120 * np.exp(-(x**2 + (y - 100) ** 2) / 150**2 / 2)[..., None]
    image = Image.fromarray(background.clip(0, 255).astype(np.uint8))
    positions = {
        "timestamp": [(20, 15)],
        "two lines": [(20, 15), (300, 440)],
        "center": [(170, 225)],
    }
    for position in positions.get(overlay, []):
        ImageDraw.Draw(image).text(position, "2027-01-06 12:34:56", "white", font_size=32)
    if overlay == "vertical":
        ImageDraw.Draw(image).text((6, 10), "\n".join("CAMERA_012345"), "white", font_size=32)
    return np.array(image)


def build_small_network(classes=10, size=32, kernel=7, stride=2, hidden=0, lrn=False, seed=0):
    """Build a seeded residual CNN. The head is global pooling, or a dense stack if `hidden` > 0."""
    random = np.random.default_rng(seed)

    def build(editor, image):
        def add_weights(*shape):
            values = random.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))
            return [
                editor.add_constant(v, np.float32)
                for v in (values, random.normal(0, 0.1, shape[0]))
            ]

        def add_convolution(x, in_channels, size, step=1):
            geometry = {"strides": [step] * 2, "pads": [size // 2] * 4}
            return editor.add_node("Conv", x, *add_weights(32, in_channels, size, size), **geometry)

        x = editor.add_node("Relu", add_convolution(image, 3, kernel, stride))
        if lrn:
            x = editor.add_node("LRN", x, size=5, alpha=0.3, bias=2.0)
        x = editor.add_node("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        inner = add_convolution(editor.add_node("Relu", add_convolution(x, 32, 3)), 32, 3)
        x = editor.add_node("Relu", editor.add_node("Add", inner, x))
        if not hidden:
            x = editor.add_node("Flatten", editor.add_node("GlobalAveragePool", x))
            return editor.add_node("Gemm", x, *add_weights(classes, 32), transB=1)
        x, width = editor.add_node("Flatten", x), 32 * (size // stride // 2) ** 2
        x = editor.add_node(
            "Relu", editor.add_node("Gemm", x, *add_weights(hidden, width), transB=1)
        )
        matrix = editor.add_constant(random.normal(size=(hidden, 99)) / hidden**0.5, np.float32)
        x = editor.add_node("Add", editor.add_node("MatMul", x, matrix), add_weights(99, 1)[1])
        return editor.add_node(
            "Gemm", editor.add_node("Relu", x), *add_weights(classes, 99), transB=1
        )

    return build_model(build, ("N", 3, size, size))


def create_scene(color, seed):
    """Return random blocks of `color`. Different seeds never give near-duplicate images."""
    random = np.random.default_rng([seed, (*COLORS, "gray").index(color)])
    blocks = random.integers(0, random.integers(70, 130), (6, 8, 3), np.uint8)
    blocks[..., slice(None) if color == "gray" else 2 - COLORS.index(color)] += 125
    return np.kron(blocks, np.ones((8, 8, 1), np.uint8))


def create_scenes(count, first_seed=0):
    return [create_scene(COLORS[n % 3], first_seed + n) for n in range(count)]
