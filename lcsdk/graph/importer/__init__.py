"""Converts an exported ONNX classifier to the graph that the backends run."""
