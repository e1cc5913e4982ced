"""Computes the image statistics that a trained model stores for drift detection."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lcsdk.array_types import Float32Array
from lcsdk.errors import InputError
from lcsdk.images.regions import Roi
from lcsdk.images.snapshot import load_example
from lcsdk.images.statistics import THUMBNAIL_SIZE, compute_baseline, select_baseline_items
from lcsdk.models.model import Model


def update_baseline(
    paths: Sequence[Path], roi: Roi | None, previous: Model | None
) -> Float32Array | None:
    """Return the baseline of `roi` in the images at `paths`, merged with that of `previous`."""
    load = partial(load_example, roi=roi, min_decode_size=None if roi else THUMBNAIL_SIZE)
    rows = (
        []
        if previous is None or previous.image_statistics is None
        else [*previous.image_statistics]
    )
    for path in select_baseline_items(paths):
        try:
            rows.extend(compute_baseline([load(path)]))
        except InputError:  # the training report lists it
            continue
    return np.array(select_baseline_items(rows)) if rows else None
