"""What the plots share: titles, legends, axes in bytes, and bars.

Nothing here imports matplotlib, so a module that a worker loads can hold its own plots.
"""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, cycle
from typing import TYPE_CHECKING

from ..model.sizes import format_size
from .colours import PALE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

HEIGHT = 4.2  # of a plot, in inches
DPI = 110
TITLE_COLUMNS = 64
MARKERS = "os^Dvx+<>"
Series = Mapping[str, Mapping[str, float]]  # by series, then by category


def finish(ax: Axes, title: str, x: str = "", y: str = "", grid: str = "y") -> Axes:
    """Give a plot its title, which states the finding, and its labels, grid and legend."""
    title = textwrap.fill(title, TITLE_COLUMNS, break_on_hyphens=False)
    ax.set_title(title, loc="left", fontsize=11.5, fontweight="bold", y=1.02)
    ax.set(xlabel=x, ylabel=y)
    if grid:
        ax.grid(axis=grid, color=PALE)
    _, labels = ax.get_legend_handles_labels()
    if labels:  # beside the plot, the legend covers nothing
        ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9)
    return ax


def alt_text(figure: Figure) -> str:
    """A figure's title, or else those of its plots, on one line."""
    titles = (ax.get_title(side) for ax in figure.axes for side in ("left", "center"))
    return " ".join((figure.get_suptitle() or " ".join(titles)).split())


def byte_axis(ax: Axes, which: str, log: bool = False, ticks: int = 7) -> None:
    """Put the ticks on round binary sizes. Call it after drawing."""
    from matplotlib.ticker import LogLocator, MultipleLocator

    axis = getattr(ax, f"{which}axis")
    if log:
        ax.set(**{f"{which}scale": "log"})
    low, high = sorted(axis.get_view_interval())
    if log and high > 2 * low:
        doublings = math.ceil(math.log2(high / low) / ticks)  # from one tick to the next
        axis.set_major_locator(LogLocator(base=2**doublings, numticks=99))
    else:
        axis.set_major_locator(MultipleLocator(2 ** math.ceil(math.log2(max((high - low) / ticks, 1)))))
    axis.set_ticks([], minor=True)
    axis.set_major_formatter(lambda value, _: format_size(value))


def grouped_bars(ax: Axes, series: Series, colours: Iterable[str], label: Callable[[float], str]) -> None:
    """Draw labelled horizontal bars: a group for each category, and in it a bar for each series that has it."""
    rows: list[tuple[str, str] | None] = []  # each bar's series and category, with a gap after each group
    middles = {}
    for category in dict.fromkeys(chain(*series.values())):
        group = [(name, category) for name in series if category in series[name]]
        middles[category] = len(rows) + (len(group) - 1) / 2
        rows += [*group, None]
    for (name, values), colour in zip(series.items(), cycle(colours)):
        places = [rows.index((name, category)) for category in values]
        bars = ax.barh(places, values.values(), 0.9, color=colour, label=name)
        ax.bar_label(bars, fmt=label, padding=3, fontsize=8)
    ax.margins(x=0.2)  # for the figures
    ax.update_datalim([(1, 0)])  # so that bars that are all empty start on the left
    ax.set_yticks(list(middles.values()), middles)
    ax.set_ylim(len(rows) - 1, -1)


def bars_height(bars: int) -> float:
    """The inches in which that many bars and their labels can be read."""
    return min(14, max(2.8, 1.6 + 0.21 * bars))
