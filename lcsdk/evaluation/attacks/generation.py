"""Generates the paper's fooling images, from noise, and adversarial images, from known images."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lcsdk.errors import InputError, SettingError
from lcsdk.evaluation.samples import Samples
from lcsdk.recognizer import Recognizer
from lcsdk.storage.filesystem import StrPath, replace_atomically
from lcsdk.terminal import show_progress

if TYPE_CHECKING:
    from lcsdk.evaluation.attacks.optimizer import AttackOptimizer

# Gray levels per step: noise may change freely, but an adversarial image must look unchanged.
_FOOLING_STEP = 4
_ADVERSARIAL_STEP = 1
_BATCH_SIZE = 8


class AttackImage(NamedTuple):
    image: NDArray[np.uint8]
    target: int


def create_attack_optimizer(recognizer: Recognizer) -> "AttackOptimizer":
    if len(recognizer.labels) < 2:
        raise InputError("fooling and adversarial images need a model of two classes or more")
    try:
        from lcsdk.evaluation.attacks.optimizer import AttackOptimizer
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise SettingError(
            "fooling and adversarial images need gradients, and so PyTorch: pip install torch"
        ) from error
    return AttackOptimizer(recognizer)


def generate_fooling_images(
    optimizer: "AttackOptimizer", class_count: int, image_count: int, random: np.random.Generator
) -> list[AttackImage]:
    """Distribute targets evenly over the classes. Images that do not converge are omitted."""
    targets = np.resize(random.permutation(class_count), image_count).tolist()
    return _generate_attack_images(
        optimizer, lambda _: optimizer.generate_noise(random), targets, _FOOLING_STEP, "fooling"
    )


def generate_adversarial_images(
    optimizer: "AttackOptimizer",
    class_count: int,
    samples: Samples,
    image_count: int,
    random: np.random.Generator,
) -> list[AttackImage]:
    """Each target differs from the true class and, if a third class exists, from the prediction."""
    rows = np.resize(random.permutation(len(samples)), image_count)
    targets = []
    for logits, truth in zip(samples.outputs.logits[rows], samples.truth[rows], strict=True):
        candidates = np.setdiff1d(np.arange(class_count), [truth, logits.argmax()])
        targets.append(int(random.choice(candidates) if len(candidates) else logits.argmax()))
    paths = samples.paths[rows]
    return _generate_attack_images(
        optimizer,
        lambda index: optimizer.load_resized_image(paths[index]),
        targets,
        _ADVERSARIAL_STEP,
        "adversarial",
    )


def save_attack_images(attack_images: Sequence[AttackImage], output_directory: StrPath) -> None:
    """Write PNG files, in one subdirectory per target class index."""
    for index, (image, target) in enumerate(attack_images):
        with replace_atomically(
            Path(output_directory, str(target), f"{index:05}.png")
        ) as temporary_path:
            Image.fromarray(image[..., 0] if image.shape[2] == 1 else image).save(temporary_path)


def _generate_attack_images(
    optimizer: "AttackOptimizer",
    create_initial_image: Callable[[int], NDArray[np.uint8]],
    targets: list[int],
    step: float,
    description: str,
) -> list[AttackImage]:
    attack_images = []
    for start_index in show_progress(range(len(targets)), len(targets), description):
        if start_index % _BATCH_SIZE == 0:
            batch_targets = targets[start_index : start_index + _BATCH_SIZE]
            initial_images = [
                create_initial_image(start_index + index) for index in range(len(batch_targets))
            ]
            for image, target in zip(
                optimizer.optimize_images(initial_images, batch_targets, step),
                batch_targets,
                strict=True,
            ):
                attack_images += [] if image is None else [AttackImage(image, target)]
    return attack_images
