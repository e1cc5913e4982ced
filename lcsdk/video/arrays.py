"""Converts between PyAV frames and NumPy arrays, in the application's process."""

import av
import numpy as np
from av.video.reformatter import ColorRange
from numpy.typing import NDArray

from lcsdk.images.frame import Frame
from lcsdk.video.conversion import BT709, PLANAR_FORMATS, SMPTE170M


def convert_to_bgr(source: Frame) -> NDArray[np.uint8]:
    """Return a frame from `FrameConverter` as a BGR array."""
    planes, pixels = source.array, source.pixels
    if pixels == "bgr":
        return np.asarray(planes)
    height, width = planes[0].shape
    subsampled = planes[1].shape[0] < height, planes[1].shape[1] < width
    frame = av.VideoFrame(width, height, PLANAR_FORMATS[subsampled])
    for destination, plane in zip(view_planes(frame), planes, strict=True):
        destination[:] = plane
    frame.colorspace = BT709 if ":bt709" in pixels else SMPTE170M
    frame.color_range = ColorRange.JPEG if ":full" in pixels else ColorRange.MPEG
    return view_planes(frame.reformat(format="bgr24", interpolation="BICUBIC", threads=1))[0]


def view_planes(frame: av.VideoFrame) -> list[NDArray[np.uint8]]:
    if frame.format.name == "bgr24":
        return [frame.to_ndarray().view(np.uint8)]
    return [
        np.ndarray(
            (plane.height, plane.width), np.uint8, memoryview(plane), 0, (plane.line_size, 1)
        )
        for plane in frame.planes
    ]
