"""Conversion of arrays, PIL images and image files to frames."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from lcsdk import _native
from lcsdk.cuda.detection import is_cuda_array
from lcsdk.errors import ImageError, InputError
from lcsdk.images import bit_depth
from lcsdk.images.frame import Frame
from lcsdk.images.jpeg import decode_large_jpeg, get_orientation

# Just below Pillow's own limit, which is global to the process and so is left unchanged.
MAX_PIXELS = 175_000_000
_LIMIT_MESSAGE = (
    f"the limit is {MAX_PIXELS // 10**6} megapixels and a width or height of "
    f"{_native.MAX_FRAME_DIMENSION}"
)

# Pillow has more decoders, but some start subprocesses or are rarely tested on malicious files.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_OTHER_FORMATS = ("WEBP", "TIFF", "AVIF")
_DIRECT_MODES = {"L": "gray", "RGB": "rgb", "RGBA": "rgba"}
# JPEG's DCT scaling is a coarse filter, so at least this factor is left to the resize kernel.
OVERSAMPLING = 2
_SUBFILE_TYPE_TAG, _DNG_VERSION_TAG = 254, 50706

ImageLike = Any
"""A uint8 array on the host or a GPU, a PIL image, a path or the bytes of an image file."""
_ENCODED_TYPES = (bytes, bytearray)


def is_path(image: ImageLike) -> bool:
    return isinstance(image, str) or hasattr(image, "__fspath__")


def needs_decoding(image: ImageLike) -> bool:
    return is_path(image) or isinstance(image, _ENCODED_TYPES)


def load_frame(
    image: ImageLike, pixels: str | None = None, min_decode_size: int | None = None
) -> Frame:
    """Return `image` as a frame. `pixels` applies to arrays only.

    A large JPEG file is decoded at a reduced scale if `min_decode_size` is given.
    """
    if isinstance(image, np.ndarray):
        return Frame.wrap_array(image, pixels)
    if isinstance(image, Frame):
        return image
    if is_cuda_array(image):
        return Frame.wrap_cuda_array(image, pixels)
    if needs_decoding(image) or isinstance(image, Image.Image):
        return _read_image(image, min_decode_size)
    if image is None:
        raise InputError("the image is None, which is what OpenCV returns when it cannot read one")
    if isinstance(image, tuple | list) and str(pixels).startswith(("nv12", "i420")):
        return Frame.wrap_array(image, pixels)
    if hasattr(image, "__array__"):
        return Frame.wrap_array(np.asarray(image), pixels)
    raise InputError(
        f"an image must be a uint8 array, YUV planes with pixels=, a PIL image, a path or bytes; "
        f"got {type(image).__name__}"
    )


def _read_image(source: Any, min_decode_size: int | None) -> Frame:
    try:
        if isinstance(source, Image.Image):
            return _decode_image(source, is_owned=False)
        is_encoded = isinstance(source, _ENCODED_TYPES)
        with _open_image(io.BytesIO(source) if is_encoded else Path(source)) as image:
            return _decode_image(image, is_owned=True, min_decode_size=min_decode_size)
    except Image.DecompressionBombError:
        reason = f"it is too large: {_LIMIT_MESSAGE}"
    except UnidentifiedImageError:
        reason = "it is not a JPEG, PNG, WebP, AVIF, TIFF, BMP, GIF or PNM image"
    # Pillow's decoders report a corrupt file with many unrelated exception types.
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
    if isinstance(source, _ENCODED_TYPES):
        raise ImageError(f"cannot read the {len(source)} bytes: {reason}")
    name = "the PIL image" if isinstance(source, Image.Image) else os.fspath(source)
    raise ImageError(f"cannot read {name}: {reason}")


def _open_image(path: Path | io.BytesIO) -> Image.Image:
    try:
        return Image.open(path, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        if isinstance(path, Path) and path.is_file() and path.stat().st_size == 0:
            raise ImageError("the file is empty") from None
        Image.init()  # slow, so only for the rarer formats
        return Image.open(path, formats=[name for name in _OTHER_FORMATS if name in Image.OPEN])


def _decode_image(image: Image.Image, is_owned: bool, min_decode_size: int | None = None) -> Frame:
    if image.width * image.height > MAX_PIXELS or max(image.size) > _native.MAX_FRAME_DIMENSION:
        raise ImageError(f"it is {image.width} x {image.height} pixels, and {_LIMIT_MESSAGE}")
    if min_decode_size is not None:
        image.draft(None, (round(OVERSAMPLING * min_decode_size),) * 2)
    if is_owned and (array := decode_large_jpeg(image)) is not None:
        return Frame.wrap_array(array, "rgba")
    _reject_raw_preview(image)
    white_level = bit_depth.read_white_level(image)  # before loading discards the header
    image.load()
    if get_orientation(image) != 1:  # else exif_transpose would make a copy
        image = ImageOps.exif_transpose(image, in_place=is_owned) or image
    if image.mode.startswith(("I", "F")):
        return Frame.wrap_array(bit_depth.scale_gray(np.asarray(image), white_level))
    if white_level == bit_depth.MAX_16_BIT:
        bit_depth.check_color_range(np.asarray(image))
    if image.mode not in _DIRECT_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return Frame.wrap_array(np.asarray(image), _DIRECT_MODES[image.mode])


def _reject_raw_preview(image: Image.Image) -> None:
    """A camera raw file is a TIFF whose first image, the one that Pillow reads, is a thumbnail."""
    tags = getattr(image, "tag_v2", {})
    if _DNG_VERSION_TAG in tags or tags.get(_SUBFILE_TYPE_TAG, 0) & 1:
        raise ImageError("it is a camera raw file, or starts with a thumbnail; convert it to JPEG")
