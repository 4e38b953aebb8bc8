"""Several runs of one experiment in one plot."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from ..model.sizes import format_size
from ..plots.colours import SERIES
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars, share_axis
from ..plots.text import percent
from . import NAMES, find
from .definition import Overlay, Runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from ..plots.style import Picture
    from ..results.results import Bundle

MAX_RUNS = len(SERIES)
LABEL_COLUMNS = 80
LEGEND_COLUMNS = 28


def overlay(experiment: str, runs: Sequence[tuple[str, Bundle]], allocators: Collection[str] = ()) -> Picture | None:
    """Draw the first MAX_RUNS of the labelled runs. Return None if there is nothing to draw."""
    from ..plots.style import Picture

    if experiment not in NAMES:
        return None
    plot = find(experiment).overlay
    tables: dict[str, DataFrame] = {}
    for number, (label, bundle) in enumerate(runs[:MAX_RUNS], 1):
        if plot.table not in bundle.record.tables:
            continue
        table = bundle.table(plot.table)
        if allocators and "allocator" in table:
            table = table[table.allocator.isin(allocators)]
        name = f"{label[:LABEL_COLUMNS].strip()} ({bundle.record.origin})"
        if len(table):
            tables[f"{name}, run {number}" if name in tables else name] = table
    if not tables:
        return None

    picture = Picture(f"The first {MAX_RUNS} of {len(runs)} runs" if len(runs) > MAX_RUNS else "")
    legend_lines = 0
    for text in plot.draw(tables, picture.axes[0]).get_legend().get_texts():
        lines = textwrap.wrap(text.get_text(), LEGEND_COLUMNS)
        text.set_text("\n".join(lines))
        legend_lines += len(lines)
    picture.set_figheight(max(picture.get_figheight(), bars_height(legend_lines)))
    return picture


def bars_overlay(
    table: str, bars: Callable[[DataFrame], Mapping[str, float]], title: str, meaning: str, shares: bool = False
) -> Overlay:
    """Return an overlay of the sizes or shares that `bars` takes from each run's table.

    In the title, {first} is the name of the first bar and {span} is its range over the runs.
    """
    label = percent if shares else format_size

    def draw(runs: Runs, ax: Axes) -> Axes:
        series = {run: bars(rows) for run, rows in runs.items()}
        names = [name for values in series.values() for name in values]
        grouped_bars(ax, series, label=label)
        if shares:
            share_axis(ax, "x")
        else:
            byte_axis(ax, "x", ticks=5)
        ax.figure.set_figheight(bars_height(len(names)))
        firsts = [values[names[0]] for values in series.values() if names[0] in values]
        return finish(ax, title.format(first=names[0], span=span(firsts, label)), meaning, grid="x")

    return Overlay(draw, table)


def span(values: Collection[float], shown: Callable[[float], str]) -> str:
    """Return `2 MiB to 4 MiB`, or `2 MiB` if the values agree."""
    low, high = shown(min(values)), shown(max(values))
    return low if low == high else f"{low} to {high}"
