"""Render the README image from the bundled samples: python docs/make_overlay.py"""

import time
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

import lcsdk
from lcsdk.images.samples import SAMPLES
from lcsdk.overlay.drawing import draw_overlay

FPS = 30


def generate_frames(name):
    """Yield the sample image `name` at FPS for one second, like a camera."""
    with Image.open(SAMPLES / f"{name}.jpg") as image:
        frame = ImageOps.fit(image.convert("RGB"), (400, 320), Image.Resampling.LANCZOS)
    start = time.monotonic()
    for frame_index in range(FPS + 1):
        time.sleep(max(0, start + frame_index / FPS - time.monotonic()))
        yield frame


def render_panel(recognizer, name):
    (_, first), *_, (frame, last) = recognizer.stream(generate_frames(name))
    overlay = draw_overlay(frame, last, fps=last.frame / (last.time - first.time))
    return np.pad(overlay, ((0, 0), (0, 6), (0, 0)), constant_values=255)


with lcsdk.Recognizer() as recognizer:
    row = np.hstack([render_panel(recognizer, name) for name in ("cat", "coffee", "gravel")])[
        :, :-6
    ]
cv2.imwrite(str(Path(__file__).with_name("overlay.jpg")), row, [cv2.IMWRITE_JPEG_QUALITY, 80])
