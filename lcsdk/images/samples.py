"""The bundled sample images, and generated ones."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SAMPLES = Path(__file__).parents[1] / "data" / "samples"


def generate_synthetic_images(count: int, size: int) -> NDArray[np.uint8]:
    """Return multi-octave RGB noise, which activates a network much as natural images do."""
    random = np.random.default_rng(0)

    def generate_octave(cell_count: int) -> NDArray[np.float32]:
        noise = random.normal(size=(cell_count, cell_count, 1)) + 0.6 * random.normal(
            size=(cell_count, cell_count, 3)
        )
        image = Image.fromarray((128 + 32 * noise).clip(0, 255).astype(np.uint8))
        return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC), np.float32) - 128

    octave_sums = [sum(generate_octave(2**n) * 0.8**n for n in range(1, 7)) for _ in range(count)]
    images: NDArray[np.uint8] = (118 + 1.5 * np.array(octave_sums)).clip(0, 255).astype(np.uint8)
    return images
