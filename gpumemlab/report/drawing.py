"""A chart as a picture: its panels one above another, narrow enough for a phone."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING, Any

from ..plots.colours import INK, PALE, colours_for
from ..plots.marks import MARKERS, byte_axis, wrap_title
from ..plots.text import heading, is_share, is_size
from .charts import Axis, Chart, Line, Point
from .gpus import Gpu, grouped, joint_name
from .studies import finding_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ..plots.style import Picture

WIDTH, PANEL_HEIGHT, MARGINS_HEIGHT, TEXT_LINE_HEIGHT = 5.2, 1.5, 2.1, 0.19  # in inches
TITLE_COLUMNS, SMALL_COLUMNS, TICK_COLUMNS = 48, 60, 24
MOST_PANELS = 6
MOST_TICKS = 6
MOST_SEPARATE_GPUS = 4  # beyond this, GPUs with the same figures share a line
LOG_RATIO = 32  # figures that lie further apart get a logarithmic scale
MISSING = Point(math.nan, math.nan, math.nan)  # which breaks the line


def draw(chart: Chart, most_panels: int = MOST_PANELS) -> Picture:
    from ..plots.style import Picture

    every_panel = _panels(chart)
    panels = {title: every_panel[title] for title in _evenly_spread(list(every_panel), most_panels)}
    styles = _styles([label for lines in panels.values() for label in lines])
    notes = _wrapped(_notes(chart, len(panels), len(every_panel)))
    labels = [_wrapped(label) for label in styles]

    picture = Picture("", len(panels))
    text_lines = len("\n".join([notes, *labels]).splitlines())
    picture.set_size_inches(WIDTH, MARGINS_HEIGHT + PANEL_HEIGHT * len(panels) + TEXT_LINE_HEIGHT * text_lines)
    picture.suptitle(wrap_title(chart.title, TITLE_COLUMNS), x=0.02, ha="left", size=11, weight="bold", color=INK)
    handles = {}
    for ax, (title, lines) in zip(picture.axes, panels.items(), strict=True):
        for label, line in lines.items():
            handles[label] = _draw_line(ax, line, chart.axis, styles[label])
        ax.set_title(_wrapped(title), loc="left", fontsize=9.5)
        ax.grid(axis="y", color=PALE)
        _x_scale(ax, chart.axis)
        _y_scale(ax, chart)
        ax.label_outer()
    picture.supylabel(finding_name(chart.quantity), fontsize=10)
    legend_style = {"frameon": False, "fontsize": 9, "title_fontsize": 8, "alignment": "left", "handlelength": 3}
    picture.legend(handles.values(), labels, title=notes, loc="outside lower left", **legend_style)
    return picture


def _panels(chart: Chart) -> dict[str, dict[str, Line]]:
    """The lines by their panel's title and their label. Several allocators are compared in a panel for each GPU."""
    names = _gpu_names(chart)
    compares_series = len({line.series for line in chart.lines}) > 1
    panels: dict[str, dict[str, Line]] = {}
    for line in chart.lines:
        if line.gpu in names:
            label, subject = (line.series, names[line.gpu]) if compares_series else (names[line.gpu], line.series)
            title = " · ".join(filter(None, [subject, line.held]))
            panels.setdefault(title, {})[label or chart.quantity] = line
    return panels


def _gpu_names(chart: Chart) -> dict[Gpu, str]:
    """The GPUs to draw. In a fleet, one stands for all that have the same figures."""
    lines_of = grouped(chart.lines, lambda line: line.gpu)

    def likeness(gpu: Gpu) -> object:
        if len(lines_of) <= MOST_SEPARATE_GPUS:
            return gpu
        return gpu.origin, repr([(line.series, line.held, sorted(line.points.items())) for line in lines_of[gpu]])

    return {alike[0]: f"{joint_name(alike)} ({alike[0].origin})" for alike in grouped(lines_of, likeness).values()}


