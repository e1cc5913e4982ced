"""Compares class names, and lists them in messages."""

import unicodedata
from collections.abc import Sequence

_MAX_LISTED_NAMES = 20


def fold_name(name: str) -> str:
    """macOS writes accents decomposed, and its file system ignores letter case."""
    return unicodedata.normalize("NFC", name).casefold()


def format_names(names: Sequence[str]) -> str:
    hidden_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + f" and {hidden_count} more" * (hidden_count > 0)
