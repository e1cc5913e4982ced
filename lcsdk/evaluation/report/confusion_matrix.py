"""The confusion matrix as an HTML table, with a row and a column for unknown."""

from collections.abc import Sequence
from html import escape

from lcsdk.evaluation.confusion import ClassOutcomes, Confusion
from lcsdk.evaluation.metrics import UNKNOWN
from lcsdk.evaluation.report.markup import render_container, render_heading

MAX_CLASS_COUNT = 20

_MAX_HORIZONTAL_HEADER_COUNT = 5
_CORRECT_RGB, _ERROR_RGB = (0, 114, 178), (213, 94, 0)


def render_confusion_matrix(
    confusion: Confusion, outcomes: Sequence[ClassOutcomes], labels: Sequence[str]
) -> str:
    """With over `MAX_CLASS_COUNT` labels, show a selection and merge the others into one class."""
    note = "Rows are true classes and columns are decisions. Shading is the fraction of the row."
    if len(labels) <= MAX_CLASS_COUNT:
        classes = list(range(len(labels)))
    else:
        classes = _select_classes(confusion, outcomes)
        note += f" Of {len(labels):,} classes, it shows the {len(classes)} most confused."
    has_others = len(classes) < len(labels)
    names = [*(labels[index] for index in classes), *["other classes"] * has_others, "unknown"]
    positions = {index: position for position, index in enumerate(classes)} | {UNKNOWN: -1}
    counts = [[0] * len(names) for _ in names]
    for truth, row in confusion.items():
        for predicted, count in row.items():
            counts[positions.get(truth, -2)][positions.get(predicted, -2)] += count

    header = "".join(f"<th>{_render_label(name)}</th>" for name in names)
    rows_html = []
    for row_index, (name, row_counts) in enumerate(zip(names, counts, strict=True)):
        # The merged class's diagonal cell holds both correct and wrong decisions.
        is_merged = has_others and row_index == len(classes)
        cells = (
            _render_cell(count, sum(row_counts), None if is_merged else True)
            if column_index == row_index
            else _render_cell(count, sum(row_counts), False)
            for column_index, count in enumerate(row_counts)
        )
        rows_html.append(f"<tr><th>{_render_label(name)}</th>{''.join(cells)}</tr>")
    table = (
        f"<table><thead><tr><td></td>{header}</tr></thead>"
        f"<tbody>{''.join(rows_html)}</tbody></table>"
    )
    css_class = "scroll matrix" + " small" * (len(labels) <= _MAX_HORIZONTAL_HEADER_COUNT)
    return render_heading("Confusion matrix", note) + render_container(css_class, [table])


def _select_classes(confusion: Confusion, outcomes: Sequence[ClassOutcomes]) -> list[int]:
    """Return the pairs of classes that are confused most often, then the classes of `outcomes`."""
    pairs = sorted(
        (-count, truth, predicted)
        for truth, row in confusion.items()
        for predicted, count in row.items()
        if truth != predicted and UNKNOWN not in (truth, predicted)
    )
    candidates = [index for _, *pair in pairs for index in pair]
    candidates += [entry.class_index for entry in outcomes]
    return list(dict.fromkeys(candidates))[:MAX_CLASS_COUNT]


def _render_label(label: str) -> str:
    return f'<span title="{escape(label)}">{escape(label)}</span>'


def _render_cell(count: int, row_total: int, is_correct: bool | None) -> str:
    if not count or is_correct is None:
        return f"<td>{count or ''}</td>"
    # Mixed with white, not transparent: the unknown column stays above the others when scrolled.
    weight, rgb = 0.1 + 0.5 * count / row_total, _CORRECT_RGB if is_correct else _ERROR_RGB
    color = "#" + bytes(round(255 + weight * (value - 255)) for value in rgb).hex()
    return f'<td style="background-color:{color}">{count}</td>'
