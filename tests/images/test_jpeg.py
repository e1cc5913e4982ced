"""A large JPEG that is decoded directly into an array has the pixels that Pillow loads."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import lcsdk
from lcsdk.images.decoding import load_frame


def save_jpeg(path, **options):
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(pixels).resize((1803, 1301)).save(path, **options)
    return path


@pytest.mark.parametrize("min_size", [None, 300])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"keep_rgb": True}])
def test_direct_decoding_matches_pillow(tmp_path, options, min_size):
    path = save_jpeg(tmp_path / "a.jpg", **options)
    frame = load_frame(path, min_decode_size=min_size)
    with Image.open(path) as expected:
        if min_size:
            expected.draft(None, (2 * min_size, 2 * min_size))
        assert frame.pixels == "rgba"
        assert np.array_equal(frame.array[..., :3], expected)


@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_is_applied(color_recognizer, tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_jpeg(tmp_path / "a.jpg", exif=exif)
    with Image.open(path) as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    frame = load_frame(path)
    assert np.array_equal(frame.array[..., :3], expected)
    assert color_recognizer(frame) == color_recognizer(expected, pixels="rgb")


def test_truncated_file_is_an_error(tmp_path):
    path = save_jpeg(tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(lcsdk.Error, match="truncated"):
        load_frame(path)
