"""Parses class names from a sequence, or from a text, CSV or JSON file."""

import ast
import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lcsdk.errors import ModelError
from lcsdk.storage.filesystem import StrPath, expand_path

MAX_LABEL_FILE_BYTES = 16 << 20

JSON_KEYS = ("id2label", "labels", "classes", "class_names", "names", "label2id", "class_to_idx")
# Headers of a name column, in order of priority.
_NAME_HEADERS = ("displayname", "classname", "labelname", "signname", "name", "label", "class")
_CLASS_ID_HEADER_PATTERN = re.compile(
    r"(class|label|category|output|target)(id|idx|index|no|num|number)"
)
_ID_HEADERS = ("id", "index", "idx")
_OTHER_HEADERS = ("category", "categories", *_ID_HEADERS)
# These denote the index only if their column holds integers and another holds text.
_POSSIBLE_ID_HEADERS = ("label", "class", "category", "target", "output", "no", "nr", "number")
_INTEGER_PATTERN = re.compile(r"-?\d{1,18}(\.0+)?")
_DASHES = "-\N{EN DASH}\N{EM DASH}"
_INDEX_PREFIX_PATTERN = re.compile(
    rf"[\[(]?(\d{{1,9}})"
    rf"(\s*(?:[-=]>|[:,;=|\t])\s*|\s+[{_DASHES}]\s+|[{_DASHES}]\s*(?=\D)|[.)\]]?\s+)(\S.*)"
)
_INDEX_SUFFIX_PATTERN = re.compile(rf"(.*?[^\s:,;=])(\s+[{_DASHES}]\s+|[\s:,;=]{{1,9}})(\d{{1,9}})")
_QUOTED_PATTERN = re.compile(r"""\s*(["'])((?:(?!\1).)+)\1\s*[,;]?""")


def read_labels(source: Sequence[str] | StrPath, class_count: int) -> tuple[str, ...]:
    """Return exactly `class_count` names, in output order."""
    origin = os.fspath(source) if isinstance(source, str | os.PathLike) else "labels"
    try:
        if isinstance(source, str | os.PathLike):
            names = _parse_file(expand_path(source), class_count)
        else:
            names = extract_names(source)
    except UnicodeDecodeError:
        raise ModelError(f"{origin} is not UTF-8 text: save it as UTF-8") from None
    except (OSError, ValueError, RecursionError, csv.Error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ModelError(f"cannot read {origin}: {reason}") from error
    if len(names) != class_count:
        hint = "; if output 0 is a background class, add a name for that"
        raise ModelError(
            f"{origin} has {len(names)} names, but the model has {class_count} outputs"
            + hint * (class_count == len(names) + 1)
        )
    names = [" ".join(name.split()) for name in names]
    if "" in names:
        raise ModelError(f"{origin} has no name for class {names.index('')}")
    return tuple(names)


def read_imagenet_labels() -> list[str]:
    path = Path(__file__).parents[1] / "data" / "imagenet_classes.txt"
    return path.read_text(encoding="utf-8").splitlines()


def extract_names(value: Any) -> list[str]:
    """Return the names in a list, an index-name mapping, or a configuration that holds one."""
    if isinstance(value, Mapping):
        for key in JSON_KEYS:
            if isinstance(value.get(key), list | dict):
                return extract_names(value[key])
        # In torchvision's {"0": 0, "1": 1, "10": 2, ...} the keys are names, though numeric.
        is_by_name = all(isinstance(k, str) and isinstance(v, int) for k, v in value.items())
        if _are_integers(map(str, value)) and not (
            is_by_name and _parse_indices(list(value.values()))
        ):
            return _sort_by_index(list(value), [_parse_name(name) for name in value.values()])
        return _sort_by_index(list(value.values()), [_parse_name(name) for name in value])
    if isinstance(value, str | set | frozenset) or not isinstance(value, Iterable):
        raise ValueError("expected a list of names, or a mapping between indices and names")
    items = list(value)
    if items and all(isinstance(item, dict) for item in items):
        headers = list(items[0])
        rows = [[_parse_name(item.get(header, "")) for header in headers] for item in items]
        return _parse_table([headers, *rows], len(items))
    return [_parse_name(item) for item in items]


def _parse_name(value: Any) -> str:
    if isinstance(value, list | tuple) and value:
        value = value[-1]  # Keras pairs each name with its WordNet id
    if value is None or isinstance(value, dict | list | tuple):
        raise ValueError(f"expected a name; got {value!r:.40}")
    return str(value)


def _parse_file(path: Path, class_count: int) -> list[str]:
    if path.stat().st_size > MAX_LABEL_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_LABEL_FILE_BYTES >> 20} MB")
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as UTF-8")
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        raise ValueError("YAML is not read; save the names as text, one per line")
    if re.match(r"\s*(\[\s*'|\{\s*['\d])", text):
        return extract_names(_parse_python_literal(text))
    if suffix == ".json" or re.match(r'\s*(\{|\[\s*["{\[])', text):
        return extract_names(json.loads(text))
    if suffix in (".csv", ".tsv"):
        return _parse_table(_split_rows(text), class_count)
    return _parse_lines(text, class_count)


