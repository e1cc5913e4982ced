"""Blank-frame detection rates on simulated covered lenses and on real images and video."""

import io
from itertools import islice, product

import av
import numpy as np
from PIL import Image

import lcsdk
from benchmarks.table import Table
from lcsdk import _native
from lcsdk.images.dataset import find_images
from lcsdk.images.decoding import load_frame
from tests.support import data
from tests.support.synthetic import create_covered_frame

INPUT_SIZES = 30, 96, 224
OVERLAYS = "none", "timestamp", "two lines", "center", "vertical", "light leak"
TRANSFORMS = {
    "unchanged": lambda frame: frame,
    "1/4 of the brightness": lambda frame: frame // 4,
    "1/8 of the brightness": lambda frame: frame // 8,
    "1/4 of the contrast": lambda frame: frame // 4 + 120,
}


def count_blank_frames(frames, size):
    """Format the number of blank `frames`, and the number by standard deviation alone."""
    recipe = lcsdk.Preprocess(size, scale=1).to_native("nchw", "float32")
    tensor, blank_count, uniform_count = np.empty((3, size, size), np.float32), 0, 0
    for frame in frames:
        contrast = _native.preprocess(*load_frame(frame, "rgb"), recipe, tensor, 1)
        blank_count += contrast < _native.MIN_CONTRAST
        uniform_count += tensor.var(axis=(1, 2)).mean() < _native.MIN_CONTRAST**2
    return f"{blank_count} ({uniform_count})"


def compress_frame(frame, quality):
    Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def read_images(directory):
    return [
        np.asarray(Image.open(p).convert("RGB")) for p in find_images(data.require_data(directory))
    ]


def read_video(name):
    with av.open(data.require_data(f"data/video/{name}")) as container:
        frames = islice(container.decode(video=0), 0, None, 10)
        return [frame.to_ndarray(format="rgb24") for frame in frames]


def main():
    columns = (f"at {size} pixels" for size in INPUT_SIZES)
    table = Table("Blank frames (by standard deviation alone)", "frames", "count", *columns)
    for overlay in OVERLAYS:
        frames = [
            compress_frame(create_covered_frame(overlay, seed, noise), quality)
            for seed, (noise, quality) in enumerate(product((0, 3, 8), (50, 75, 95)))
        ]
        counts = (count_blank_frames(frames, size) for size in INPUT_SIZES)
        table.print_row(f"covered, {overlay}", str(len(frames)), *counts)
    scenes = {name: read_images(f"data/{name}") for name in ("imagenet/known", "grocery/test")}
    scenes |= {name: read_video(name) for name in ("bottle-detection.mp4", "cockatoo.mp4")}
    for (name, frames), (transform_name, transform) in product(scenes.items(), TRANSFORMS.items()):
        counts = (count_blank_frames(map(transform, frames), size) for size in INPUT_SIZES)
        table.print_row(f"{name}, {transform_name}", str(len(frames)), *counts)


if __name__ == "__main__":
    main()
