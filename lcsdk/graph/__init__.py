"""ONNX graphs: signature, import, editing and quantization."""
