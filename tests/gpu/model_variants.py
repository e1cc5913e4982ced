"""The synthetic color classifier, with inputs that an engine treats differently."""

import numpy as np
from onnx import TensorProto

from tests.support import synthetic


def build_fixed_batch_model():
    """Return a model whose batch size cannot be made dynamic."""

    def build(editor, image):
        ones = editor.add_constant(np.ones((3, 1, 1, 1)), np.float32)
        return synthetic.add_color_logits(editor, editor.add_node("Mul", image, ones))

    return synthetic.build_model(build, (3, 3, 16, 16))


def build_nhwc_uint8_model():
    def build(editor, image):
        planes = editor.add_node("Transpose", image, perm=[0, 3, 1, 2])
        pixel_values = editor.add_node("Cast", planes, to=TensorProto.FLOAT)
        unit = editor.add_node("Div", pixel_values, editor.add_constant(255, np.float32))
        return synthetic.add_color_logits(editor, unit)

    return synthetic.build_model(build, ("N", 16, 16, 3), np.uint8)


MODEL_BUILDERS = build_fixed_batch_model, build_nhwc_uint8_model
