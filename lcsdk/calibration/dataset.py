"""Calibration samples, which are decoded again on each pass to bound memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lcsdk import _native
from lcsdk.array_types import Float32Array
from lcsdk.backends.base import Backend, Outputs
from lcsdk.backends.dataset_outputs import compute_dataset_outputs
from lcsdk.errors import ImageError, InputError
from lcsdk.images import statistics
from lcsdk.images.dataset import read_image_directory
from lcsdk.images.decoding import ImageLike, is_path, load_frame
from lcsdk.images.frame import Frame
from lcsdk.images.prefetch import load_batches, require_image_iterable
from lcsdk.images.preprocess import Preprocess
from lcsdk.images.regions import BoxLike, Roi, crop_boxes
from lcsdk.models.class_names import format_names
from lcsdk.models.model import Model
from lcsdk.storage.filesystem import StrPath
from lcsdk.terminal import show_progress

# More would tighten the threshold by less than 0.1 percentage points of false rejects.
MAX_SAMPLE_COUNT = 10_000
_PATCH_GRID_SIZE = 8
_SIZE_SAMPLE_COUNT = 15


class CalibrationSample(NamedTuple):
    name: str
    image: ImageLike
    box: BoxLike | None = None
    label: int | None = None
    shuffle_seed: int | None = None
    """If set, the patches are permuted with this seed to give a synthetic unknown image."""

    @property
    def has_box(self) -> bool:
        return self.box is not None or (isinstance(self.image, Frame) and bool(self.image.box))


class Dataset(NamedTuple):
    samples: list[CalibrationSample]
    unreadable: list[str]
    """Why entries of the directory could not be listed."""
    unlabeled_reason: str | None = None
    """Why a directory's images have no classes."""


@dataclass
class SampleReader:
    thread_count: int
    pixels: str | None
    model: Model
    """Its ROI applies to each image that has no box."""
    notes: list[str] = field(default_factory=list)

    @property
    def input_dimension(self) -> int:
        return max(self.model.graph.signature.height, self.model.graph.signature.width)

    def collect_samples(self, source: Any, labels: Sequence[str] | None) -> Dataset:
        """List the samples of a directory, or of an iterable of images and (frame, boxes) pairs."""
        if is_path(source):
            dataset = _read_directory(source, labels)
        else:
            require_image_iterable(source)
            reuses_arrays = isinstance(source, Iterator)
            dataset = Dataset(
                [
                    sample
                    for n, item in enumerate(source)
                    for sample in self._create_samples(n, item, reuses_arrays)
                ],
                [],
            )
        if len(samples := dataset.samples) > MAX_SAMPLE_COUNT:
            self.notes.append(f"{MAX_SAMPLE_COUNT} of {len(samples)} images were drawn at random.")
            selected_indices = np.random.default_rng(0).choice(
                len(samples), MAX_SAMPLE_COUNT, replace=False
            )
            return dataset._replace(samples=[samples[n] for n in sorted(selected_indices)])
        return dataset

    def select_roi(self, samples: Sequence[CalibrationSample], box: BoxLike | None) -> None:
        """Set the model's ROI to `box` at the most common size of `samples`; None keeps it."""
        unboxed = [sample.image for sample in samples if not sample.has_box]
        roi = self.model.roi if unboxed else None
        if box is not None and unboxed:
            frames = {}
            size_counts: Counter[tuple[int, int]] = Counter()
            for index in np.random.default_rng(0).permutation(len(unboxed)):
                with suppress(ImageError):  # it is reported when all images are read
                    frame = load_frame(unboxed[index], self.pixels)
                    frames[frame.size] = frame
                    size_counts[frame.size] += 1
                if size_counts.total() == _SIZE_SAMPLE_COUNT:
                    break
            for size, _ in size_counts.most_common(1):
                roi = Roi.from_frame(frames[size], box)
        if roi is not None and roi.box == (0, 0, *roi.frame_size):
            roi = None
        self.model = replace(self.model, roi=roi)

    def _create_samples(
        self, index: int, item: Any, reuses_arrays: bool
    ) -> list[CalibrationSample]:
        has_boxes = isinstance(item, tuple) and not isinstance(item, Frame) and len(item) == 2
        if has_boxes and str(self.pixels).startswith("nv12"):  # it may be (luma, chroma)
            has_boxes = not str(getattr(item[1], "dtype", "")).endswith("uint8")
        boxes: Any
        image, boxes = item if has_boxes else (item, [None])
        if has_boxes:
            boxes = boxes.tolist() if hasattr(boxes, "tolist") else list(boxes)
            boxes = [boxes] if boxes and np.ndim(boxes[0]) == 0 else boxes
        name = str(image) if is_path(image) else f"image {index}"
        if isinstance(image, tuple | list) and not isinstance(image, Frame):
            image = Frame.wrap_array(image, self.pixels)
        if isinstance(image, np.ndarray | Frame) and reuses_arrays:
            image = image.copy()  # a generator may fill the same array again
        return [
            CalibrationSample(f"{name}, box {n}" if has_boxes else name, image, box)
            for n, box in enumerate(boxes)
        ]

    def load_frames(
        self, samples: Sequence[CalibrationSample], description: str
    ) -> Iterator[list[Frame | ImageError]]:
        return load_batches(
            show_progress(samples, len(samples), description),
            self._load_sample,
            self.thread_count,
            lambda _: True,
        )

    def load_valid_frames(
        self, samples: Sequence[CalibrationSample], description: str
    ) -> Iterator[list[Frame]]:
        """As `load_frames`, but raise any `ImageError`. For samples that passed filtering."""
        for batch in self.load_frames(samples, description):
            for loaded in batch:
                if isinstance(loaded, ImageError):
                    raise loaded
            yield [loaded for loaded in batch if isinstance(loaded, Frame)]

    def compute_outputs(
        self, backend: Backend, samples: Sequence[CalibrationSample], description: str
    ) -> Outputs:
        """Run `backend` on `samples`. Raise on an unreadable image or a non-finite output."""
        batches, signature = self.load_frames(samples, description), self.model.graph.signature
        outputs, failures = compute_dataset_outputs(backend.compute_outputs, batches, signature)
        if failures:
            raise next(iter(failures.values()))
        non_finite_rows = np.flatnonzero(~outputs.finite_mask)
        if len(non_finite_rows):
            raise NonFiniteOutputError(
                f"in {backend.precision} the model gives NaN or infinity for "
                f"{len(non_finite_rows)} images, such as {samples[non_finite_rows[0]].name}. "
                "Check the recipe, and that it was not exported in too low a precision"
            )
        return outputs

    def compute_baseline(self, samples: Sequence[CalibrationSample]) -> Float32Array:
        """Return the image statistics of some of `samples`, for drift detection."""
        load = partial(self._load_sample, min_size=statistics.THUMBNAIL_SIZE)
        return statistics.compute_baseline(map(load, statistics.select_baseline_items(samples)))

    def _load_sample(self, sample: CalibrationSample, min_size: int = 0) -> Frame:
        decode_size = None if sample.has_box else self.model.min_decode_size
        frame = load_frame(sample.image, self.pixels, decode_size and max(decode_size, min_size))
        try:
            if sample.box is not None:
                (frame,) = crop_boxes(frame, [sample.box])
            elif frame.box is None and self.model.roi is not None:
                frame = self.model.roi.crop_frame(frame)
        except InputError as error:
            raise ImageError(f"{sample.name}: {error}") from error
        frame = frame.to_host()
        return (
            frame
            if sample.shuffle_seed is None
            else _shuffle_patches(frame, self.input_dimension, sample.shuffle_seed)
        )


