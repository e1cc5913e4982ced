"""Draws a decision on a copy of its frame."""

import logging
import unicodedata
from functools import cache, lru_cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from lcsdk.images.frame import Frame
from lcsdk.images.regions import BoxLike, crop_boxes
from lcsdk.overlay.fonts import can_render_text, select_font
from lcsdk.result import Result

log = logging.getLogger("lcsdk")

ImageArray = NDArray[np.uint8]
Color = tuple[int, int, int]

# BGR, each dark enough for white text.
KNOWN_COLOR, UNKNOWN_COLOR, ERROR_COLOR, _PANEL_COLOR = (
    (70, 120, 10),
    (0, 85, 190),
    (40, 25, 180),
    (32, 32, 32),
)
# A smaller frame is upscaled, so that the text is legible.
_MIN_WIDTH, _MIN_HEIGHT = 320, 120
_MIN_FONT_SIZE = 12


def draw_overlay(
    frame: ImageArray, result: Result, fps: float = 0, roi: BoxLike | None = None
) -> ImageArray:
    """Return a BGR copy of the BGR or gray `frame` with the label, score and frame rate."""
    if result.error is not None:
        return draw_error_overlay(frame, "error", result.error)
    color = KNOWN_COLOR if result.known else UNKNOWN_COLOR
    image = _create_canvas(frame)
    if roi is not None:
        scale = image.shape[1] / frame.shape[1]
        x1, y1, x2, y2 = (
            round(scale * x) for x in crop_boxes(Frame.wrap_array(frame), [roi])[0].box or ()
        )
        line_width = max(2, _compute_font_size(image) // 8)
        region = image[y1:y2, x1:x2]
        region[:line_width] = region[-line_width:] = region[:, :line_width] = region[
            :, -line_width:
        ] = color
    detail = f"score {result.score:.4g}    threshold {result.threshold:.4g}"
    detail = "blank image" if result.blank else detail
    if fps:
        detail += f"    {fps:.{0 if fps >= 10 else 1}f} fps"
    title = (
        _get_renderable_label(result.label, result.index) if result.label is not None else "unknown"
    )
    return _draw_caption(image, title, color, detail)


def draw_error_overlay(frame: ImageArray, title: str, reason: str) -> ImageArray:
    """Return a copy of `frame` with an error message, dimmed because the frame can be stale."""
    return _draw_caption(_create_canvas(frame) // 3, title, ERROR_COLOR, reason)


def _create_canvas(frame: ImageArray) -> ImageArray:
    image = np.dstack([frame] * 3) if frame.ndim == 2 else frame.copy()
    height, width = frame.shape[:2]
    if (scale := max(_MIN_WIDTH / width, _MIN_HEIGHT / height)) > 1:
        size = round(width * scale), round(height * scale)
        return np.array(Image.fromarray(image).resize(size, Image.Resampling.NEAREST))
    return image


def _compute_font_size(image: ImageArray) -> int:
    height, width = image.shape[:2]
    return int(max(20, min(height // 13, width // 16)))


def _draw_caption(image: ImageArray, title: str, color: Color, detail: str) -> ImageArray:
    size, width = _compute_font_size(image), image.shape[1]
    top = margin = size // 3
    for text_box in (
        _render_cached_text_box(title, size, width - 2 * margin, color),
        _render_text_box(detail, size * 2 // 3, width - 2 * margin, _PANEL_COLOR),
    ):
        image[top : top + text_box.shape[0], margin : margin + text_box.shape[1]] = text_box
        top += text_box.shape[0]
    return image


def _render_text_box(text: str, size: int, max_width: int, color: Color) -> ImageArray:
    """Render white text on `color`. Shrink it, then truncate it, to fit `max_width`."""
    padding, height, full_text = size // 3, size * 8 // 5, text
    max_width -= 2 * padding
    font = select_font(full_text, size)
    if (length := font.getlength(text)) > max_width:
        font = select_font(
            full_text, max(_MIN_FONT_SIZE, size // 2, int(size * max_width / length) - 1)
        )
        character_count = len(text)
        while (length := font.getlength(text)) > max_width:
            character_count = min(character_count - 1, int(character_count * max_width / length))
            text = full_text[:character_count] + "..."
    text_box = Image.new("RGB", (int(length) + 2 * padding, height), color)
    ImageDraw.Draw(text_box).text((padding, height / 2), text, "white", font, anchor="lm")
    return np.asarray(text_box)


_render_cached_text_box = lru_cache(16)(_render_text_box)


@cache
def _get_renderable_label(label: str, index: int) -> str:
    text = " ".join(unicodedata.normalize("NFC", label).split())
    if can_render_text(text):
        return text
    log.warning(
        "no installed font can render %r, so it is drawn as 'class %d'. Install fontconfig "
        "and a font for its script, such as Debian's fonts-noto-core or fonts-noto-cjk",
        label,
        index,
    )
    return f"class {index}"