def _parse_python_literal(text: str) -> Any:
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(
            f"it starts as a Python list or dictionary, but is invalid: {error}"
        ) from None


def _parse_lines(text: str, class_count: int) -> list[str]:
    lines = [line for raw in text.split("\n") if (line := raw.strip(" \t\x1a\xa0"))]
    if len(lines) != class_count:
        lines = [line for line in lines if not line.startswith("#")]
    if len(lines) == 1 < class_count:
        return _parse_table(_split_rows(lines[0]), class_count)
    has_header = len(lines) == class_count + 1 and _is_header(
        re.split(r"[,;\t]|\s(?=\S+$)", lines[0])
    )
    if len(lines) == class_count:
        _reject_header_row(re.split(r"[,;\t]", lines[0]), class_count)
    if has_header or all(re.match(r"(\d+\s*[,;\t]\s*){2}\S", line) for line in lines):
        rows = _split_rows("\n".join(lines))
        if len({len(row) for row in rows}) == 1 and len(rows[0]) > 1:
            return _parse_table(rows, class_count)
    if has_header:
        del lines[0]
    return _apply_numbering(lines)


def _apply_numbering(lines: list[str]) -> list[str]:
    """Return the names in `lines`, ordered by their numbers if each line has one."""
    lines = _strip_punctuation(lines)
    numbered = [m.groups() for line in lines if (m := _INDEX_PREFIX_PATTERN.fullmatch(line))]
    suffixed = [m.groups()[::-1] for line in lines if (m := _INDEX_SUFFIX_PATTERN.fullmatch(line))]
    # "class 0" and "class 1" are names, but "cat 0" and "dog 1" are numbered.
    for matches in numbered, suffixed if len({name for *_, name in suffixed}) == len(lines) else []:
        if not matches or len(matches) != len(lines):
            continue
        numbers, separators, names = zip(*matches, strict=True)
        values = list(map(int, numbers))
        # "1 euro" and "2-door" are names, but "0 cat" and "1. cat" are numbered.
        is_numbered = min(values) == 0 or not {" ", *_DASHES} & set(separators)
        # Indices with a gap or a repeat are an error, but "0 degrees" and "90 degrees" are names.
        is_near_range = min(values) <= 1 and max(values) < 2 * len(lines)
        is_text = not all(name[0].isdigit() for name in names)
        if is_numbered and (_parse_indices(numbers) or (is_near_range and is_text)):
            return _sort_by_index(numbers, _strip_punctuation(list(names)))
    return lines


def _strip_punctuation(lines: list[str]) -> list[str]:
    """Remove the bullets, quotes and commas of a list that was pasted from code or a document."""
    if all(re.match(r"[-*\N{BULLET}]\s+\S", line) for line in lines):
        lines = [line[1:].lstrip() for line in lines]
    if len(lines) > 1 and all(re.search(r"\S\s*[,;]$", line) for line in lines[:-1]):
        lines = [re.sub(r"(?<=.)[,;]$", "", line) for line in lines]
    return [match[2] if (match := _QUOTED_PATTERN.fullmatch(line)) else line for line in lines]


def _reject_header_row(first: list[str], class_count: int) -> None:
    """Raise if the first row is a header: read as a class, it would shift every name by one."""
    if any(first) and all(_is_header([cell]) for cell in first if cell):
        raise ValueError(
            f"{','.join(first)!r} looks like a header, which leaves {class_count - 1} names for "
            f"{class_count} outputs. Add the missing name or, if it is a class, a header above"
        )


def _split_rows(text: str) -> list[list[str]]:
    """Split at the delimiter that gives the most rows of two or more cells."""
    text = re.sub(r"\A(?i:sep)=.\n", "", text).rstrip("\x1a\n")

    def split_at(delimiter: str) -> list[list[str]]:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        return [cells for row in reader if any(cells := [cell.strip() for cell in row])]

    rows = max(map(split_at, "\t;,|"), key=lambda rows: sum(len(row) > 1 for row in rows))
    # A delimiter in only a few rows is part of their names.
    return rows if 2 * sum(len(row) > 1 for row in rows) >= len(rows) else split_at("\x1f")


