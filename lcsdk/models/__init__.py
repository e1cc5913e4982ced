"""`Model` and its sources and formats: the zoo, ONNX files, bundles, labels and exports."""
