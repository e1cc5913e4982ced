"""Markdown result tables, printed row by row, and formatting of values against targets."""


class Table:
    def __init__(self, title: str, *columns: str) -> None:
        print(f"\n### {title}\n")
        self.print_row(*columns)
        self.print_row(*["---"] * len(columns))

    def print_row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def format_min_target(value: float, target: float | None, template: str = "{:.2f}x") -> str:
    """Format `value` and whether it is at least `target`."""
    if target is None:
        return template.format(value)
    return _format_comparison(value, target, value >= target, template)


def format_max_target(value: float, target: float, template: str = "{:.1%}") -> str:
    """Format `value` and whether it is at most `target`."""
    return _format_comparison(value, target, value <= target, template)


def _format_comparison(value: float, target: float, is_met: bool, template: str) -> str:
    return f"{template.format(value)} ({'meets' if is_met else 'MISSES'} {template.format(target)})"