def _parse_table(rows: list[list[str]], class_count: int) -> list[str]:
    if len(rows) == 1 < class_count:
        return [cell for cell in rows[0] if cell]
    if len(rows) != class_count:
        rows = [row for row in rows if not row[0].startswith("#") or _is_header(row)]
    headers: list[str] = []
    if (start := len(rows) - class_count) > 0 and _is_header(rows[start - 1]):
        headers, rows = rows[start - 1], rows[start:]
    elif (
        len(rows) > 1
        and len(rows[0]) > 1
        and _is_header(rows[0])
        and _parse_indices([row[0] for row in rows[1:]])
    ):
        headers, rows = rows[0], rows[1:]
    if len(rows) != class_count:
        return [row[0] for row in rows]
    if not headers:
        _reject_header_row(rows[0], class_count)

    width = max(map(len, rows))
    padded = (row + [""] * (width - len(row)) for row in rows)
    name_columns = {
        column
        for column, header in enumerate(headers)
        if _normalize_header(header) in _NAME_HEADERS
    }
    columns = {
        column: cells
        for column, cells in enumerate(zip(*padded, strict=True))
        if any(cells) or column in name_columns
    }
    order = _find_index_column(columns, headers) if len(columns) > 1 else None
    candidates = [column for column in columns if column != order]
    if len(candidates) > 1:
        labeled_columns = {
            _normalize_header(header): column
            for column, header in enumerate(headers)
            if column in candidates
        }
        candidates = [
            labeled_columns[header] for header in _NAME_HEADERS if header in labeled_columns
        ][:1]
    if not candidates:
        raise ValueError("cannot tell which column holds the names: give it the header 'name'")
    names = list(columns[candidates[0]])
    if len(columns) == 1:
        return _apply_numbering(names)
    return names if order is None else _sort_by_index(columns[order], names)


def _find_index_column(columns: Mapping[int, Sequence[str]], headers: list[str]) -> int | None:
    """Return the column of output indices, or None if the rows are in output order."""
    numeric = {column: cells for column, cells in columns.items() if _are_integers(cells)}
    raw_headers = {column: headers[column] if column < len(headers) else "" for column in columns}
    keys = {
        column: re.sub(r"^unnamed\d+$", "", _normalize_header(header))
        for column, header in raw_headers.items()
    }
    has_text = len(numeric) < len(columns)
    class_ids = [column for column in columns if _CLASS_ID_HEADER_PATTERN.fullmatch(keys[column])]
    ids = [column for column in columns if keys[column] in _ID_HEADERS]
    ids += [column for column in numeric if has_text and keys[column] in _POSSIBLE_ID_HEADERS]
    for labeled_columns in class_ids, ids:
        # Text, such as WordNet ids, and ascending catalog numbers do not determine the order.
        labeled_columns = [
            column
            for column in labeled_columns
            if any(map(_INTEGER_PATTERN.fullmatch, columns[column]))
        ]
        labeled_columns = [
            column for column in labeled_columns if not _are_catalog_numbers(columns[column])
        ]
        candidates = [column for column in labeled_columns if _parse_indices(columns[column])]
        if candidates:
            break
        if labeled_columns:
            return labeled_columns[0]  # `_sort_by_index` reports its gap
    else:
        if numeric.get(0) and headers and not keys[0] and not _parse_indices(numeric[0]):
            return 0  # the index of a pandas frame from which rows were removed
        candidates = [column for column in numeric if _parse_indices(numeric[column])]
    orders = {tuple(_parse_indices(columns[column]) or ()) for column in candidates}
    if candidates and not labeled_columns and all(keys[column] for column in candidates):
        orders.add(tuple(range(len(columns[candidates[0]]))))  # its header may mean something else
    if len(orders) > 1:
        listing = " or ".join(
            repr(raw_headers[column] or f"column {column + 1}") for column in candidates
        )
        raise ValueError(
            f"cannot tell whether {listing} holds the output index: give that column the header "
            "'class_id'"
        )
    return candidates[0] if candidates else None


def _are_integers(cells: Iterable[str]) -> bool:
    return all(map(_INTEGER_PATTERN.fullmatch, cells))


def _are_catalog_numbers(cells: Sequence[str]) -> bool:
    """Return whether `cells` ascend from beyond the last output index."""
    numbers = [float(cell) for cell in cells] if _are_integers(cells) else [0]
    return numbers[0] > len(cells) and numbers == sorted(numbers)


def _normalize_header(cell: str) -> str:
    return re.sub(r"[\W_]+", "", cell.lower())


def _is_header(cells: Iterable[str]) -> bool:
    known_headers = _NAME_HEADERS + _OTHER_HEADERS
    return any(
        header in known_headers
        or header.removesuffix("s") in known_headers
        or header == "classes"
        or _CLASS_ID_HEADER_PATTERN.fullmatch(header)
        for header in map(_normalize_header, cells)
    )


def _parse_indices(values: Sequence[Any]) -> list[int] | None:
    """Return 0-based indices if `values` is a permutation of 0..n-1 or 1..n, else None."""
    if not all(re.fullmatch(r"\d{1,9}(\.0+)?", str(value)) for value in values):
        return None
    numbers = [int(float(value)) for value in values]
    first = min(numbers, default=0)
    if first > 1 or sorted(numbers) != list(range(first, first + len(numbers))):
        return None
    return [number - first for number in numbers]


def _sort_by_index(numbers: Sequence[Any], names: list[str]) -> list[str]:
    indices = _parse_indices(numbers)
    if indices is None:
        listing = ", ".join(str(number) or "''" for number in numbers)
        raise ValueError(
            f"its indices ({listing:.60}) are not 0 to {len(names) - 1} or 1 to {len(names)}, each "
            "once: number the names by output"
        )
    return [name for _, name in sorted(zip(indices, names, strict=True))]
