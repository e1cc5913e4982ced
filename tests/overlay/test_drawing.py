import os
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lcsdk import Result
from lcsdk.overlay import drawing, fonts
from lcsdk.overlay.drawing import draw_overlay
from lcsdk.overlay.video_writer import AsyncVideoWriter
from tests.support import requirements, video_files

BLACK = np.zeros((360, 640, 3), np.uint8)


def create_known_result(label="cat", score=2.0, threshold=1.0):
    return Result(True, label, 7, score, threshold)


def find_bounding_box(image, color):
    """Return the top, left, bottom and right of the pixels of `color`."""
    points = np.argwhere((image == color).all(axis=2))
    return *points.min(axis=0), *(points.max(axis=0) + 1)


def test_overlay_renders_every_field_on_a_copy():
    images = [
        draw_overlay(BLACK, create_known_result(), 30),
        draw_overlay(BLACK, create_known_result("dog"), 30),
        draw_overlay(BLACK, create_known_result(score=3), 30),
        draw_overlay(BLACK, create_known_result(threshold=-1), 30),
        draw_overlay(BLACK, create_known_result(), 12),
        draw_overlay(BLACK, Result(False, "cat", 7, 2, 1), 30),
        draw_overlay(BLACK, Result(False, "cat", 7, 2, 1, blank=True), 30),
        draw_overlay(BLACK, Result.from_error("NaN"), 30),
    ]
    assert len({image.tobytes() for image in images}) == len(images)
    assert not BLACK.any()


def test_unknown_overlay_omits_closest_class():
    first, second = (draw_overlay(BLACK, Result(False, name, 7, 0, 1)) for name in ("cat", "dog"))
    np.testing.assert_array_equal(first, second)


@given(st.integers(24, 900), st.integers(24, 900), st.text("aW ", min_size=1, max_size=300))
def test_text_fits_frame_and_is_legible(height, width, label):
    image = draw_overlay(
        np.zeros((height, width), np.uint8), create_known_result(f"W{label}", -1.2345e-30), 1000
    )
    top, left, bottom, right = find_bounding_box(image, drawing.KNOWN_COLOR)
    assert bottom - top >= 32
    assert right < image.shape[1]
    assert image[top:bottom, left:right].min(axis=2).max() > 200


def test_text_scales_with_frame():
    top, _, bottom, _ = find_bounding_box(
        draw_overlay(np.zeros((2160, 3840, 3), np.uint8), create_known_result()),
        drawing.KNOWN_COLOR,
    )
    assert bottom - top > 2160 / 10


def test_overlay_outlines_roi():
    image = draw_overlay(BLACK, create_known_result(), roi=(400, 200, 500, 300))[150:]
    assert find_bounding_box(image, drawing.KNOWN_COLOR) == pytest.approx(
        (50, 400, 150, 500), abs=3
    )


@pytest.mark.parametrize("pair", ["éñ", "猫犬", "жя", "قس", "שם"])
def test_overlay_renders_non_ascii_labels(pair):
    requirements.require_program("fc-match")
    if not fonts.can_render_text(pair):
        requirements.skip_or_fail(f"needs a font that has {pair}")
    # A font that lacks them draws the same box for both.
    assert (
        draw_overlay(BLACK, create_known_result(pair[0]))
        != draw_overlay(BLACK, create_known_result(pair[1]))
    ).any()


@pytest.mark.parametrize("fontconfig", [True, False])
def test_unrenderable_label_falls_back_to_class_index(monkeypatch, caplog, fontconfig):
    if not fontconfig:
        monkeypatch.setattr(shutil, "which", lambda _: None)
    unassigned = chr(0x50000 + fontconfig)
    np.testing.assert_array_equal(
        draw_overlay(BLACK, create_known_result(unassigned)),
        draw_overlay(BLACK, create_known_result("class 7")),
    )
    assert "fonts-noto" in caplog.text


def test_video_writer_accepts_unusual_directory_name(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9 %d") / "a.mp4"
    recording = AsyncVideoWriter(path)
    recording.write(BLACK, 30)
    recording.close()
    assert len(video_files.read_video(path.rename(tmp_path / "a.mp4"))) == 1


def test_live_recording_follows_timestamps_across_size_change(tmp_path):
    recording = AsyncVideoWriter(tmp_path / "a.mp4")
    for timestamp in [0, 0.2, 0.4, 0.401, 1, 500, 500.5]:
        recording.write(BLACK[:: 1 if timestamp < 1 else 2], 30, timestamp)
        recording._pending.result()
    recording.close()
    assert len(video_files.read_video(tmp_path / "a.mp4")) == 31 + 16
