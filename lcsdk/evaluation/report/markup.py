"""HTML elements. Every text argument is escaped; arguments named `*_html` are not."""

from collections.abc import Iterable, Sequence
from html import escape

from lcsdk.evaluation.tables import Table


def render_element(tag: str, text: str, css_class: str = "") -> str:
    attribute = f' class="{css_class}"' if css_class else ""
    return f"<{tag}{attribute}>{escape(text)}</{tag}>"


def render_heading(title: str, note: str = "") -> str:
    return render_element("h2", title) + (render_element("p", note, "note") if note else "")


def render_container(css_class: str, children_html: Iterable[str]) -> str:
    return f'<div class="{css_class}">{"".join(children_html)}</div>'


def render_notes(notes: Sequence[str]) -> str:
    items = "".join(render_element("li", note) for note in notes)
    return f'<ul class="notes">{items}</ul>' if notes else ""


def render_table(table: Table, css_class: str = "", max_row_count: int | None = None) -> str:
    """Rows after the first `max_row_count` are collapsed."""

    def render_rows(rows: Iterable[Iterable[str]]) -> str:
        header = "".join(render_element("th", column) for column in table.columns)
        body = "".join(
            f"<tr>{''.join(render_element('td', cell) for cell in row)}</tr>" for row in rows
        )
        element = f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
        return render_container(f"scroll {css_class}", [element])

    html = render_heading(table.title, table.note) + render_rows(table.rows[:max_row_count])
    if max_row_count is not None and (collapsed := table.rows[max_row_count:]):
        summary = render_element("summary", f"The other {len(collapsed):,}")
        html += f"<details>{summary}{render_rows(collapsed)}</details>"
    return html
