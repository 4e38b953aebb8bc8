"""What the plots share: titles, legends, axes in bytes, and bars.

Nothing here imports matplotlib, so a module that a worker loads can hold its own plots.
"""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from itertools import chain, cycle
from typing import TYPE_CHECKING, Any

from ..model.sizes import ceil_div, format_size
from .colours import INK, PALE, SERIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEIGHT = 4.2  # of a plot, in inches
MARKERS = "os^Dvx+<>"
TITLE_COLUMNS = 64
LOG_BASES = 2, 4, 32, 1024  # whose powers include 1 KiB, 1 MiB and 1 GiB
GROUP_GAP = 0.6  # between groups of bars, in bars
Series = Mapping[str, Mapping[str, float]]  # by series, then by category


def finish(ax: Axes, title: str, x: str = "", y: str = "", grid: str = "y", legend: bool = True) -> Axes:
    """Give a plot its title, which states the finding, and its labels, grid and legend."""
    ax.set_title(wrap_title(title), loc="left", fontsize=11.5, fontweight="bold", color=INK, y=1.02)
    ax.set(xlabel=x, ylabel=y)
    if grid:
        ax.grid(axis=grid, color=PALE)
    _, labels = ax.get_legend_handles_labels()
    if legend and labels:
        add_legend(ax)
    return ax


def wrap_title(title: str, columns: int = TITLE_COLUMNS) -> str:
    """Break a title into lines of about the same length, and part no figure from its unit."""
    lines = ceil_div(len(title), columns)
    if lines <= 1:
        return title
    glued = re.sub(r"(?<=\d) (?=(([KMGT]i)?B|[mµ]?s)\b)", "\N{NO-BREAK SPACE}", title)
    width = min(columns, len(title) // lines + 12)
    return textwrap.fill(glued, width, break_on_hyphens=False)


def add_legend(ax: Axes, **options: Any) -> None:
    """Put the legend beside the plot, where it covers nothing."""
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, **options)


def byte_axis(ax: Axes, which: str, log: bool = False, ticks: int = 7) -> None:
    """Put the ticks on round binary sizes. Call it after drawing."""
    from matplotlib.ticker import LogLocator, MultipleLocator

    axis = getattr(ax, f"{which}axis")
    if log:
        ax.set(**{f"{which}scale": "log"})
    low, high = sorted(axis.get_view_interval())
    if log and high > 2 * low:
        base = next((base for base in LOG_BASES if math.log(high / low, base) <= ticks), LOG_BASES[-1])
        axis.set_major_locator(LogLocator(base, numticks=99))
    else:
        axis.set_major_locator(MultipleLocator(2 ** math.ceil(math.log2(max((high - low) / ticks, 1)))))
    axis.set_ticks([], minor=True)
    axis.set_major_formatter(lambda value, position: format_size(value))


def share_axis(ax: Axes, which: str = "y") -> None:
    """Run an axis from 0 to 100%, with space for a label beyond the longest bar."""
    axis = getattr(ax, f"{which}axis")
    axis.set_ticks([0, 0.25, 0.5, 0.75, 1], ["0%", "25%", "50%", "75%", "100%"])
    ax.set(**{f"{which}lim": (0, 1.13)})


def grouped_bars(
    ax: Axes, series: Series, colours: Iterable[str] = SERIES, label: Callable[[float], str] = format_size
) -> None:
    """Draw labelled horizontal bars: a group for each category, and in it a bar for each series that has it."""
    places: dict[str, dict[str, float]] = {name: {} for name in series}
    middles = {}
    top = 0.0
    for category in dict.fromkeys(chain(*series.values())):
        present = [name for name in series if category in series[name]]
        for index, name in enumerate(present):
            places[name][category] = top + index
        middles[category] = top + (len(present) - 1) / 2
        top += len(present) + GROUP_GAP
    for (name, values), colour in zip(series.items(), cycle(colours)):
        bars = ax.barh(
            [places[name][category] for category in values], list(values.values()), 0.9, color=colour, label=name
        )
        ax.bar_label(bars, fmt=label, padding=3, fontsize=8)
    ax.margins(x=0.2)  # for the figures
    if not any(bar.get_width() for bar in ax.patches):
        ax.set_xlim(0, 1)
    ax.set_yticks(list(middles.values()), middles)
    ax.set_ylim(top - GROUP_GAP, -1)


def bars_height(bars: int) -> float:
    """The inches in which that many bars and their labels can be read."""
    return min(14, max(2.8, 1.6 + 0.21 * bars))
