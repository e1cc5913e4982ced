"""A network as ONNX Runtime's tools quantize it, with products that overflow 16-bit pair sums."""

import numpy as np
import onnx

from lcsdk.adapters import onnx_runtime
from tests.support import synthetic

SETTINGS = {"preprocess": "unit", "score": "exp", "threshold": 0, "device": "cpu", "threads": 1}
# The quantization format, the activation type and the opset.
FORMS = [
    ("QOperator", "QUInt8", 13),
    ("QOperator", "QUInt8", 21),
    ("QOperator", "QInt8", 13),
    ("QDQ", "QUInt8", 13),
    ("QDQ", "QInt8", 13),
    ("QDQ", "QInt8", 21),
    ("dynamic", "QUInt8", 13),
]
FRAMES = [synthetic.create_frame(name, 16, 16) for name in (*synthetic.COLORS, "gray")]


def save_float_model(path, opset=13):
    random = np.random.default_rng(0)

    def build(editor, image):
        def add_weight(*shape):
            return editor.add_constant(random.choice([-0.1, 0.1, 0.1], shape), np.float32)

        x = editor.add_node("Relu", editor.add_node("Conv", image, add_weight(16, 3, 3, 3)))
        x = editor.add_node("Flatten", editor.add_node("GlobalAveragePool", x))
        x = editor.add_node("MatMul", x, add_weight(16, 32))
        return editor.add_node("Gemm", x, add_weight(32, 5), add_weight(5))

    model = synthetic.build_model(build, opset=opset)
    model.ir_version = 10
    return synthetic.save_model(model, path)


def save_quantized_model(directory, quantization_format, activation_type, opset):
    onnx_runtime.import_onnxruntime()
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        batches = iter([{"image": np.float32(FRAMES)[..., ::-1].transpose(0, 3, 1, 2) / 255}])

        def get_next(self):
            return next(self.batches, None)

    source = save_float_model(directory / "source.onnx", opset)
    path = directory / f"{quantization_format}-{activation_type}-{opset}.onnx"
    if quantization_format == "dynamic":
        quantization.quantize_dynamic(source, path, op_types_to_quantize=["MatMul"])
    else:
        quantization.quantize_static(
            source,
            path,
            Reader(),
            quantization.QuantFormat[quantization_format],
            activation_type=quantization.QuantType[activation_type],
        )
    return _share_weight_zero_points(path)


def _share_weight_zero_points(path):
    """As an exporter that removes duplicate constants would."""
    model = onnx.load(path)
    names = [
        tensor.name
        for tensor in model.graph.initializer
        if tensor.name.startswith("constant") and tensor.data_type == onnx.TensorProto.INT8
        if not tensor.dims
    ]
    assert names
    for node in model.graph.node:
        node.input[:] = [names[0] if name in names else name for name in node.input]
    return synthetic.save_model(model, path)
