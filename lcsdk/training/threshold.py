"""Fits the head on a training set, and sets its threshold from the held-out scores."""

from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float32Array
from lcsdk.models.training_set import BACKGROUND, UNKNOWN, EmbeddedImages
from lcsdk.scoring.threshold import find_threshold, get_min_sample_count
from lcsdk.training.cross_validation import cross_validate
from lcsdk.training.head import HeadWeights, Samples

# How far the background's own threshold lies from the classes' towards its lower scores.
_BACKGROUND_MARGIN, _BACKGROUND_QUANTILE = 0.3, 0.1


class CalibratedHead(NamedTuple):
    """A head with a logit for each class, and then one for the background if it has images."""

    weights: HeadWeights
    threshold: float
    held_out_logits: Float32Array
    scene_counts: list[int]
    """For each class."""


def fit_calibrated_head(
    images: EmbeddedImages, false_reject: float, confidence: float
) -> CalibratedHead:
    """Return the head for `images`. `false_reject` and `confidence` are `find_threshold`'s."""
    class_count = int(images.targets.max()) + 1
    is_background = images.targets == BACKGROUND
    targets = np.where(is_background, class_count, images.targets)
    weights, logits, counts = cross_validate(Samples(images.embeddings.astype(np.float32), targets))
    scene_counts = [counts[index] for index in range(class_count)]

    scores = logits[images.targets > UNKNOWN, :class_count].max(axis=1)
    # With too few scenes for the confidence, the lowest score is the best estimate.
    min_count = get_min_sample_count(false_reject, confidence)
    threshold = float(scores.min())
    if sum(scene_counts) >= min_count:
        threshold = find_threshold(scores, false_reject, confidence, scene_count=sum(scene_counts))

    if is_background.any():
        # An empty scene varies less than a class, and a small object changes a detailed scene
        # little, so the classes' threshold would call that object background.
        lower_score = float(np.quantile(logits[is_background, -1], _BACKGROUND_QUANTILE))
        weights.bias[-1] = -_BACKGROUND_MARGIN * max(0.0, lower_score - threshold)
        logits += weights.bias
    return CalibratedHead(weights, threshold, logits, scene_counts)
