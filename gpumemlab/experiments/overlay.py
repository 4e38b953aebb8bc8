"""Several runs of one experiment in one plot."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from ..model.sizes import format_size
from ..plots.colours import SERIES
from ..plots.marks import Series, bars_height, byte_axis, finish, grouped_bars, share_axis
from . import NAMES, find

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

    from ..plots.style import Picture
    from ..results.results import Bundle

MAX_RUNS = len(SERIES)
LABEL_COLUMNS, LEGEND_COLUMNS = 80, 28
LEGEND_LINE_INCHES = 0.19


def overlay(experiment: str, runs: Sequence[tuple[str, Bundle]], allocators: Collection[str] = ()) -> Picture | None:
    """The first MAX_RUNS of the runs, by their labels; None where there is nothing to draw."""
    from ..plots.style import Picture

    plot = find(experiment).overlay if experiment in NAMES else None
    if not plot:
        return None
    tables: dict[str, DataFrame] = {}
    source = ""
    for number, (label, bundle) in enumerate(runs, 1):
        if plot.table not in bundle.record.tables:
            continue
        if len(tables) == MAX_RUNS:
            source = f"The first {MAX_RUNS} of {len(runs)} runs"
            break
        table = bundle.table(plot.table)
        if allocators and "allocator" in table:
            table = table[table.allocator.isin(allocators)]
        name = f"{label[:LABEL_COLUMNS].strip()} ({bundle.record.origin})"
        if name in tables:
            name += f", run {number}"
        if len(table):
            tables[name] = table
    if not tables:
        return None
    picture = Picture(source)
    _make_room_for_legend(picture, plot.draw(tables, picture.axes[0]))
    return picture


def _make_room_for_legend(picture: Picture, ax: Axes) -> None:
    legend = ax.get_legend()
    lines = 0
    for text in legend.get_texts() if legend else []:
        wrapped = textwrap.wrap(text.get_text(), LEGEND_COLUMNS)
        text.set_text("\n".join(wrapped))
        lines += len(wrapped)
    picture.set_figheight(max(picture.get_figheight(), 1.3 + LEGEND_LINE_INCHES * lines))


def size_bars(ax: Axes, series: Series, title: str, meaning: str) -> Axes:
    """An overlay of sizes: a series for each run."""
    _bars(ax, series, format_size)
    byte_axis(ax, "x", ticks=5)
    return finish(ax, title, meaning, grid="x")


def share_bars(ax: Axes, series: Series, title: str, meaning: str) -> Axes:
    """An overlay of shares: a series for each run."""
    _bars(ax, series, "{:.1%}".format)
    share_axis(ax, "x")
    return finish(ax, title, meaning, grid="x")


def _bars(ax: Axes, series: Series, label: Callable[[float], str]) -> None:
    grouped_bars(ax, series, label=label)
    ax.figure.set_figheight(bars_height(sum(map(len, series.values()))))


def span(values: Collection[float], shown: Callable[[float], str] = format_size) -> str:
    """`2 MiB to 4 MiB`, or `2 MiB` where they agree."""
    low, high = shown(min(values)), shown(max(values))
    return low if low == high else f"{low} to {high}"
