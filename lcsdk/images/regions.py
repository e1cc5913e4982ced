"""Detector boxes and the fixed region of interest, as views of a frame."""

import math
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lcsdk.errors import InputError
from lcsdk.images.frame import Frame

BoxLike = Any
"""Four numbers, in pixels: x1, y1, x2, y2."""

# Covers sizes that were rounded to whole codec blocks, such as 854 x 480 or 1920 x 1088 for 16:9.
_ASPECT_RATIO_TOLERANCE = 0.01
_MAX_COLUMN_COUNT = 6  # a detector's row ends with its confidence and class
_ROW_FORMAT = "boxes must be rows of (x1, y1, x2, y2), with up to two more columns"
_create_tuple = tuple.__new__  # skips the Python constructor of a NamedTuple


@dataclass(frozen=True)
class Roi:
    """A region of interest: `box`, in pixels of a frame of `frame_size` (width, height)."""

    box: tuple[int, int, int, int]
    frame_size: tuple[int, int]

    @classmethod
    def from_frame(cls, frame: Frame, box: BoxLike) -> "Roi":
        """Validate `box`, round it and clip it to `frame`, as `crop_boxes` does."""
        (region,) = crop_boxes(frame, [box])
        assert region.box is not None
        return cls(region.box, frame.size)

    def crop_frame(self, frame: Frame) -> Frame:
        """Return the region as a view of `frame`, scaled to its size.

        Raise `InputError` if `frame` has another aspect ratio than `frame_size`.
        """
        size = frame.size
        return frame._replace(box=self.box if size == self.frame_size else self._scale_box(*size))

    def __str__(self) -> str:
        width, height = self.frame_size
        return f"{','.join(map(str, self.box))} of a {width} x {height} frame"

    def _scale_box(self, width: int, height: int) -> tuple[int, int, int, int]:
        scale_x, scale_y = width / self.frame_size[0], height / self.frame_size[1]
        if not math.isclose(scale_x, scale_y, rel_tol=_ASPECT_RATIO_TOLERANCE):
            raise InputError(
                f"the ROI is {self}, and cannot be scaled to a {width} x {height} frame, which "
                "has another aspect ratio"
            )
        x1, y1, x2, y2 = self.box
        # At least one pixel remains at any scale.
        left, top = min(round(x1 * scale_x), width - 1), min(round(y1 * scale_y), height - 1)
        return left, top, max(round(x2 * scale_x), left + 1), max(round(y2 * scale_y), top + 1)


def crop_boxes(frame: Frame, boxes: Iterable[BoxLike]) -> list[Frame]:
    """Return a view of `frame` for each box. Raise `InputError` if one of them is invalid."""
    crops, errors = crop_valid_boxes(frame, boxes)
    if errors:
        raise InputError(next(iter(errors.values())))
    return crops


def crop_valid_boxes(frame: Frame, boxes: Any) -> tuple[list[Frame], dict[int, str]]:
    """Return views of `frame` for the valid boxes, and the others' errors by index.

    Corners are rounded and clipped to the frame. Raise `InputError` if no row can be a box.
    """
    boxes = getattr(boxes, "xyxy", boxes)  # supervision.Detections
    try:
        # tolist also copies a CUDA tensor to the host.
        rows = boxes.tolist() if hasattr(boxes, "tolist") else list(boxes)
    except TypeError:
        raise InputError(f"{_ROW_FORMAT}; got {type(boxes).__name__}") from None
    array, pixels, _ = frame
    width, height = frame.size
    crops, errors, malformed_count = [], {}, 0
    # On the GPU's hot path. For a frame's boxes, this loop is faster than NumPy's calls.
    for index, row in enumerate(rows):
        try:
            x1, y1, x2, y2 = row[:4] if 4 < len(row) <= _MAX_COLUMN_COUNT else row
            if type(x1) is not float and type(x1) is not int:
                x1, y1, x2, y2 = float(x1), float(y1), float(x2), float(y2)
            box = (
                0 if x1 < 0 else round(x1),
                0 if y1 < 0 else round(y1),
                width if x2 > width else round(x2),
                height if y2 > height else round(y2),
            )
        except (TypeError, ValueError, OverflowError, LookupError):
            if not _is_numeric_row(row):
                errors[index] = f"box {index} is {reprlib.repr(row)}, but {_ROW_FORMAT}"
                malformed_count += 1
                continue
            (x1, y1, x2, y2), box = map(float, list(row)[:4]), (0, 0, 0, 0)
        if x2 < 1.5 and _is_normalized((x1, y1, x2, y2)):
            errors[index] = (
                f"box {index}, {_format_box((x1, y1, x2, y2))}, looks like fractions of the frame, "
                f"but boxes are in pixels: multiply by {_format_box([width, height] * 2)}"
            )
            malformed_count += 1
        elif box[0] < box[2] and box[1] < box[3]:
            crops.append(_create_tuple(Frame, (array, pixels, box)))
        else:
            errors[index] = (
                f"box {index}, {_format_box((x1, y1, x2, y2))}, is empty: it holds no pixel of the "
                f"{width} x {height} frame. Boxes are (x1, y1, x2, y2), in pixels"
            )
    if rows and malformed_count == len(rows):
        raise InputError(errors[0])
    return crops, errors


def select_whole_frame(frame: Frame) -> Frame:
    """Return `frame` with an explicit box around all of it, so that no stored ROI applies."""
    return frame._replace(box=(0, 0, *frame.size))


def _format_box(box: Iterable[float]) -> str:
    return f"({', '.join(f'{corner:g}' for corner in box)})"


def _is_numeric_row(row: Any) -> bool:
    """Whether `row` has the form of a box, although it may hold NaN."""
    try:
        return 4 <= len([float(value) for value in row]) <= _MAX_COLUMN_COUNT
    except (TypeError, ValueError, OverflowError):
        return False


def _is_normalized(corners: tuple[float, ...]) -> bool:
    """Normalized coordinates would round to a one-pixel box and be classified without an error."""
    # The range is wider than 0 to 1, since a detector's corners often exceed the frame slightly.
    return all(-0.5 < x < 1.5 for x in corners) and any(x % 1 for x in corners)
