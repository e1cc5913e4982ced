import os
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from lcsdk.errors import ImageError, InputError
from lcsdk.images.dataset import find_images, read_image_directory
from lcsdk.images.decoding import load_frame
from lcsdk.images.samples import SAMPLES
from tests.support import camera_frames, reference, requirements

REFERENCE_FILES = {
    ("clean.png", 0): "rgb_16bit.png rgba_opaque.png plain.bmp lzw.tiff png_named_as.jpg "
    "rgba_clear_corners.png",
    ("clean.png", 1.8): "cmyk.jpg progressive.jpg lossy.webp UPPER_CASE.JPG phone_rotated_6.jpg",
    ("clean.png", 2.6): "palette.png palette.gif",
    ("gray.png", 0): "gray_16bit.png gray_alpha.png",
    ("gray.png", 1.0): "gray.jpg",
    ("exif_1.jpg", 2.6): " ".join(f"exif_{n}.jpg" for n in range(2, 9)),
}


def load_rgb(image):
    frame = load_frame(image)
    return reference.convert_to_rgb(frame.array, frame.pixels).astype(int)


@pytest.mark.parametrize(
    ("name", "reference_name", "tolerance"),
    [(n, *key) for key, names in REFERENCE_FILES.items() for n in names.split()],
)
def test_unusual_encoding_matches_reference_file(data_directory, name, reference_name, tolerance):
    directory = data_directory / "data/odd_images"
    assert (
        np.abs(load_rgb(directory / name) - load_rgb(directory / reference_name)).mean()
        <= tolerance
    )
    with Image.open(directory / name) as opened:
        assert np.array_equal(load_rgb(opened), load_rgb(directory / name))


def test_unusual_encodings_classify_without_error(data_directory, color_recognizer):
    results = color_recognizer.batch(find_images(data_directory / "data/odd_images"))
    assert [result.error for result in results] == [None] * 28


def test_exif_rotation_does_not_mutate_pil_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (30, 10)).save(tmp_path / "phone.jpg", exif=exif)
    with Image.open(tmp_path / "phone.jpg") as image:
        assert load_frame(image).size == (10, 30)
        assert image.size == (30, 10)


