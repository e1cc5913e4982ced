"""End-to-end test of a backend on a small model with known predictions and no download."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from onnx import helper

from lcsdk.backends.verification import compare_outputs
from lcsdk.graph.editing import GraphEditor, make_value_info
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.images.preprocess import RECIPES
from lcsdk.models.model import Calibration, Model
from lcsdk.recognizer import Recognizer
from lcsdk.result import Result

COLORS = ("red", "green", "blue")
_INPUT_SIZE = 64
_HEIGHT, _WIDTH = 720, 1280
_SCORE_TOLERANCE = 0.01


def build_color_model() -> Model:
    """Return a model whose only known classes are red, green and blue images."""
    image = make_value_info("image", np.float32, ["N", 3, _INPUT_SIZE, _INPUT_SIZE])
    body = helper.make_graph(
        [], "colors", [image], [make_value_info("logits", np.float32, ["N", 3])]
    )
    proto = helper.make_model(body, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    editor = GraphEditor(proto.graph)
    blur = editor.add_constant(np.eye(3)[..., None, None] * np.full((3, 3), 1 / 9), np.float32)
    blurred = editor.add_node("Relu", editor.add_node("Conv", "image", blur, kernel_shape=[3, 3]))
    means = editor.add_node("Flatten", editor.add_node("GlobalAveragePool", blurred))
    weight = editor.add_constant(15 * np.eye(3) - 5, np.float32)
    bias = editor.add_constant([0.3, 0.2, 0.1], np.float32)
    editor.add_node("Gemm", means, weight, bias, output="logits", transB=1)
    recipe = replace(RECIPES["unit"], size=_INPUT_SIZE)
    calibration = Calibration("exp", {"exp": 4.0})
    return Model("the self-test", prepare_graph(proto), COLORS, recipe, {"fp32": calibration})


def find_self_test_errors(recognizer: Recognizer, cache_directory: Path) -> list[str]:
    """Return the mismatches of a `build_color_model` recognizer with the labels and the CPU."""
    with Recognizer(
        recognizer.model, device="cpu", precision="fp32", cache_dir=cache_directory
    ) as cpu:
        expected = _classify_test_frames(cpu)
    errors = []
    for input_kind, results in _classify_test_frames(recognizer).items():
        labels = [result.label for result in results]
        if labels != [*COLORS, None]:
            errors.append(f"{input_kind}: red, green, blue and gray were classified as {labels}")
        scores = [[result.score for result in group] for group in (results, expected[input_kind])]
        if not compare_outputs(*scores).max_scaled <= _SCORE_TOLERANCE:
            errors.append(f"{input_kind}: the scores are {scores[0]}, and the CPU's {scores[1]}")
    return errors


def _classify_test_frames(recognizer: Recognizer) -> dict[str, list[Result]]:
    frames = [_create_color_frame(channels) for channels in ([2], [1], [0], [0, 1, 2])]
    boxes = [(n * _WIDTH, 0, (n + 1) * _WIDTH, _HEIGHT) for n in range(len(frames))]
    return {
        "single frames": [recognizer(frame) for frame in frames],
        "small RGB views": [recognizer(frame[::7, ::5, ::-1], pixels="rgb") for frame in frames],
        "a batch": recognizer.batch(frames),
        "regions": recognizer.regions(np.hstack(frames), boxes),
    }


def _create_color_frame(bright_channels: list[int]) -> NDArray[np.uint8]:
    # In blocks: single noisy pixels average out when resized, and the frame would be blank.
    blocks = np.random.default_rng(0).integers(0, 60, (_HEIGHT // 40, _WIDTH // 40, 3), np.uint8)
    frame = blocks.repeat(40, axis=0).repeat(40, axis=1)
    frame[..., bright_channels] += 190
    return frame
