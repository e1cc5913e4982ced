"""The loop that runs a model over a dataset, for calibration, evaluation and training."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from lcsdk.backends.base import Outputs
from lcsdk.errors import ImageError
from lcsdk.graph.definition import Signature
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import FrameOrError


def compute_dataset_outputs(
    run_model: Callable[[Sequence[Frame]], Outputs],
    batches: Iterable[Sequence[FrameOrError]],
    signature: Signature,
) -> tuple[Outputs, dict[int, ImageError]]:
    """Return a row for each readable image, and the error of each other image by its index."""
    shapes = (0, signature.class_count), (0, signature.feature_count), (0,)
    parts = [Outputs(*(np.empty(shape, np.float32) for shape in shapes))]
    failures: dict[int, ImageError] = {}
    image_count = 0
    for batch in batches:
        if frames := [item for item in batch if isinstance(item, Frame)]:
            parts.append(run_model(frames))
        failures |= {
            index: item
            for index, item in enumerate(batch, image_count)
            if isinstance(item, ImageError)
        }
        image_count += len(batch)
    return Outputs.concatenate(parts), failures
