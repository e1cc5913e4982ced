"""The PyTorch baseline: the seeded networks in fp16, with the entire pipeline in a CUDA graph.

Runs in a separate process, because TensorRT may be installed for another interpreter. Prints the
scores and median latency of each network as JSON.
"""

import json
from itertools import cycle

import torch
from onnx import numpy_helper
from torch import nn
from torch.nn import functional

from lcsdk.diagnostics.synthetic_models import build_seeded_alexnet_onnx
from lcsdk.images.preprocess import RECIPES
from lcsdk.timing import time_interleaved
from tests.support import camera_frames
from tests.support.seeded_resnet import generate_resnet18_weights


def build_resnet18():
    from torchvision import models

    network = models.resnet18()
    network.load_state_dict(
        {k: torch.from_numpy(v) for k, v in generate_resnet18_weights().items()}
    )
    return network


def build_alexnet():
    """Build the Caffe variant of AlexNet, with the seeded weights."""
    relu, norm, pool = nn.ReLU(True), nn.LocalResponseNorm(5), nn.MaxPool2d(3, 2)
    network = nn.Sequential(
        *(nn.Conv2d(3, 96, 11, 4), relu, norm, pool),
        *(nn.Conv2d(96, 256, 5, padding=2, groups=2), relu, norm, pool),
        *(nn.Conv2d(256, 384, 3, padding=1), relu),
        *(nn.Conv2d(384, 384, 3, padding=1, groups=2), relu),
        *(nn.Conv2d(384, 256, 3, padding=1, groups=2), relu, nn.MaxPool2d(3, 2, ceil_mode=True)),
        *(nn.Flatten(), nn.Linear(9216, 4096), relu, nn.Linear(4096, 4096), relu),
        nn.Linear(4096, 1000),
    )
    graph = build_seeded_alexnet_onnx().graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    names = [n for node in graph.node if node.op_type in ("Conv", "Gemm") for n in node.input[1:]]
    for parameter, name in zip(network.parameters(), names, strict=True):
        parameter.data = torch.tensor(numpy_helper.to_array(tensors[name]))
    return network


def create_preprocessor(recipe):
    mean, std = (torch.tensor(values).cuda().view(3, 1, 1) for values in (recipe.mean, recipe.std))
    gain, offset = recipe.scale / std, -mean / std

    def preprocess_frame(frame):
        height, width = camera_frames.get_resized_size(recipe, frame.shape)
        image = frame[None].permute(0, 3, 1, 2).float()
        image = functional.interpolate(image, (height, width), mode="bilinear", antialias=True)
        top, left = round((height - 224) / 2), round((width - 224) / 2)
        image = image[..., top : top + 224, left : left + 224]
        return torch.addcmul(offset, image.flip(1) if recipe.order == "rgb" else image, gain)

    return preprocess_frame


@torch.inference_mode()
def measure_pipeline(network, recipe, frames):
    network = network.eval().half().cuda().to(memory_format=torch.channels_last)
    preprocess, uploaded = create_preprocessor(recipe), torch.from_numpy(frames[0]).cuda()
    staged, results = uploaded.cpu().pin_memory(), torch.empty(2).pin_memory()

    def enqueue_pipeline():
        logits = network(preprocess(uploaded).half())[0].float()
        results.copy_(torch.stack([logits.argmax(), torch.logsumexp(logits, 0)]), non_blocking=True)

    graph = torch.cuda.CUDAGraph()
    for _ in range(3):
        enqueue_pipeline()
    with torch.cuda.graph(graph):
        enqueue_pipeline()

    def classify_frame(frame, use_staging=False):
        tensor = torch.from_numpy(frame)
        uploaded.copy_(staged.copy_(tensor) if use_staging else tensor, non_blocking=True)
        graph.replay()
        torch.cuda.current_stream().synchronize()
        return results.tolist()

    inputs = cycle(frames)
    calls = {
        "pageable": lambda: classify_frame(next(inputs)),
        "pinned": lambda: classify_frame(next(inputs), use_staging=True),
    }
    seconds = min(timing.median for timing in time_interleaved(calls, 0.5).values())
    return {"scores": [classify_frame(frame)[1] for frame in frames], "seconds": seconds}


def main():
    torch.backends.cudnn.benchmark = True
    frames = camera_frames.create_distinct_frames("1080p", camera_frames.GPU_FRAME_COUNT)
    networks = {"resnet18": (build_resnet18, "imagenet"), "alexnet": (build_alexnet, "caffe")}
    measurements = {
        name: measure_pipeline(create_network(), RECIPES[recipe], frames)
        for name, (create_network, recipe) in networks.items()
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    main()
