"""The frames that the cameras serve. The system's Python imports this, so it has no dependency."""

import time

FPS, BITS, BAR_HEIGHT = 30, 16, 16


def get_frame_counter():
    return int(time.monotonic() * FPS)


def generate_frames(width, height):
    """Yield each frame as RGB bytes, at the start of its interval."""
    # Wide enough to survive a resize to 16 pixels; narrower stripes would make a blank frame.
    row = (b"\xff\x20\x20" * (width // 8) + b"\xc0\x00\x00" * (width // 8)) * 4
    stripes = row * (height - BAR_HEIGHT)
    while True:
        counter = get_frame_counter() + 1
        time.sleep(max(0, counter / FPS - time.monotonic()))
        bars = (bytes([255 * (counter >> bit & 1)]) * (3 * width // BITS) for bit in range(BITS))
        yield b"".join(bars) * BAR_HEIGHT + stripes
