import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import synthetic


def save_image(path, color, seed):
    """Save an image with a seeded brightness, so that scores vary."""
    frame = synthetic.create_frame(color, seed=seed) * np.random.default_rng(seed).uniform(0.8, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(frame[..., ::-1].astype(np.uint8)).save(path)


@pytest.fixture(scope="session")
def dataset_template_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("dataset")
    for n in range(48):
        save_image(root / "known" / str(n % 3) / f"{n}.png", synthetic.COLORS[n % 3], n)
        save_image(root / "unknown" / f"{n}.png", "gray", 100 + n)
    save_image(root / "known/0/looks gray.png", "gray", 200)
    save_image(root / "unknown/looks red.png", "red", 201)
    return root


@pytest.fixture
def dataset_directories(dataset_template_directory, tmp_path):
    """49 known and 49 unknown images; the color classifier makes one error in each group."""
    root = shutil.copytree(dataset_template_directory, tmp_path / "images")
    return root / "known", root / "unknown"
