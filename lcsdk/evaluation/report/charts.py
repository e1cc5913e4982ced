"""Line charts, box plots and histograms, drawn by matplotlib as inline SVG."""

import io
import math
import re
from collections.abc import Callable, Mapping
from functools import wraps
from html import escape
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from lcsdk.array_types import Float64Array

Parameters = ParamSpec("Parameters")

_BIN_COUNT = 36
_MAX_OUTLIER_COUNT = 100
_DASHED_CURVES = ("openmax", "plain")
# The Okabe-Ito palette, which remains distinct with color blindness, and further colors.
_COLORS = {
    name: color
    for color, names in {
        "#0072b2": ("exp", "known"),
        "#d55e00": ("cubic", "unknown"),
        "#009e73": ("blend", "correct"),
        "#e69f00": ("scale", "incorrect"),
        "#cc79a7": ("softmax", "adversarial"),
        "#56b4e9": ("gen",),
        "#8c564b": ("fdbd",),
        "#9a9a00": ("nearest",),
        "#7b3fd4": ("detector", "fooling"),
        "#b2182b": ("max",),
        "#222222": ("openmax",),
    }.items()
    for name in names
}
_DEFAULT_COLOR = "#888888"
_STYLE = {
    "figure.figsize": (6, 3.7),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "axes.edgecolor": "#b9c0cc",
    "grid.color": "#e6e9ef",
    "legend.frameon": False,
    "svg.fonttype": "none",  # text stays searchable
    "svg.hashsalt": "lcsdk",  # equal data gives an equal file
}


def _as_figure(
    draw: Callable[Concatenate[Axes, Parameters], None],
) -> Callable[Concatenate[str, Parameters], str]:
    """Turn a function that draws on axes into one that takes a caption and returns HTML."""

    @wraps(draw)
    def render(caption: str, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> str:
        # Without pyplot and the user's matplotlibrc, so that no display or TeX is needed.
        with matplotlib.style.context(["default", _STYLE]):
            figure, output = Figure(layout="constrained"), io.StringIO()
            draw(figure.add_subplot(), *args, **kwargs)
            figure.savefig(output, format="svg")
        # The header is not valid inside HTML, and group ids would repeat from chart to chart.
        body = re.sub(r'<g id="[^"]*"', "<g", output.getvalue().partition("</metadata>")[2])
        width, height = figure.get_size_inches() * 72
        return (
            f"<figure><figcaption>{escape(caption)}</figcaption>"
            f'<svg viewBox="0 0 {width:g} {height:g}" role="img" aria-label="{escape(caption)}">'
            f"{body}</figure>"
        )

    return render


@_as_figure
def render_line_chart(
    axes: Axes, /, curves: Mapping[str, tuple[Any, Any]], marker: str = "", **properties: Any
) -> None:
    """`properties` are those of `Axes.set`, such as `xlabel` and `ylim`."""
    for name, (x, y) in curves.items():
        line_style = "--" if name in _DASHED_CURVES else "-"
        axes.plot(x, y, marker + line_style, color=_COLORS.get(name, _DEFAULT_COLOR), label=name)
    axes.set(**properties)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5))


@_as_figure
def render_box_plot(axes: Axes, score: str, groups: Mapping[str, Float64Array]) -> None:
    """Draw quartiles, with whiskers to the last value within 1.5 interquartile ranges."""
    groups = _select_finite(groups)
    for position, (name, values) in enumerate(groups.items()):
        color = _COLORS[name]
        artists = axes.boxplot(
            values,
            positions=[position],
            widths=0.55,
            patch_artist=True,
            manage_ticks=False,
            boxprops={"facecolor": f"{color}38", "edgecolor": color},
            medianprops={"color": color, "linewidth": 2},
            flierprops={"marker": ".", "markeredgecolor": color},
        )
        # Every outlier is an SVG element, so a large dataset shows evenly spaced ones.
        (markers,) = artists["fliers"]
        outliers = np.sort(markers.get_ydata())
        count = min(len(outliers), _MAX_OUTLIER_COUNT)
        indices = np.linspace(0, len(outliers) - 1, count).astype(int)
        markers.set_data(np.full(count, position), outliers[indices])
    axes.set_xticks(range(len(groups)), list(groups))
    axes.set_ylabel(score)


@_as_figure
def render_histogram(
    axes: Axes, score: str, groups: Mapping[str, Float64Array], threshold: float
) -> None:
    groups = _select_finite(groups)
    edges = compute_bin_edges(np.concatenate([[], *groups.values()]), threshold)
    for name, values in groups.items():
        fractions = np.histogram(values, edges)[0] / len(values)
        colors: dict[str, Any] = {"facecolor": f"{_COLORS[name]}38", "edgecolor": _COLORS[name]}
        axes.stairs(fractions, edges, fill=True, linewidth=1.2, label=name, **colors)
    if math.isfinite(threshold):
        label = f"rejected ← {threshold:.5g} → accepted"
        axes.axvline(threshold, color="#222222", linestyle="--", label=label)
    axes.set(xlabel=score, ylabel="fraction of the group")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if groups:
        axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, columnspacing=1)


def compute_bin_edges(scores: Float64Array, threshold: float) -> Float64Array:
    """Return equal bins with an edge on `threshold`, so that no bar holds both decisions."""
    values = np.append(scores, threshold if math.isfinite(threshold) else scores[:1].sum())
    low, high, origin = values.min(), values.max(), values[-1]
    width = max((high - low) / _BIN_COUNT, 1e-6 * abs(origin)) or 1
    first, last = math.floor((low - origin) / width), math.ceil((high - origin) / width)
    return np.asarray(origin + width * np.arange(first - 1, last + 2))


def _select_finite(groups: Mapping[str, Float64Array]) -> dict[str, Float64Array]:
    finite = {name: values[np.isfinite(values)] for name, values in groups.items()}
    return {name: values for name, values in finite.items() if len(values)}
