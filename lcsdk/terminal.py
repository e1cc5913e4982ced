"""Terminal output: progress bars, and escaping of control characters."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def show_progress(
    items: Iterable[Item], total: int | None, description: str = ""
) -> Iterator[Item]:
    """Yield `items`, with a progress bar on standard error if it is a terminal, after 1 s."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield from items
        return
    from tqdm import tqdm  # slow to import

    yield from tqdm(items, description, total, leave=False, unit=" images", delay=1)


def escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that `text` cannot inject lines or escape sequences."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