class NonFiniteOutputError(InputError):
    """The model's outputs for an image contain NaN or infinity."""


def _read_directory(directory: StrPath, labels: Sequence[str] | None) -> Dataset:
    """Raise `InputError` if some subdirectories name one of `labels` and others do not."""
    listing = read_image_directory(directory, labels or ())
    pairs = zip(listing.paths, listing.image_classes, strict=True)
    samples = [CalibrationSample(str(path), path, None, label) for path, label in pairs]
    unmatched = format_names([name for name in listing.unmatched if name != "."])
    unreadable = list(listing.failures.values())
    if all(sample.label is None for sample in samples):
        reason = f"no subdirectory of {directory} names a class"
        return Dataset(samples, unreadable, f"{reason} ({unmatched})" if unmatched else reason)
    if unmatched:
        raise InputError(
            f"these subdirectories of {directory} name no single class of the model, although "
            f"others do: {unmatched}. If they hold its classes, name each by its label (--labels) "
            "or index. If not, move them out, and pass them as unknown= (--unknown) if they should "
            "be rejected; to recognize them, train a model on these classes with `lcsdk train`"
        )
    return Dataset(samples, unreadable)


def create_synthetic_unknowns(samples: Iterable[CalibrationSample]) -> list[CalibrationSample]:
    return [sample._replace(shuffle_seed=seed) for seed, sample in enumerate(samples)]


def resize_to_rgb(frame: Frame, height: int, width: int) -> tuple[NDArray[np.uint8], float]:
    """Return `frame` resized and converted to RGB, and its contrast."""
    out = np.empty((height, width, 3), np.uint8)
    return out, _native.preprocess(*frame, _create_rgb_recipe(height, width), out, 1)


@lru_cache(16)
def _create_rgb_recipe(height: int, width: int) -> _native.Recipe:
    return Preprocess((height, width), scale=1).to_native("nhwc", "uint8")


def _shuffle_patches(frame: Frame, input_dimension: int, seed: int) -> Frame:
    """Return `frame` with its 8 x 8 patches permuted, which keeps textures but not objects."""
    left, top, right, bottom = frame.box or (0, 0, *frame.size)
    dimensions = np.array([bottom - top, right - left])
    patch_size = dimensions * min(1, 1.5 * input_dimension / dimensions.min()) / _PATCH_GRID_SIZE
    height, width = (
        patch_size.round()
        .clip(1, _native.MAX_INPUT_DIMENSION // _PATCH_GRID_SIZE)
        .astype(int)
        .tolist()
    )
    image, _ = resize_to_rgb(frame, height * _PATCH_GRID_SIZE, width * _PATCH_GRID_SIZE)
    patches = image.reshape(_PATCH_GRID_SIZE, height, _PATCH_GRID_SIZE, width, 3).swapaxes(1, 2)
    shuffled = np.random.default_rng(seed).permutation(patches.reshape(-1, height, width, 3))
    return Frame(shuffled.reshape(patches.shape).swapaxes(1, 2).reshape(image.shape), "rgb")
