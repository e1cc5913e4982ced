"""Optimizes images by gradient ascent until a classifier assigns them to a target class."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lcsdk import _native
from lcsdk.evaluation.attacks.torch_graph import TorchGraph
from lcsdk.images.decoding import ImageLike, load_frame
from lcsdk.images.regions import select_whole_frame
from lcsdk.recognizer import Recognizer
from lcsdk.scoring.decision import cognizance

ImageArray = NDArray[np.uint8]
"""(height, width, 3) in RGB, or (height, width, 1) for a grayscale model."""

CONFIDENCE = 0.9
MAX_STEPS = 300

_TARGET_LOG_ODDS = math.log(CONFIDENCE / (1 - CONFIDENCE))
_OVERSHOOT = 0.4
_MOMENTUM = 0.7
# The step size doubles after this many steps without convergence.
_STEP_DOUBLING_INTERVAL = 40


class AttackOptimizer:
    """Generates images at the recipe's resize size, so that a saved image is not resampled."""

    def __init__(self, recognizer: Recognizer) -> None:
        self._recognizer = recognizer
        self._network = TorchGraph(recognizer.model)
        self._signature = signature = recognizer.model.graph.signature
        self._recipe = recipe = recognizer.model.require_preprocess()
        self.pixels = "rgb" if signature.channels == 3 else "gray"
        input_size = signature.height, signature.width
        height, width = (int(size / recipe.crop_fraction + 1e-6) for size in input_size)
        self._shape = height, width, signature.channels
        top, left = round((height - input_size[0]) / 2), round((width - input_size[1]) / 2)
        self._crop_slices = (
            slice(None),
            slice(top, top + input_size[0]),
            slice(left, left + input_size[1]),
        )

    def generate_noise(self, random: np.random.Generator) -> ImageArray:
        return random.integers(0, 256, self._shape, np.uint8)

    def load_resized_image(self, image: ImageLike) -> ImageArray:
        resize_recipe = replace(
            self._recipe, size=self._shape[:2], crop_fraction=1, order=self.pixels
        )
        recipe = replace(resize_recipe, scale=1, mean=0, std=1).to_native("nhwc", "uint8")
        pixel_array = np.empty(self._shape, np.uint8)
        frame, roi = load_frame(image), self._recognizer.model.roi
        _native.preprocess(*(roi.crop_frame(frame) if roi else frame), recipe, pixel_array, 1)
        return pixel_array

    def optimize_images(
        self, initial_images: Sequence[ImageArray], targets: Sequence[int], step: float
    ) -> list[ImageArray | None]:
        """Change each image by up to `step` gray levels per iteration.

        An image has converged when the recognizer gives its 8-bit pixels a softmax of `CONFIDENCE`
        on its target. The result is None for an image that does not converge in `MAX_STEPS`.
        """
        images = np.stack(initial_images)
        pixel_values = torch.from_numpy(images[self._crop_slices]).float()
        velocity, target_tensor = torch.zeros_like(pixel_values), torch.tensor(targets)
        results: list[ImageArray | None] = [None] * len(initial_images)
        active = list(range(len(initial_images)))
        for iteration in range(MAX_STEPS):
            rounded = pixel_values[active].round().requires_grad_()
            margins = _compute_log_odds(
                self._network(self._normalize_input(rounded)), target_tensor[active]
            )
            # The engine may run at another precision, so it confirms convergence.
            for row in (margins >= _TARGET_LOG_ODDS).nonzero()[:, 0].tolist():
                index = active[row]
                images[self._crop_slices][index] = rounded[row].detach().numpy()
                if self._has_converged(images[index], targets[index]):
                    results[index] = images[index]
            if all(pixel_array is not None for pixel_array in results):
                break
            (gradient,) = torch.autograd.grad(margins.sum(), rounded)
            velocity[active] = _MOMENTUM * velocity[active] + _normalize_rms(gradient.nan_to_num())
            direction = _normalize_rms(velocity[active])
            # Stop just past the target: a much higher softmax would also raise the scores.
            margin_gain = (_TARGET_LOG_ODDS - margins.detach()).clamp(min=0) + _OVERSHOOT
            required_step = margin_gain / (gradient * direction).sum((1, 2, 3)).clamp(min=1e-20)
            step_sizes = required_step.nan_to_num().clamp(max=step) * 2 ** min(
                iteration // _STEP_DOUBLING_INTERVAL, 3
            )
            pixel_values[active] = (
                pixel_values[active] + step_sizes.view(-1, 1, 1, 1) * direction
            ).clamp(0, 255)
            active = [index for index in active if results[index] is None]
        return results

    def _normalize_input(self, pixel_values: Tensor) -> Tensor:
        recipe, channels = self._recipe, self._signature.channels
        mean, std = (torch.tensor(part)[:channels] for part in (recipe.mean, recipe.std))
        values = (
            (pixel_values.flip(3) if recipe.order == "bgr" else pixel_values) * recipe.scale - mean
        ) / std
        return values.permute(0, 3, 1, 2) if self._signature.layout == "nchw" else values

    def _has_converged(self, pixel_array: ImageArray, target: int) -> bool:
        logits = self._recognizer.logits([select_whole_frame(load_frame(pixel_array, self.pixels))])
        return bool(logits.argmax() == target and cognizance(logits, "softmax")[0] >= CONFIDENCE)


def _compute_log_odds(logits: Tensor, targets: Tensor) -> Tensor:
    """log(p / (1 - p)) of the targets, whose gradient does not vanish as p nears 0 or 1."""
    others = logits.scatter(1, targets[:, None], -torch.inf).logsumexp(1)
    return logits.gather(1, targets[:, None])[:, 0] - others


def _normalize_rms(gradients: Tensor) -> Tensor:
    """Scale each image's gradient to a root mean square of 1."""
    return gradients / gradients.square().mean((1, 2, 3), keepdim=True).sqrt().clamp(min=1e-20)
