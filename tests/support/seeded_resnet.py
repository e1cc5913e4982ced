"""ResNet-18 with seeded weights. Valid for latency and parity tests, not for accuracy."""

from dataclasses import replace

import numpy as np

from lcsdk.array_types import Float32Array
from lcsdk.graph.importer.preparation import prepare_graph
from lcsdk.graph.resnet import build_resnet
from lcsdk.models import zoo
from lcsdk.models.model import Calibration, Model


def generate_resnet18_weights() -> dict[str, Float32Array]:
    """Return a state dict with the parameter names of torchvision."""
    random, weights = np.random.default_rng(0), {}

    def add_layer(
        conv: str, norm: str, in_channels: int, out_channels: int, kernel_size: int, gain: float = 1
    ) -> None:
        kernel = random.standard_normal(
            (out_channels, in_channels, kernel_size, kernel_size), np.float32
        )
        weights[f"{conv}.weight"] = kernel * np.float32(np.sqrt(2 / kernel[0].size))
        for suffix, value in ("weight", gain), ("bias", 0), ("running_mean", 0), ("running_var", 1):
            weights[f"{norm}.{suffix}"] = np.full(out_channels, value, np.float32)

    add_layer("conv1", "bn1", 3, 64, 7)
    in_channels = 64
    for layer, out_channels in enumerate((64, 128, 256, 512), 1):
        for block in f"layer{layer}.0", f"layer{layer}.1":
            add_layer(f"{block}.conv1", f"{block}.bn1", in_channels, out_channels, 3)
            # A low branch gain keeps the activation scale constant over eight residual sums.
            add_layer(f"{block}.conv2", f"{block}.bn2", out_channels, out_channels, 3, gain=0.3)
            if in_channels != out_channels:
                add_layer(
                    f"{block}.downsample.0", f"{block}.downsample.1", in_channels, out_channels, 1
                )
            in_channels = out_channels
    weights["fc.weight"] = random.standard_normal((1000, in_channels), np.float32) / np.float32(20)
    weights["fc.bias"] = np.zeros(1000, np.float32)
    return weights


def build_seeded_resnet18() -> Model:
    """Return the zoo resnet18 with seeded weights, score 'exp' and an arbitrary threshold."""
    model = zoo.create_zoo_model(
        "resnet18", prepare_graph(build_resnet(generate_resnet18_weights()))
    )
    calibrations = {"fp32": Calibration("exp", {"exp": 9.0})}
    return replace(model, name="resnet18 (seeded weights)", calibrations=calibrations, ranges={})
