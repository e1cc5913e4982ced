"""Geometry and color come from each frame's metadata, in BGR and in YUV output alike."""

import struct
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from lcsdk.images.frame import Frame
from lcsdk.images.samples import SAMPLES
from lcsdk.streaming import StreamGroup
from lcsdk.video.arrays import convert_to_bgr
from lcsdk.video.decoder import split_planes
from lcsdk.video.pyav_reader import PyAvReader
from tests.support import synthetic, video_files

RGB = 30, 200, 40


def decode_frames(path, output_bgr=True):
    """Runs the decoder process's reader in this process."""
    reader, frames = PyAvReader(str(path), False, output_bgr), []
    while not frames or reader.grab_frame():
        buffer = memoryview(bytearray(1 << 20))
        shapes, row_sizes, pixels = reader.write_frame(buffer)
        planes = split_planes(buffer, shapes, row_sizes)
        frames.append(Frame.wrap_array(tuple(planes) if planes[1:] else planes[0], pixels))
    reader.close()
    return frames


def encode_video(path, filters, *options, frame_count=4):
    return video_files.run_ffmpeg(
        "-f", "lavfi", "-i", filters, "-frames:v", frame_count, *options, path
    )


def concatenate_files(path, parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def encode_color(path, matrix, color_range, pixel_format="yuv420p"):
    color = "color=0x{:02x}{:02x}{:02x}:s=64x48,format=rgb24".format(*RGB)
    scale = f"scale=out_color_matrix={matrix}:out_range={color_range}:flags=accurate_rnd"
    tags = "-colorspace", matrix, "-color_range", color_range
    return encode_video(path, f"{color},{scale},format={pixel_format}", "-qp", 0, *tags)


@pytest.mark.parametrize(
    ("matrix", "color_range", "pixel_format", "expected_pixels"),
    [
        ("smpte170m", "tv", "yuv420p", "i420"),
        ("bt709", "tv", "yuv420p", "i420:bt709"),
        ("bt709", "pc", "yuv422p", "i420:bt709:full"),
        ("smpte170m", "pc", "yuv444p", "i420:full"),
        ("bt709", "tv", "yuv420p10le", "i420:bt709"),
        ("bt709", "pc", "yuv420p10le", "i420:bt709:full"),
        ("smpte240m", "tv", "yuv420p", "bgr"),
    ],
)
def test_color_follows_metadata(
    color_recognizer, tmp_path, matrix, color_range, pixel_format, expected_pixels
):
    path = encode_color(tmp_path / "a.mp4", matrix, color_range, pixel_format)
    bgr_frame, yuv_frame = decode_frames(path)[0], decode_frames(path, output_bgr=False)[0]
    assert yuv_frame.pixels == expected_pixels
    expected = np.full((48, 64, 3), RGB[::-1], np.uint8)
    for image in bgr_frame.array, convert_to_bgr(yuv_frame):
        np.testing.assert_allclose(image.astype(int), expected, atol=2)
    np.testing.assert_allclose(
        color_recognizer.logits([yuv_frame]),
        color_recognizer.logits([expected]),
        rtol=0.02,
        atol=0.1,
    )


def test_color_matrix_changes_within_stream(tmp_path):
    parts = [encode_color(tmp_path / f"{m}.h264", m, "tv") for m in ("bt709", "smpte170m")]
    frames = decode_frames(concatenate_files(tmp_path / "a.h264", parts))
    np.testing.assert_allclose([f.array[0, 0].tolist() for f in frames], [RGB[::-1]] * 8, atol=2)


@pytest.mark.parametrize("output_bgr", [True, False])
def test_size_and_sample_aspect_ratio_change_within_stream(tmp_path, output_bgr):
    modes = "48x96,setsar=1", "96x48,setsar=1", "96x48,setsar=3/2", "96x48,setsar=1"
    parts = [encode_video(tmp_path / f"{n}.h264", f"testsrc=s={m}") for n, m in enumerate(modes)]
    frames = decode_frames(concatenate_files(tmp_path / "a.h264", parts), output_bgr)
    expected = [(48, 96)] * 4 + [(96, 48)] * 4 + [(144, 48)] * 4 + [(96, 48)] * 4
    assert [frame.size for frame in frames] == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_container_aspect_ratio_overrides_codec(tmp_path, name):
    square = encode_video(tmp_path / "square.mp4", "testsrc=s=96x48")
    path = video_files.run_ffmpeg("-i", square, "-c", "copy", "-aspect", "3:1", tmp_path / name)
    assert decode_frames(path)[0].size == (144, 48)


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotated_anamorphic_planes_match_ffmpeg(tmp_path, degrees):
    plain = encode_video(tmp_path / "plain.mp4", "smptebars=s=96x64,setsar=2,format=yuv422p")
    tag = "-metadata:s:v", f"rotate={degrees}"
    path = video_files.run_ffmpeg("-i", plain, "-c", "copy", *tag, tmp_path / "a.mp4")
    size = (192, 64) if degrees == 180 else (64, 192)
    expected = Image.open(
        video_files.run_ffmpeg("-i", path, "-update", 1, tmp_path / "a.png")
    ).resize(size)
    actual = convert_to_bgr(decode_frames(path, output_bgr=False)[-1])
    assert np.abs(actual[..., ::-1] - np.asarray(expected, int)).mean() < 5


@pytest.mark.parametrize("pixel_format", ["yuv420p", "gray", "pal8", "yuyv422", "rgba", "gray16le"])
def test_odd_sizes_and_other_pixel_formats(tmp_path, pixel_format):
    source = f"smptebars=s=96x64,scale=65:47,setsar=1,format={pixel_format}"
    path = encode_video(tmp_path / "a.nut", source, "-c:v", "rawvideo")
    expected = Image.open(video_files.run_ffmpeg("-i", path, "-update", 1, tmp_path / "a.bmp"))
    actual = convert_to_bgr(decode_frames(path, output_bgr=False)[-1])
    assert np.abs(actual[..., ::-1] - np.asarray(expected.convert("RGB"), int)).mean() < 3


def test_vertical_mirror_matrix_flips_yuv_planes(tmp_path):
    path = encode_video(tmp_path / "a.mp4", "smptebars=s=96x64")
    expected = decode_frames(path, output_bgr=False)[0].array[0][::-1]
    identity, mirror = (struct.pack(">5i", 1 << 16, 0, 0, 0, d << 16) for d in (1, -1))
    head, _, tail = path.read_bytes().rpartition(identity)  # the track's matrix
    path.write_bytes(head + mirror + tail)
    np.testing.assert_array_equal(decode_frames(path, output_bgr=False)[0].array[0], expected)


def test_decoder_process_does_not_load_numpy(color_recognizer, video_path):
    with color_recognizer.stream(video_path):
        (pid,) = video_files.list_decoder_pids()
        assert "_multiarray_umath" not in Path(f"/proc/{pid}/maps").read_text()


def test_metadata_need_not_be_utf8(tmp_path):
    path = encode_video(tmp_path / "a.avi", "testsrc=s=64x48", "-metadata", "title=caf\udce9")
    assert len(decode_frames(path)) == 4


def test_hdr_file_is_tone_mapped_without_timeout(color_recognizer, tmp_path):
    image = Image.open(SAMPLES / "coffee.jpg").resize((96, 64))
    image.save(tmp_path / "a.png")
    to_hlg = (
        "zscale=tin=bt709:pin=bt709:min=gbr:rin=full:t=arib-std-b67:p=bt2020:m=bt2020nc:npl=203"
    )
    filters = f"format=gbrp,{to_hlg}:r=tv,format=yuv420p10le"
    still = "-loop", 1, "-i", tmp_path / "a.png", "-frames:v", 5
    path = video_files.run_ffmpeg(*still, "-vf", filters, "-qp", 0, tmp_path / "hlg.mp4")
    frames = [frame for frame, _ in color_recognizer.stream(path, timeout=0.001)]
    assert len(frames) == 5
    assert np.abs(frames[-1][..., ::-1] - np.asarray(image, int)).mean() < 10


def test_watch_converts_no_frame_to_bgr(invoke_watch, video_path, monkeypatch):
    formats, read_frames = [], StreamGroup.read_frames

    def record_formats(stream):
        for update in read_frames(stream):
            formats.extend([update[0].pixels] if isinstance(update, tuple) else [])
            yield update

    monkeypatch.setattr(StreamGroup, "read_frames", record_formats)
    monkeypatch.delattr(av, "VideoFrame")  # which `convert_to_bgr` needs
    records = video_files.parse_json_lines(invoke_watch(video_path, "--json").stdout)
    assert [record["label"] for record in records] == video_files.EXPECTED_LABELS
    assert formats == ["i420"] * 60


def test_roi_scales_with_resolution_and_rejects_other_aspect_ratio(color_recognizer, tmp_path):
    two_colors = np.hstack([synthetic.create_frame("red"), synthetic.create_frame("blue")])[
        ..., ::-1
    ]
    Image.fromarray(two_colors).save(tmp_path / "a.png")
    sizes = "128x48", "256x96", "96x96", "64x24"
    parts = [
        video_files.run_ffmpeg(
            "-i", tmp_path / "a.png", "-vf", f"scale={s},setsar=1", tmp_path / f"{s}.h264"
        )
        for s in sizes
    ]
    with color_recognizer.stream(
        concatenate_files(tmp_path / "a.h264", parts), roi=(64, 0, 128, 48)
    ) as stream:
        frames, results = zip(
            *(u for u in stream.read_frames() if isinstance(u, tuple)), strict=True
        )
    assert [result.label for result in results] == ["blue", "blue", None, "blue"]
    assert "aspect ratio" in results[2].error
    assert [frame.box for frame in frames[1:]] == [(128, 0, 256, 96), None, (32, 0, 64, 24)]
