"""Reduces images of more than 8 bits per sample to 8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from lcsdk.errors import ImageError

MAX_16_BIT = 0xFFFF
_BITS_PER_SAMPLE_TAG, _MAX_SAMPLE_VALUE_TAG = 258, 281


def read_white_level(image: Image.Image) -> int | None:
    """Return the value of white by the file's header, or None if Pillow has rescaled the values.

    `MAX_16_BIT` is only the container's limit: cameras store 10 to 14 bits in it unscaled.
    """
    tags = getattr(image, "tag_v2", {})
    if (bit_count := max(tags.get(_BITS_PER_SAMPLE_TAG, (0,)))) > 8:
        declared_maximum = max(tags.get(_MAX_SAMPLE_VALUE_TAG, (0,))) if image.mode[0] == "I" else 0
        return int(min(declared_maximum or 2**bit_count - 1, MAX_16_BIT))
    for decoder, _, _, arguments in getattr(image, "tile", None) or ():
        if decoder.startswith("ppm"):
            return MAX_16_BIT if arguments[-1] == MAX_16_BIT else None
        if image.format == "PNG" and ";16" in arguments:
            return MAX_16_BIT
    return MAX_16_BIT if image.mode[0] == "I" else None


def scale_gray(values: NDArray[Any], white_level: int | None) -> NDArray[np.uint8]:
    """Scale `values` to 8 bits, where Pillow would clip them."""
    if values.dtype.kind == "f" or values.min() < 0 or (maximum := int(values.max())) > MAX_16_BIT:
        raise ImageError("its float or 32-bit pixels have no fixed range; save 8 or 16 bits")
    if white_level is not None and maximum <= white_level < MAX_16_BIT:
        return np.asarray(values.astype(np.uint32) * 256 // (white_level + 1), np.uint8)
    # Values that were scaled up to 16 bits are multiples of 257, or end in zero bits.
    if white_level and maximum < 1 << 14 and (values % 257).any() and (values % 4).any():
        raise _make_depth_error(maximum)
    return np.asarray(values >> 8, np.uint8)


def check_color_range(high_bytes: NDArray[np.uint8]) -> None:
    """Reject 16-bit color, of which Pillow keeps the high bytes, if it uses at most 12 bits."""
    if 0 < (maximum := int(high_bytes[..., :3].max())) <= 16:  # PPM rounds 4095 up to 16
        raise _make_depth_error((maximum << 8) - 1)


def _make_depth_error(maximum: int) -> ImageError:
    return ImageError(
        f"its 16-bit values reach only about {maximum}, and it does not state its bit depth, "
        f"so it is either {maximum.bit_length()}-bit data or very dark. Save it with 8 bits, or "
        f"scaled so that white is {MAX_16_BIT}"
    )
