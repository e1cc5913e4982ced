"""Selects a font that covers a label's characters."""

import shutil
import subprocess
from functools import lru_cache

from PIL import ImageFont

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def can_render_text(text: str) -> bool:
    return text.isascii() or _find_system_font(text) is not None


def select_font(text: str, size: int) -> Font:
    return _load_font(None if text.isascii() else _find_system_font(text), size)


@lru_cache(32)
def _load_font(face: tuple[str, int] | None, size: int) -> Font:
    return ImageFont.truetype(face[0], size, face[1]) if face else ImageFont.load_default(size)


@lru_cache(1024)
def _find_system_font(text: str) -> tuple[str, int] | None:
    """Return a font's path and face index. Pillow's default font covers little beyond ASCII."""
    if not shutil.which("fc-match"):
        return None
    code_points = {ord(character) for character in text if character != " "}
    charset = " ".join(f"{code_point:x}" for code_point in code_points)
    pattern = f"sans-serif:scalable=true:color=false:charset={charset}"
    fields = subprocess.run(
        ["fc-match", "--format", "%{file}\n%{index}\n%{charset}", pattern],
        capture_output=True,
        text=True,
    ).stdout.split("\n")
    if len(fields) != 3:
        return None
    # fc-match returns its best match even if that lacks the characters.
    path, index, charset = fields
    spans = [[int(end, 16) for end in span.split("-")] for span in charset.split()]
    covered = all(
        any(span[0] <= code_point <= span[-1] for span in spans) for code_point in code_points
    )
    return (path, int(index)) if covered else None
