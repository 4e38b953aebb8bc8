"""The bar plot that most of the experiments' tables need."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..plots.marks import bars_height, byte_axis, finish, grouped_bars, share_axis
from ..plots.text import cell, is_share, is_size
from .definition import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


def bar_plot(name: str, table: str, value: str, meaning: str, *labels: str, exact: bool = True) -> Plot:
    """Return a plot with a bar for each row's `value`.

    `labels` are templates such as "from {start_bytes}". They name the groups of bars, and the last of several names
    the bars' colours instead. In an overlay the runs have the colours. Sizes in labels lose no byte if `exact`.
    """

    def draw(rows: DataFrame, title: str, ax: Axes) -> Axes:
        templates = [*labels, "{origin}"] if rows.origin.nunique() > 1 else labels
        series: dict[str, dict[str, float]] = {}
        for row in rows.to_dict("records"):
            cells = {column: cell(column, row[column], exact) for column in row}
            words = [template.format_map(cells) for template in templates]
            colour = words.pop() if len(words) > 1 else ""
            series.setdefault(colour, {})[", ".join(words)] = row[value]
        grouped_bars(ax, series, label=lambda number: cell(value, float(number)))
        if is_size(value):
            byte_axis(ax, "x", ticks=5)
        elif is_share(value):
            share_axis(ax, "x")
        ax.figure.set_figheight(bars_height(len(rows)))
        return finish(ax, title, meaning, grid="x")

    return Plot(name, table, draw)