def create_png_header(width, height):
    def encode_chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + encode_chunk(header) + encode_chunk(b"IDAT")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"not an image", "not a JPEG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not a JPEG"),
        ((SAMPLES / "cat.jpg").read_bytes()[:3000], "truncated"),
        (create_png_header(13_300, 13_300), "175 megapixels"),
        (create_png_header(60_000, 60_000), "175 megapixels"),
        (create_png_header(70_000, 1), "height of 65535"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_error_names_cause(tmp_path, content, message):
    (tmp_path / "photo.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=f"photo.jpg.*{message}"):
        load_frame(tmp_path / "photo.jpg")


def test_reduced_jpeg_decoding_keeps_decision(resnet18, tmp_path):
    path = tmp_path / "large.jpg"
    Image.fromarray(camera_frames.create_rgb_image((4000, 3000))).save(path, quality=90)
    assert load_frame(path, min_decode_size=resnet18.model.min_decode_size).size == (1000, 750)
    reduced, full = resnet18(path), resnet18(load_frame(path))
    assert reduced.label == full.label == "espresso"
    assert reduced.score == pytest.approx(full.score, abs=0.3)
    assert resnet18.regions(path, [(0, 0, 4000, 3000)]) == [full]


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_find_images_skips_hidden_files_pipes_and_link_cycles(tmp_path):
    create_files(tmp_path, "b.JPG", "a.png", "notes.txt", "._a.png", ".git/x.png", "__MACOSX/y.png")
    create_files(tmp_path, "deep/c.webp", "phone.HEIC")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.jpg")
    actual = [path.relative_to(tmp_path).as_posix() for path in find_images(tmp_path)]
    assert actual == ["a.png", "b.JPG", "phone.HEIC", "deep/c.webp"]


@pytest.mark.parametrize(
    ("directory_names", "labels", "classes"),
    [
        (["Sea_Lion", "cat"], ["cat", "sea lion"], [1, 0]),
        (["0000", "0002"], ["a", "b", "c"], [0, 2]),
        (["0", "180"], ["180", "0"], [1, 0]),
        (["0", "1"], ["1", "2"], [0, 1]),
        (["cat", "misc"], ["cat", "dog"], None),
        (["crane"], ["crane", "crane"], None),
    ],
)
def test_subdirectory_names_map_to_class_indices(tmp_path, directory_names, labels, classes):
    create_files(tmp_path, *(f"{directory}/a.jpg" for directory in directory_names))
    assert read_image_directory(tmp_path, labels).classes == classes


def test_empty_directory_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="no images"):
        read_image_directory(tmp_path, ["a"])


def test_image_is_found_by_content_under_any_name(tmp_path):
    formats = "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"
    for name in formats:
        Image.new("RGB", (8, 8)).save(tmp_path / f"{name}_12.30", name)
    for name, text in ("README", "BMW and other cars"), ("LICENSE", "P1 means"), ("Thumbs.db", ""):
        (tmp_path / name).write_text(text)
    os.mkfifo(tmp_path / "pipe")
    paths = list(find_images(tmp_path))
    assert [path.stem for path in paths] == [f"{name}_12" for name in formats]
    assert {load_frame(path).size for path in paths} == {(8, 8)}


def test_undecodable_images_are_reported(tmp_path, color_recognizer):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.dng", "TIFF", tiffinfo={50706: b"\1\4\0\0"})
    Image.new("RGB", (8, 8)).save(tmp_path / "b.nef", "TIFF", tiffinfo={254: 1})
    (tmp_path / "c.jxl").write_bytes(b"\xff\x0a" + bytes(50))
    (tmp_path / "heic_without_suffix").write_bytes(b"\0\0\0\x18ftypheic" + bytes(50))
    errors = [result.error for result in color_recognizer.batch(find_images(tmp_path))]
    assert ["camera raw" in error for error in errors] == [True, True, False, False]


def test_dangling_links_are_reported(tmp_path):
    create_files(tmp_path, "z.png")
    for name, target in ("cats", "unmounted/cats"), ("loop", "loop"), (".hidden", "absent"):
        (tmp_path / name).symlink_to(target)
    errors = {}
    assert list(find_images(tmp_path, errors.__setitem__)) == [tmp_path / "z.png"]
    assert list(errors) == [tmp_path / "cats", tmp_path / "loop"]
    with pytest.raises(ImageError, match="a link to unmounted/cats"):
        list(find_images(tmp_path))


GRADIENT = np.arange(256, dtype=np.uint8).reshape(16, 16)


def scale_gradient(bit_count):
    return np.round(GRADIENT * ((2**bit_count - 1) / 255)).astype(np.uint16)


def test_packed_12_bit_tiff_equals_its_8_bit_original(tmp_path):
    bits = np.unpackbits(scale_gradient(12).astype(">u2").view(np.uint8)).reshape(-1, 16)
    pixels = np.packbits(bits[:, 4:]).tobytes()
    tags = {256: 16, 257: 16, 258: 12, 262: 1, 273: 86, 279: len(pixels)}
    header = struct.pack("<2sHIH", b"II", 42, 8, len(tags))
    header += b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    (tmp_path / "packed.tif").write_bytes(header + bytes(4) + pixels)
    assert np.array_equal(load_rgb(tmp_path / "packed.tif"), load_rgb(GRADIENT))
    with Image.open(tmp_path / "packed.tif") as image:
        assert np.array_equal(load_rgb(image), load_rgb(GRADIENT))


@given(st.integers(9, 16))
def test_stated_bit_depth_is_scaled_to_8_bits(tmp_path, bit_count):
    values, maximum = scale_gradient(bit_count), 2**bit_count - 1
    Image.fromarray(values).save(tmp_path / "a.tif", tiffinfo={281: maximum})
    assert np.array_equal(load_rgb(tmp_path / "a.tif"), load_rgb(GRADIENT))
    dark_pixels = (values // 8).astype(">u2").tobytes()
    if bit_count < 16:
        (tmp_path / "dark.pgm").write_bytes(b"P5 16 16 %d\n" % maximum + dark_pixels)
        assert np.abs(load_rgb(tmp_path / "dark.pgm") - load_rgb(GRADIENT // 8)).max() <= 1


@pytest.mark.parametrize(
    ("name", "bit_count", "channel_count"),
    [
        *(("a.png", bit_count, 1) for bit_count in (8, 10, 12, 14)),
        *((name, 12, count) for name in ("a.png", "a.tif", "a.pnm") for count in (1, 3)),
    ],
)
def test_unstated_bit_depth_is_rejected(tmp_path, name, bit_count, channel_count):
    values = np.dstack([scale_gradient(bit_count)] * channel_count)
    requirements.require_module("cv2").imwrite(str(tmp_path / name), values)
    with pytest.raises(ImageError, match="does not state its bit depth"):
        load_frame(tmp_path / name)


@pytest.mark.parametrize("factor", [0, 256, 257])
def test_dark_image_scaled_to_16_bits_is_accepted(tmp_path, factor):
    dark = GRADIENT // 32
    Image.fromarray(dark.astype(np.uint16) * factor).save(tmp_path / "dark.png")
    assert np.array_equal(load_rgb(tmp_path / "dark.png"), load_rgb(dark * bool(factor)))
