"""What a trained model keeps of its images, so that it can be updated without them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk.array_types import Float32Array, Int64Array
from lcsdk.storage.archive import ArchiveReader, ArchiveWriter

UNKNOWN, BACKGROUND = -1, -2
"""The targets of images that belong to no class."""
DIGEST_BYTES = 16


class EmbeddedImages(NamedTuple):
    """A row for each image. It holds no pixels."""

    names: NDArray[np.object_]
    """Each file's path below the directory that it was read from, with that directory's name."""
    targets: Int64Array
    """A class index, `UNKNOWN` or `BACKGROUND`."""
    embeddings: NDArray[np.float16]
    contrasts: Float32Array
    digests: NDArray[np.uint8]
    """(N, `DIGEST_BYTES`), of the decoded pixels."""

    @classmethod
    def concatenate(cls, parts: Sequence["EmbeddedImages"]) -> "EmbeddedImages":
        """Return the rows of all `parts`, in order."""
        return cls(*(np.concatenate(column) for column in zip(*parts, strict=True)))

    def select_rows(self, rows: NDArray[Any]) -> "EmbeddedImages":
        """Return the images at `rows`, which are indices or a mask."""
        return EmbeddedImages(*(column[rows] for column in self))


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The images of a trained model, and the settings that an update inherits."""

    backbone_name: str
    images: EmbeddedImages
    false_reject: float
    confidence: float
    removed_labels: tuple[str, ...] = ()
    """The classes that updates have removed since the model was loaded. A bundle omits them."""


def write_training_set(writer: ArchiveWriter, training: TrainingSet) -> dict[str, Any]:
    """Add `training` to `writer`. Return the manifest entry that `read_training_set` needs."""
    images = training.images
    writer.add_member("training/names.json", json.dumps(images.names.tolist()).encode())
    writer.add_array("training/targets", images.targets, "<i4")
    writer.add_array("training/embeddings", images.embeddings, "<f2")
    writer.add_array("training/contrasts", images.contrasts)
    writer.add_array("training/digests", images.digests, "u1")
    return {
        "backbone": training.backbone_name,
        "false_reject": training.false_reject,
        "confidence": training.confidence,
    }


def read_training_set(
    reader: ArchiveReader, entry: dict[str, Any], class_count: int, feature_count: int
) -> TrainingSet:
    """Return the training set of the manifest `entry`. `class_count` excludes the background.

    Raises `ValueError` or `ModelError` if the members do not match each other or the counts.
    """
    names = [str(name) for name in json.loads(reader.read_member("training/names.json"))]
    images = EmbeddedImages(
        np.array(names, object),
        reader.read_array("training/targets", len(names), dtype="<i4").astype(np.int64),
        reader.read_array("training/embeddings", len(names), feature_count, dtype="<f2"),
        reader.read_array("training/contrasts", len(names)),
        reader.read_array("training/digests", len(names), DIGEST_BYTES, dtype="u1"),
    )
    if set(images.targets.tolist()) - {UNKNOWN, BACKGROUND} != set(range(class_count)):
        raise ValueError(f"training/targets must hold each class index below {class_count}")
    settings = float(entry["false_reject"]), float(entry["confidence"])
    return TrainingSet(str(entry["backbone"]), images, *settings)
