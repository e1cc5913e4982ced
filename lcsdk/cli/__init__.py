"""The `lcsdk` command."""

from lcsdk.cli.entry_point import main

__all__ = ["main"]
