"""Camera frames of common sizes, generated from the bundled sample images."""

import numpy as np
from PIL import Image

from lcsdk.diagnostics.synthetic_models import generate_sample_crops
from lcsdk.images.samples import SAMPLES

SIZES = {
    "QVGA": (320, 240),
    "VGA": (640, 480),
    "720p": (1280, 720),
    "1280 x 960": (1280, 960),
    "1080p": (1920, 1080),
    "4K": (3840, 2160),
}
GPU_FRAME_COUNT = 8


def get_resized_size(recipe, frame_shape):
    """Return the height and width before the crop to 224 x 224."""
    sizes = frame_shape[:2]
    return [256 * size // min(sizes) for size in sizes] if recipe.fit == "crop" else [224, 224]


def create_rgb_image(size, name="coffee", seed=0):
    """Return an RGB array with sensor noise, so that its coding cost is realistic."""
    with Image.open(SAMPLES / f"{name}.jpg") as image:
        enlarged = np.asarray(image.convert("RGB").resize(size, Image.Resampling.BICUBIC))
    noise = np.random.default_rng(seed).integers(-5, 6, (*enlarged.shape[:2], 1), np.int16)
    return (enlarged + noise).clip(0, 255).astype(np.uint8)


def create_camera_frame(size_name):
    return np.ascontiguousarray(create_rgb_image(SIZES[size_name])[..., ::-1])


def create_distinct_frames(size_name, count):
    """Return distinct BGR frames, so that no implementation runs from a warm cache only."""
    frames = []
    for view in generate_sample_crops(count, seed=7):
        left, top, right, bottom = view.box
        image = Image.fromarray(view.array[top:bottom, left:right]).convert("RGB")
        frames.append(np.array(image.resize(SIZES[size_name]))[..., ::-1].copy())
    return frames
