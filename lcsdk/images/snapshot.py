"""JPEG snapshots of a stream. Their metadata is inside the file, so that every copy has it."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from lcsdk.images.decoding import load_frame
from lcsdk.images.frame import Frame
from lcsdk.images.regions import Roi

_TAG = ExifTags.Base.ImageDescription


def encode_snapshot(
    rgb: NDArray[np.uint8], box: tuple[int, int, int, int] | None, metadata: dict[str, Any]
) -> bytes:
    """Return a JPEG whose EXIF description is `metadata` and the classified `box`, as JSON."""
    image, exif, output = Image.fromarray(rgb), Image.Exif(), io.BytesIO()
    exif[_TAG] = json.dumps({**metadata, "roi": box, "frame_size": image.size})
    image.save(output, "JPEG", quality=95, subsampling=0, exif=exif)
    return output.getvalue()


def load_example(path: Path, roi: Roi | None, min_decode_size: int | None) -> Frame:
    """Load an image with `roi` applied or, for a snapshot, the ROI of its source."""
    box = _read_snapshot_box(path)
    frame = load_frame(path, min_decode_size=min_decode_size if box is None else None)
    roi = roi if box is None else Roi.from_frame(frame, box)
    return frame if roi is None else roi.crop_frame(frame)


def _read_snapshot_box(path: Path) -> Any:
    # Any other file has no box, and `load_frame` reports an unreadable one.
    with suppress(Exception), Image.open(path, formats=["JPEG"]) as image:
        metadata = json.loads(image.getexif()[_TAG])
        if metadata["frame_size"] == list(image.size):  # else an editor has cropped it
            return metadata["roi"]
    return None
