"""Images with their model outputs. Inference runs once; every experiment reads these arrays."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lcsdk.array_types import BoolArray, Int64Array
from lcsdk.backends.base import Outputs
from lcsdk.errors import InputError
from lcsdk.evaluation.metrics import UNKNOWN
from lcsdk.images.dataset import DirectoryListing
from lcsdk.images.decoding import ImageLike, load_frame
from lcsdk.images.regions import select_whole_frame
from lcsdk.recognizer import Recognizer
from lcsdk.storage.filesystem import StrPath
from lcsdk.terminal import show_progress

GROUPS = ("known", "unknown", "fooling", "adversarial")


@dataclass(frozen=True, eq=False)
class Samples:
    group: NDArray[np.str_]
    paths: NDArray[np.object_]
    """None for a generated image."""
    truth: Int64Array
    """Class indices; -1 except for the known images of a labeled directory."""
    outputs: Outputs

    def __len__(self) -> int:
        return len(self.truth)

    def __getitem__(self, rows: NDArray[Any]) -> "Samples":
        return Samples(
            self.group[rows], self.paths[rows], self.truth[rows], self.outputs.select_rows(rows)
        )

    def __add__(self, other: "Samples") -> "Samples":
        return Samples(
            np.concatenate([self.group, other.group]),
            np.concatenate([self.paths, other.paths]),
            np.concatenate([self.truth, other.truth]),
            Outputs.concatenate([self.outputs, other.outputs]),
        )

    def get_group_mask(self, *groups: str) -> BoolArray:
        return np.isin(self.group, groups)

    @property
    def is_labeled(self) -> bool:
        return bool((self.truth != UNKNOWN).any())

    @property
    def correct(self) -> BoolArray:
        """The mask of known images that the plain classifier classifies correctly."""
        correct: BoolArray = self.outputs.logits.argmax(axis=1) == self.truth
        return correct

    def compute_digests(self) -> NDArray[np.str_]:
        """Return each file's SHA-256, to detect duplicates."""
        return np.array([hashlib.sha256(p.read_bytes()).hexdigest() for p in self.paths], str)


def evaluate_directory(
    recognizer: Recognizer, directory: StrPath, listing: DirectoryListing, group: str
) -> tuple[Samples, dict[Path, str]]:
    """Return the samples that have finite outputs, and an error message for each other path."""
    outputs, failures = recognizer.compute_outputs(
        show_progress(listing.paths, len(listing.paths), group)
    )
    valid_indices = [index for index in range(len(listing.paths)) if index not in failures]
    errors = listing.failures | {
        listing.paths[index]: str(error) for index, error in failures.items()
    }
    truth = listing.classes if group == "known" else None
    samples = Samples(
        np.full(len(valid_indices), group),
        np.array([listing.paths[index] for index in valid_indices], object),
        np.array([UNKNOWN if truth is None else truth[index] for index in valid_indices], np.int64),
        outputs,
    )
    is_finite = outputs.finite_mask
    errors |= {
        path: f"the model gave non-finite logits for {path}" for path in samples.paths[~is_finite]
    }
    if not is_finite.any():
        raise InputError(f"no image in {directory} could be classified: {[*errors.values()][-1]}")
    return samples[np.flatnonzero(is_finite)], errors


def evaluate_images(
    recognizer: Recognizer, images: Sequence[ImageLike], pixels: str, group: str
) -> Samples:
    frames = [select_whole_frame(load_frame(image, pixels)) for image in images]
    outputs, _ = recognizer.compute_outputs(frames)
    image_count = len(images)
    return Samples(
        np.full(image_count, group),
        np.full(image_count, None),
        np.full(image_count, UNKNOWN),
        outputs,
    )


def split_for_fitting(known: Samples, random: np.random.Generator) -> tuple[Samples, Samples]:
    """Return half of each class for fitting, and the remainder for testing."""
    is_fit_sample = np.zeros(len(known), bool)
    for index in np.unique(known.truth):
        rows = np.flatnonzero(known.truth == index)
        is_fit_sample[random.permutation(rows)[: len(rows) // 2]] = True
    return known[is_fit_sample], known[~is_fit_sample]