def _evenly_spread(titles: list[str], most: int) -> list[str]:
    stride = max(1, (len(titles) - 1) / max(most - 1, 1))
    return [titles[round(number * stride)] for number in range(min(most, len(titles)))]


def _notes(chart: Chart, panels_drawn: int, panels: int) -> str:
    notes = [chart.study.name, chart.fixed]
    if panels_drawn < panels:
        notes.append(f"{panels_drawn} of {panels} panels")
    if any(run.good_repeats > 1 for run in chart.axis.swept):
        notes.append("median and range of the repeats")
    notes += [f"lines by {heading(axis.name)}" for axis in chart.series_axes]
    return " · ".join(filter(None, notes))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, SMALL_COLUMNS, max_lines=4)


def _styles(labels: list[str]) -> dict[str, dict[str, Any]]:
    """Each line is thinner than the one before and has smaller markers, so that lines that coincide stay visible."""
    colours = colours_for(labels)
    styles = {}
    for number, (label, colour) in enumerate(colours.items()):
        weight = (len(colours) - 1 - number) / len(colours)
        marker = {"marker": MARKERS[number % len(MARKERS)], "markersize": 5 + 9 * weight, "fillstyle": "none"}
        styles[label] = {"color": colour, "linewidth": 1.3 + 3 * weight, **marker}
    return styles


def _draw_line(ax: Axes, line: Line, axis: Axis, style: dict[str, Any]) -> Any:
    """Values of the axis that are words have no order, so no line joins them."""
    medians, lows, highs = zip(*(line.points.get(place, MISSING) for place in axis.places), strict=True)
    linestyle = "none"
    if axis.numeric:
        linestyle = "--" if line.gpu.origin == "simulated" else "-"
    if any(point.low < point.high for point in line.points.values()):
        ax.vlines(axis.places, lows, highs, color=style["color"], linewidth=1)
        if axis.numeric:
            ax.fill_between(axis.places, lows, highs, color=style["color"], alpha=0.18, linewidth=0)
    return ax.plot(axis.places, medians, linestyle=linestyle, clip_on=False, in_layout=False, **style)[0]


def _needs_log(low: float, high: float) -> bool:
    return low > 0 and high / low >= LOG_RATIO


def _x_scale(ax: Axes, axis: Axis) -> None:
    """Put ticks on the swept values: the first, the last, and as many between as have space."""
    log = axis.numeric and _needs_log(axis.places[0], axis.places[-1])
    spots = [math.log(place) for place in axis.places] if log else axis.places
    minimum_gap = (spots[-1] - spots[0]) / MOST_TICKS if axis.numeric else 0
    ticks, last_spot = [], -math.inf
    for place, spot in zip(axis.places, spots, strict=True):
        if min(spot - last_spot, spots[-1] - spot) >= minimum_gap or spot == spots[-1]:
            ticks.append(place)
            last_spot = spot
    ax.set(xscale="log" if log else "linear", xlabel=heading(axis.name))
    slant = {} if axis.numeric else {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    ax.set_xticks(ticks, [axis.labels[place][:TICK_COLUMNS] for place in ticks], **slant)
    ax.update_datalim([(ticks[0], 1), (ticks[-1], 1)])  # a panel may have no figure at either end
    ax.autoscale(axis="x")


def _y_scale(ax: Axes, chart: Chart) -> None:
    """Give every panel the same scale."""
    low, high = min(point.low for point in chart.points), max(point.high for point in chart.points)
    log = _needs_log(low, high)
    if log:
        ax.set(yscale="log", ylim=(low / 1.5, high * 1.5))
    else:
        ax.set_ylim(min(0, low * 1.1), max(0, high * 1.1) or 1)
        ax.locator_params("y", nbins=4, integer=all(isinstance(point.low, int) for point in chart.points))
    ax.minorticks_off()
    if is_size(chart.quantity):
        byte_axis(ax, "y", log=log, ticks=4)
    elif is_share(chart.quantity):
        ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    else:
        ax.yaxis.set_major_formatter("{x:,.10g}")
