"""Decodes a large JPEG directly into a NumPy array.

For 12 megapixels this takes two thirds of the time of `np.asarray(image)`, which copies
the pixels twice.
"""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from lcsdk.images.buffer_pool import allocate_pixels

_MIN_PIXEL_COUNT = 1 << 19
# Bounds the read of a file that has other data, such as a video, after the image.
_MAX_FILE_BYTES = 64 << 20
_STRIP_WIDTH = 256  # a transposed copy of this many columns stays in the cache


def decode_large_jpeg(image: Image.Image) -> NDArray[np.uint8] | None:
    """Return the upright RGBA pixels of an unloaded `image`, or None to leave it to `load`."""
    if (
        not isinstance(image, JpegImageFile)
        or image.fp is None
        or image.mode != "RGB"
        or image.width * image.height < _MIN_PIXEL_COUNT
    ):
        return None
    array = allocate_pixels(image.height, image.width, 4)
    array[-1, -1, 3] = 0
    target = Image.frombuffer("RGBX", image.size, array, "raw", "RGBX", 0, 1)
    image.fp.seek(0)
    with suppress(ValueError):  # `load` reports a corrupt file more precisely
        target.frombytes(image.fp.read(_MAX_FILE_BYTES), "jpeg", "RGB", "", *image.decoderconfig)
        # The decoder sets every fourth byte to 255, which proves that it wrote to `array`.
        if array[-1, -1, 3] == 255:
            return _orient_pixels(array, get_orientation(image))
    return None


def get_orientation(image: Image.Image) -> object:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _orient_pixels(array: NDArray[np.uint8], orientation: object) -> NDArray[np.uint8]:
    if orientation not in range(2, 9):
        return array
    source = array.view(np.uint32)[..., 0]
    if orientation in (5, 6, 7, 8):
        source = source.T
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    source = source[::row_step, ::column_step]
    upright = allocate_pixels(*source.shape, 4)
    for start in range(0, source.shape[1], _STRIP_WIDTH):
        columns = slice(start, start + _STRIP_WIDTH)
        upright.view(np.uint32)[:, columns, 0] = source[:, columns]
    return upright
