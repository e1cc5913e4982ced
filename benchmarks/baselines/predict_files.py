"""Command-line program that classifies image files with a baseline.

Usage: python -m benchmarks.baselines.predict_files BASELINE MODEL_FILE IMAGE...
"""

import sys

import numpy as np
from PIL import Image

from benchmarks.baselines import pipeline
from benchmarks.baselines.onnx_runtime import create_onnx_runtime_engine
from benchmarks.baselines.openvino import create_openvino_engine
from benchmarks.baselines.preprocessing import MEAN, STD, THREAD_COUNT
from benchmarks.baselines.pytorch import load_torch_network


def load_image(path):
    """Reproduce the torchvision transforms with Pillow, to avoid their import time."""
    with Image.open(path) as image:
        width, height = (256 * size // min(image.size) for size in image.size)
        resized = np.asarray(
            image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        )
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    pixel_values = resized[top : top + 224, left : left + 224] / np.float32(255)
    return ((pixel_values - np.float32(MEAN)) / np.float32(STD)).transpose(2, 0, 1).copy()


def load_batch(paths):
    return np.stack([load_image(path) for path in paths])


def create_pytorch_classifier():
    """Return a function from paths to class indices. Multiple paths use DataLoader workers."""
    import torch
    from pytorch_ood.detector import EnergyBased

    network, detector = load_torch_network("resnet18"), EnergyBased(None)

    @torch.inference_mode()
    def classify_files(paths):
        worker_count = THREAD_COUNT if len(paths) > 1 else 0
        class_indices = []
        loader = torch.utils.data.DataLoader(
            paths, 8, num_workers=worker_count, collate_fn=load_batch
        )
        for batch in loader:
            logits = network(torch.from_numpy(batch))
            detector.predict_logits(logits)
            class_indices += logits.argmax(1).tolist()
        return class_indices

    return classify_files


if __name__ == "__main__":
    baseline, model, *paths = sys.argv[1:]
    if baseline == "pytorch":
        print(*create_pytorch_classifier()(paths))
    else:
        engine = (create_onnx_runtime_engine if baseline == "onnx" else create_openvino_engine)(
            model
        )
        print(*(pipeline.compute_decisions(engine(load_batch([path])))[0][0] for path in paths))
