"""Per-object fork handlers: a child inherits locks and thread pools, but not their threads."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

Owner = TypeVar("Owner")

_handlers: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


def register_fork_handler(owner: Owner, handler: Callable[[Owner], None]) -> None:
    """Call `handler(owner)` in each forked child, until `owner` is garbage collected."""
    _handlers[owner] = handler


def _run_fork_handlers() -> None:
    for owner, handler in list(_handlers.items()):
        handler(owner)


os.register_at_fork(after_in_child=_run_fork_handlers)


def leak_reference(value: object) -> None:
    """Prevent the destruction of `value`, even at interpreter shutdown."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
