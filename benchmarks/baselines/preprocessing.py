"""Optimized preprocessing baselines in torchvision and OpenCV."""

import os
from functools import cache

import numpy as np

# Do not import lcsdk here: it would add to the startup time of the baselines.
THREAD_COUNT = min(len(os.sched_getaffinity(0)), 8)
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CAFFE_MEAN = 103.939, 116.779, 123.68
_GAIN = (1 / (255 * np.array(STD, np.float32))).reshape(3, 1, 1)
_OFFSET = (-np.array(MEAN, np.float32) / np.array(STD, np.float32)).reshape(3, 1, 1)


@cache
def _create_transforms():
    import torch
    from torchvision.transforms import v2

    resize_and_crop = v2.Compose([v2.Resize(256, antialias=True), v2.CenterCrop(224)])
    return (
        torch,
        resize_and_crop,
        v2.Compose([v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]),
    )


def preprocess_with_torchvision(frame):
    """Resize in channels-last uint8, the fastest path, before swapping the channels."""
    torch, resize_and_crop, normalize = _create_transforms()
    return normalize(resize_and_crop(torch.from_numpy(frame)[None].permute(0, 3, 1, 2)).flip(1))


def resize_with_opencv(frame):
    import cv2

    min_size = min(frame.shape[:2])
    height, width = (256 * size // min_size for size in frame.shape[:2])
    top, left = round((height - 224) / 2), round((width - 224) / 2)
    resized = cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)
    return resized[top : top + 224, left : left + 224]


def preprocess_with_opencv(frame):
    return _normalize_planes(resize_with_opencv(frame).transpose(2, 0, 1))


def _normalize_planes(bgr_planes):
    planes = bgr_planes[::-1].astype(np.float32, order="C")
    planes *= _GAIN
    planes += _OFFSET
    return planes[None]


def set_torch_threads(count):
    torch = _create_transforms()[0]
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)
    return torch


def preprocess_imagenet(frame):
    """Preprocess with torchvision for a non-PyTorch engine.

    Uses one thread, because the PyTorch thread pool would spin on a core that the engine needs.
    """
    torch, resize_and_crop = set_torch_threads(1), _create_transforms()[1]
    return _normalize_planes(
        resize_and_crop(torch.from_numpy(frame)[None].permute(0, 3, 1, 2))[0].numpy()
    )


def preprocess_vit(frame):
    """The recipe of the default backbone of `lcsdk train`."""
    from torchvision.transforms.v2 import InterpolationMode, functional

    image = set_torch_threads(1).from_numpy(frame)[None].permute(0, 3, 1, 2)
    image = functional.resize(image, [248], InterpolationMode.BICUBIC, antialias=True)
    planes = functional.center_crop(image, [224]).numpy()[:, ::-1].astype(np.float32, order="C")
    planes *= np.float32(2 / 255)
    planes -= 1
    return planes


def preprocess_caffe(frame):
    from torchvision.transforms.v2.functional import resize

    image = set_torch_threads(1).from_numpy(frame)[None].permute(0, 3, 1, 2)
    planes = resize(image, [224, 224], antialias=True).numpy().astype(np.float32, order="C")
    planes -= np.float32(CAFFE_MEAN).reshape(3, 1, 1)
    return planes
