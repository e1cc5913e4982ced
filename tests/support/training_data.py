"""A synthetic backbone, and directories of images that it can tell apart."""

import zlib

import numpy as np
from PIL import Image

from tests.support import synthetic

FEATURE_COUNT = 48


def build_embedding_model(**options):
    """Return a model whose embedding is the image at 4 x 4 pixels."""

    def build(editor, image):
        cells = editor.add_node("AveragePool", image, kernel_shape=[4, 4], strides=[4, 4])
        offset = editor.add_constant(0.5, np.float32)
        return editor.add_node("Sub", editor.add_node("Flatten", cells), offset, output="embedding")

    return synthetic.build_model(build, **options)


def create_image(kind, seed, noise=30):
    """Return an RGB image of the pattern that the name `kind` seeds, with noise from `seed`."""
    kind_seed = zlib.crc32(kind.encode())
    pattern = np.random.default_rng(kind_seed).uniform(40, 215, (4, 4, 3))
    cells = pattern + np.random.default_rng([kind_seed, seed]).normal(0, noise, pattern.shape)
    return Image.fromarray(cells.clip(0, 255).astype(np.uint8).repeat(8, 0).repeat(8, 1))


def create_images(kind, count, first_seed=1000):
    return [create_image(kind, first_seed + index) for index in range(count)]


def write_images(directory, kind, count=30, first_seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    for seed in range(first_seed, first_seed + count):
        create_image(kind, seed).save(directory / f"{kind}{seed}.png")
    return directory


def write_classes(directory, *kinds, count=30, first_seed=0):
    for kind in kinds:
        write_images(directory / kind, kind, count, first_seed)
    return directory


def create_vit_weights(width=128, depth=3, patch_size=16, grid_size=4, layer_scale=False):
    """Return seeded weights under timm's names."""
    random = np.random.default_rng(0)
    shapes = {"patch_embed.proj": (width, 3, patch_size, patch_size), "norm": (width,)}
    weights = {
        "cls_token": random.normal(size=(1, 1, width)),
        "pos_embed": random.normal(size=(1, 1 + grid_size**2, width)),
        "head.weight": random.normal(size=(200, width)),
    }
    for block in (f"blocks.{index}" for index in range(depth)):
        shapes |= {f"{block}.norm1": (width,), f"{block}.norm2": (width,)}
        shapes |= {f"{block}.attn.qkv": (3 * width, width), f"{block}.attn.proj": (width, width)}
        shapes |= {f"{block}.mlp.fc1": (2 * width, width), f"{block}.mlp.fc2": (width, 2 * width)}
        if layer_scale:
            weights |= {f"{block}.ls{n}.gamma": random.normal(size=width) for n in (1, 2)}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.normal(size=shape) / np.prod(shape[1:]) ** 0.5
        weights[f"{name}.bias"] = random.normal(0, 0.1, shape[0])
    return {name: value.astype(np.float32) for name, value in weights.items()}
