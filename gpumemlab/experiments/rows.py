"""How a table's rows are shown: in a sentence, or as bars."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING

from ..plots.colours import SERIES
from ..plots.marks import bars_height, finish, grouped_bars
from ..plots.text import Row, cell
from .definition import Plot

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


def worded(text: str, row: Row) -> str:
    """Replace each `{column}` with the row's value, as a table shows it. `{size_bytes:exact}` loses no byte."""

    def value(field: re.Match[str]) -> str:
        column, exact = field.groups()
        return cell(column, row[column], bool(exact))

    return re.sub(r"{(\w+)(:exact)?}", value, text)


def bar_plot(name: str, table: str, meaning: str, group: str, **bars: str) -> Plot:
    """Return a plot that has a bar for each row, in each column that `bars` names and that was measured.

    `group` labels the bars on the axis, and the value of a keyword labels that column's in the legend. Both are text
    for `worded`, such as "from {start_bytes}". In an overlay the legend is left to the runs.
    """
    unit, *_ = bars

    def draw(rows: DataFrame, title: str, ax: Axes) -> Axes:
        series: dict[str, dict[str, float]] = defaultdict(dict)
        measured = rows.filter(bars).dropna(axis="columns", how="all")
        for column in measured:
            on_axis = group
            in_legend = bars[column]
            if rows.origin.nunique() > 1:
                on_axis = f"{group}, {in_legend}".removesuffix(", ")
                in_legend = "{origin}"
            for row in rows.to_dict("records"):
                series[worded(in_legend, row)][worded(on_axis, row)] = row[column]
        grouped_bars(ax, series, SERIES, lambda number: cell(unit, float(number)))
        ax.set_xticks([])  # each bar has its figure
        ax.figure.set_figheight(bars_height(len(ax.patches)))
        return finish(ax, title, meaning, grid="")

    return Plot(name, table, draw)
