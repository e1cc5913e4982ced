"""The GPU backend: CUDA kernels before and after a TensorRT engine, in one graph launch."""
