"""Lets a trained model run in int8, if that reproduces its fp32 scores."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np

from lcsdk.backends.base import Settings
from lcsdk.calibration.encoder_int8 import attach_input_range, check_scores
from lcsdk.models.model import Model
from lcsdk.training.dataset import ImageFile
from lcsdk.training.embedding import Embedder
from lcsdk.training.head import HeadWeights

_MAX_IMAGE_COUNT = 32


def enable_int8(
    model: Model, head: HeadWeights, files: Sequence[ImageFile], settings: Settings
) -> tuple[Model, str | None]:
    """Return `model` with fp32's calibration for int8 too; or unchanged, and the rejection reason.

    The scores must match on the model's reference images and on some of `files`.
    """
    calibration = model.calibrations["fp32"]
    reference = calibration.reference_scores
    assert reference is not None
    samples = files[:: len(files) // _MAX_IMAGE_COUNT + 1]

    def compute_scores(backbone: Model, precision: str) -> list[np.ndarray]:
        with closing(Embedder(backbone, settings, precision)) as embedder:
            groups = [embedder.embed_arrays(reference.images)]
            groups.append(embedder.embed_files(samples)[0].embeddings)
        return [head.compute_logits(group.astype(np.float32)).max(axis=1) for group in groups]

    backbone = model.get_backbone()
    int8_groups = compute_scores(attach_input_range(backbone), "int8")
    for actual, expected in zip(int8_groups, compute_scores(backbone, "fp32"), strict=True):
        if len(actual) != len(expected):
            return model, "it gives NaN or infinity"
        if reason := check_scores(actual, expected, reference.standard_deviation):
            return model, reason
    calibrations = {**model.calibrations, "int8": calibration}
    return replace(attach_input_range(model), calibrations=calibrations), None
