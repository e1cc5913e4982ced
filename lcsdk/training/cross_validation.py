"""Scores each image with a head that has seen neither it nor the images most like it."""

from typing import NamedTuple

import numpy as np

from lcsdk.array_types import Float32Array, Int64Array
from lcsdk.models.training_set import UNKNOWN
from lcsdk.training.clustering import build_dendrogram, compute_means
from lcsdk.training.head import HeadWeights, Samples, fit_head, normalize_rows

FOLD_COUNT = 5
NEVER_HELD_OUT = -1
# Bounds the cost of the kernel term, in the fit and for each frame. Each class gets an equal
# part, but at least one landmark for each fold. Unknown examples have a limit of their own.
_MAX_LANDMARK_COUNT = 1024
# The squared distance within which two embeddings show one scene. Separate photographs of one
# product are nearly always more than twice as far apart.
_SCENE_DISTANCE = 0.03


class CrossValidation(NamedTuple):
    """The head fitted on all samples, and what the folds measured."""

    head: HeadWeights
    logits: Float32Array
    """Each sample's logits from the fold that held it out, or from `head` if none could."""
    scene_counts: dict[int, int]
    """The number of distinct scenes, by target."""


def cross_validate(samples: Samples) -> CrossValidation:
    """Fit a head on `samples`, and once more without each of `FOLD_COUNT` clusters of each class.

    Users' images come in bursts. A random fold shares its scenes with the other folds, so its
    scores are too high, and a threshold set on them rejects too many new images.
    """
    folds, groups, scene_counts = _assign_folds(samples)
    first_rows = np.unique(groups, return_index=True)[1]
    landmark_embeddings = normalize_rows(compute_means(samples.embeddings, groups))
    landmarks = Samples(landmark_embeddings, samples.targets[first_rows])
    head = fit_head(samples, landmarks)
    logits = np.empty((len(folds), len(head.bias)), np.float32)
    for fold in np.unique(folds):
        fold_head = head
        if fold != NEVER_HELD_OUT:
            fold_landmarks = landmarks.select_rows(folds[first_rows] != fold)
            fold_head = fit_head(samples.select_rows(folds != fold), fold_landmarks)
        logits[folds == fold] = fold_head.compute_logits(samples.embeddings[folds == fold])
    return CrossValidation(head, logits, scene_counts)


def _assign_folds(samples: Samples) -> tuple[Int64Array, Int64Array, dict[int, int]]:
    """Return each sample's fold and landmark, and the scene counts. No landmark spans two folds."""
    folds, groups = np.empty_like(samples.targets), np.empty_like(samples.targets)
    scene_counts = {}
    per_class = max(FOLD_COUNT, _MAX_LANDMARK_COUNT // (int(samples.targets.max()) + 1))
    for position, target in enumerate(np.unique(samples.targets).tolist()):
        rows = np.flatnonzero(samples.targets == target)
        dendrogram = build_dendrogram(samples.embeddings[rows])
        scene_counts[target] = dendrogram.count_clusters(_SCENE_DISTANCE)
        clusters = dendrogram.cut(max(2, min(FOLD_COUNT, scene_counts[target])))
        # The offset spreads the classes' first clusters, which tend to be large, over the folds.
        folds[rows] = (clusters + target) % FOLD_COUNT if clusters.any() else NEVER_HELD_OUT
        landmark_count = _MAX_LANDMARK_COUNT if target == UNKNOWN else per_class
        groups[rows] = position * len(folds) + dendrogram.cut(landmark_count)
    return folds, groups, scene_counts
