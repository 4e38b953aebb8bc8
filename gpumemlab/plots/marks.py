"""What the plots share: titles, legends, axes in bytes, and bars.

Nothing here imports matplotlib, so a module that a worker loads can hold its own plots.
"""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Callable, Iterable, Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

from ..model.sizes import ceil_div, format_size
from .colours import INK, PALE, SERIES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

HEIGHT = 4.2  # of a plot, in inches
MARKERS = "os^Dvx+<>"
TITLE_COLUMNS = 64
MOST_LOG_TICKS = 8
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
    """Break a title into lines of about the same length, and part no size from its unit."""
    lines = ceil_div(len(title), columns)
    if lines <= 1:
        return title
    glued = re.sub(r"(?<=\d) (?=([KMGT]i)?B\b)", "\N{NO-BREAK SPACE}", title)
    width = min(columns, len(title) // lines + 12)
    return textwrap.fill(glued, width, break_on_hyphens=False)


def add_legend(ax: Axes, **options: Any) -> None:
    """Put the legend beside the plot, where it covers nothing."""
    ax.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False, fontsize=9, **options)


def byte_axis(ax: Axes, which: str, log: bool = False, ticks: int = 7) -> None:
    """Put the ticks on round binary sizes. Call it after drawing."""
    axis = getattr(ax, f"{which}axis")
    if log:
        ax.set(**{f"{which}scale": "log"})
    low, high = sorted(axis.get_view_interval())
    axis.set_ticks(_powers_of_two(low, high) if log else _round_steps(low, high, ticks))
    axis.set_ticks([], minor=True)
    axis.set_major_formatter(lambda value, position: format_size(value))


def _powers_of_two(low: float, high: float) -> list[float]:
    first, last = max(0, math.ceil(math.log2(low))), math.floor(math.log2(high))
    if first > last:  # the axis lies between two of them
        return [round(math.sqrt(low * high))]
    step = next(step for step in (1, 2, 5, 10) if (last - first) / step < MOST_LOG_TICKS)
    return [2**power for power in range(first, last + 1) if power % step == 0]


def _round_steps(low: float, high: float, most: int) -> list[float]:
    step = 2 ** math.ceil(math.log2(max((high - low) / most, 1)))
    return [step * number for number in range(math.ceil(low / step), math.floor(high / step) + 1)]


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
    for category in dict.fromkeys(category for values in series.values() for category in values):
        present = [name for name, values in series.items() if category in values]
        for index, name in enumerate(present):
            places[name][category] = top + index
        middles[category] = top + (len(present) - 1) / 2
        top += len(present) + GROUP_GAP
    for (name, values), colour in zip(series.items(), cycle(colours)):
        lengths = [values[category] for category in places[name]]
        bars = ax.barh(list(places[name].values()), lengths, 0.9, color=colour, label=name)
        ax.bar_label(bars, fmt=label, padding=3, fontsize=8)
    ends = [0, *(value for values in series.values() for value in values.values())]
    margin = 0.2 * (max(ends) - min(ends)) or 1  # for the figures
    left = min(ends) - margin if min(ends) < 0 else 0
    ax.set_yticks(list(middles.values()), list(middles))
    ax.set(xlim=(left, max(ends) + margin), ylim=(top - GROUP_GAP, -1))


def bars_height(bars: int) -> float:
    """The inches in which that many bars and their labels can be read."""
    return min(14, max(2.8, 1.6 + 0.21 * bars))
