"""Inference on the CPU and on TensorRT, and the selection between them."""
