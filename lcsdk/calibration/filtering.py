"""Excludes unreadable, blank and near-duplicate images from calibration."""

from itertools import chain
from typing import NamedTuple

from lcsdk import _native
from lcsdk.calibration.dataset import CalibrationSample, Dataset, SampleReader, resize_to_rgb
from lcsdk.calibration.scenes import THUMBNAIL_SIZE, find_repeated_views
from lcsdk.errors import ImageError


class FilteredSamples(NamedTuple):
    samples: list[CalibrationSample]
    unreadable: list[str]
    """The error messages."""
    blank: list[str]
    duplicates: list[str]


def filter_samples(dataset: Dataset, reader: SampleReader, known: bool) -> FilteredSamples:
    """Filter `dataset`. Blank images are valid unknowns, so they are excluded only if `known`."""
    samples, unreadable = dataset.samples, list(dataset.unreadable)
    valid_samples, thumbnails, blank = [], [], []
    frames = chain.from_iterable(reader.load_frames(samples, "reading"))
    for sample, frame in zip(samples, frames, strict=True):
        if isinstance(frame, ImageError):
            unreadable.append(str(frame))
        elif (
            known
            and resize_to_rgb(frame, reader.input_dimension, reader.input_dimension)[1]
            < _native.MIN_CONTRAST
        ):
            blank.append(sample.name)
        else:
            valid_samples.append(sample)
            thumbnails.append(resize_to_rgb(frame, THUMBNAIL_SIZE, THUMBNAIL_SIZE)[0])
    repeated = find_repeated_views(thumbnails)
    distinct = [sample for n, sample in enumerate(valid_samples) if n not in repeated]
    return FilteredSamples(
        distinct, unreadable, blank, [valid_samples[n].name for n in sorted(repeated)]
    )
