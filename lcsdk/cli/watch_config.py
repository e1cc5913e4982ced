"""Reads the sources and options of `lcsdk watch` from its arguments and from a TOML file."""

import os
import re
import sys
from collections.abc import Sequence
from typing import Any

import click

from lcsdk.errors import SettingError
from lcsdk.storage.filesystem import expand_path
from lcsdk.streaming.options import SourceConfig
from lcsdk.streaming.stream import NamedSources
from lcsdk.video.redaction import redact_process_argument

_MAX_FILE_BYTES = 1 << 20
_TYPES: dict[str, tuple[type, ...]] = {
    "true or false": (bool,),
    "an integer": (int,),
    "a number": (int, float),
    "a string": (str,),
    "a string or a camera index": (str, int),
    "a table": (dict,),
}
_ROI_TYPE = "[x1, y1, x2, y2]"
_SOURCE_KEYS = {"source": "a string or a camera index", "roi": _ROI_TYPE, "hold": "a number"}


def parse_source_arguments(arguments: Sequence[str]) -> NamedSources:
    """Split each `[NAME=]SOURCE`, and mask its secrets in the process's command line."""
    sources: NamedSources = []
    for argument in arguments:
        # Before the first "=" of a URL there is one of :?@, and of a pipeline a space or "!".
        excluded = r"\s!" if "!" in argument else ""
        match = re.fullmatch(rf"([^=:?@{excluded}]+)=(.*)", argument, re.DOTALL)
        name, source = (
            match.groups() if match and not os.path.lexists(argument) else (None, argument)
        )
        redact_process_argument(source)
        sources.append((name, SourceConfig(source)))
    if "!" in arguments:
        raise SettingError("a GStreamer pipeline must be one argument: put it in quotes")
    return sources


def load_config(context: click.Context, _: click.Parameter, path: str | None) -> NamedSources:
    """Make the file's options the defaults of `context`, and return its sources."""
    if path is None:
        return []
    table = _read_toml(path)
    options = {
        option.opts[0].lstrip("-").replace("-", "_"): option
        for option in context.command.params
        if isinstance(option, click.Option) and option.opts != ["--config"]
    }
    types = {key: _describe_type(option) for key, option in options.items()}
    _validate_table(table, {**types, "sources": "a table"}, path, "")
    sources: NamedSources = []
    for name, entry in table.pop("sources", {}).items():
        _validate_table({name: entry}, {name: "a table"}, path, "sources.")
        _validate_table(entry, _SOURCE_KEYS, path, f"sources.{name}.")
        if "source" not in entry:
            raise SettingError(f"{path}: sources.{name} has no `source`")
        if not 0 <= entry.get("hold", 0) < float("inf"):
            raise SettingError(
                f"{path}: sources.{name}.hold must be 0 or more; got {entry['hold']}"
            )
        sources.append((name, SourceConfig(**entry)))
    if "roi" in table:
        table["roi"] = [",".join(map(str, table["roi"]))]
    context.default_map = {str(options[key].name): value for key, value in table.items()}
    return sources


def _read_toml(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        with expand_path(path).open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise SettingError(f"{path} is larger than the limit of {_MAX_FILE_BYTES} bytes")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise SettingError(f"cannot read {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise SettingError(f"{path} is not valid TOML in UTF-8: {error}") from None


def _describe_type(option: click.Option) -> str:
    if option.name == "roi":
        return _ROI_TYPE
    if option.is_flag:
        return "true or false"
    if isinstance(option.type, click.types.IntParamType):
        return "an integer"
    return "a number" if isinstance(option.type, click.types.FloatParamType) else "a string"


def _validate_table(table: dict[str, Any], types: dict[str, str], path: str, prefix: str) -> None:
    """The messages omit the values, which can contain passwords."""
    for key, value in table.items():
        if key not in types:
            raise SettingError(
                f"{path}: unknown key {prefix + key!r}; the keys are {', '.join(sorted(types))}"
            )
        if not (_is_box(value) if types[key] == _ROI_TYPE else type(value) in _TYPES[types[key]]):
            raise SettingError(f"{path}: {prefix}{key} must be {types[key]}")


def _is_box(value: Any) -> bool:
    if not (isinstance(value, list) and [type(x) in (int, float) for x in value] == [True] * 4):
        return False
    return bool(value[0] < value[2] and value[1] < value[3])
