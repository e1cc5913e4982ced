"""The CPU backend: vector kernels before and after ONNX Runtime."""
