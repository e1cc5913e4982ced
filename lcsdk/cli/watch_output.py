"""Prints the output lines of `lcsdk watch`."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from lcsdk.cli import output
from lcsdk.result import Result
from lcsdk.streaming import Event, Status
from lcsdk.streaming.source_state import SourceState
from lcsdk.terminal import escape_control_characters


class Printer:
    """Prints either events or frames. With several `sources`, each row names its own."""

    def __init__(self, sources: Mapping[str, SourceState], events: bool, as_json: bool) -> None:
        self._sources, self._prints_events, self._as_json = sources, events, as_json
        self._name_width = max(len("source"), *map(len, sources)) + 2

    def print_header(self) -> None:
        name = self._format_name("source")
        if self._prints_events and not self._as_json:
            print(f"{'time':<25}{name}event")
        elif not self._as_json:
            print(output.HEADING.replace("source", f"{name}  frame  time"))

    def print_result(self, result: Result) -> None:
        if self._prints_events:
            return
        name = str(result.source)
        if self._as_json:
            record = output.build_record(name, result)
            record |= {"frame": result.frame, "time": result.time}
            line = json.dumps(record | {"reused": True} if result.reused else record)
        else:
            time = self._format_time(name, result.time or 0)
            position = f"{self._format_name(name)}{result.frame:>7}  {time}"
            line = output.format_row(
                f"{position}  {result.error}" if result.error else position, result
            )
        print(line, flush=True)

    def print_status(self, status: Status) -> None:
        if self._as_json and not (self._prints_events or status.connected):
            record = {"source": status.source, "error": status.reason, "time": status.time}
            print(json.dumps(record), flush=True)

    def print_event(self, event: Event, fields: dict[str, Any]) -> None:
        if not self._prints_events:
            return
        if self._as_json:
            print(json.dumps(event.to_dict() | fields), flush=True)
            return
        description = {
            "known": f"a known {event.label} appeared",
            "unknown": "an unknown appeared" + (f", saved as {fields['kept']}" if fields else ""),
            "background": "the scene is empty",
        }.get(event.kind, f"{event.kind}: {event.reason}")
        name = str(event.source)
        line = f"{self._format_time(name, event.time):<25}{self._format_name(name)}{description}"
        print(escape_control_characters(line), flush=True)

    def _format_name(self, name: str) -> str:
        return name.ljust(self._name_width) if len(self._sources) > 1 else ""

    def _format_time(self, name: str, seconds: float) -> str:
        source = self._sources[name]
        if source.live or not source.connected:
            return datetime.fromtimestamp(seconds).isoformat(" ", "milliseconds")
        return f"{seconds:.3f} s"
