"""A chart as a picture: its panels one above another, narrow enough for a phone."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING, Any

from ..plots.colours import INK, PALE, colours_for
from ..plots.marks import MARKERS, byte_axis, wrap_title
from ..plots.text import cell, heading, is_share, is_size
from .charts import Axis, Chart, Line, Point
from .gpus import Gpu, grouped, joint_name
from .studies import finding_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ..plots.style import Picture

WIDTH, PANEL_HEIGHT, MARGINS_HEIGHT, TEXT_LINE_HEIGHT = 5.2, 1.5, 2.6, 0.19  # in inches
TITLE_COLUMNS, SMALL_COLUMNS, TICK_COLUMNS = 48, 52, 24
MOST_PANELS = 6
MOST_TICKS = 12
MOST_SEPARATE_GPUS = 4  # beyond this, GPUs with the same figures share a line
LOG_RATIO = 32  # figures that lie further apart get a logarithmic scale
MISSING = Point(math.nan, math.nan, math.nan)  # which breaks the line


def draw(chart: Chart, most_panels: int = MOST_PANELS) -> Picture:
    from ..plots.style import Picture

    every_panel = list(_panels(chart).items())
    panels = dict(every_panel[:most_panels])
    colours = colours_for(label for lines in panels.values() for label in lines)
    labels = [_wrapped(label) for label in colours]
    notes = _notes(
        chart, f"the first {len(panels)} of {len(every_panel)} panels" if len(panels) < len(every_panel) else ""
    )

    picture = Picture("", len(panels))
    text_lines = len("\n".join([notes, *labels]).splitlines())
    picture.set_size_inches(WIDTH, MARGINS_HEIGHT + PANEL_HEIGHT * len(panels) + TEXT_LINE_HEIGHT * text_lines)
    picture.suptitle(wrap_title(chart.title, TITLE_COLUMNS), x=0.02, ha="left", size=11, weight="bold", color=INK)
    handles = {}
    for ax, (title, lines) in zip(picture.axes, panels.items(), strict=True):
        for label, line in lines.items():
            handles[label] = _draw_line(ax, chart, line, _style(label, colours))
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
    """Sort the lines by their panel's title and their label. Allocators are compared in a panel for each GPU."""
    names = _gpu_names(chart)
    compares_series = len({line.series for line in chart.lines}) > 1
    panels: dict[str, dict[str, Line]] = {}
    for line in chart.lines:
        if line.gpu in names:
            label, subject = names[line.gpu], line.series
            if compares_series:
                label, subject = subject, label
            panels.setdefault(_listed(subject, line.setting), {})[label or chart.quantity] = line
    return panels


def _gpu_names(chart: Chart) -> dict[Gpu, str]:
    """Name the GPUs to draw. In a fleet, one stands for all that have the same figures."""
    lines_of = grouped(chart.lines, lambda line: line.gpu)

    def figures(gpu: Gpu) -> str:
        points = [(line.series, line.setting, sorted(chart.lines[line].items())) for line in lines_of[gpu]]
        return f"{gpu.origin} {points}"

    is_fleet = len(lines_of) > MOST_SEPARATE_GPUS
    groups = grouped(lines_of, lambda gpu: figures(gpu) if is_fleet else gpu).values()
    return {alike[0]: f"{joint_name(alike)} ({alike[0].origin})" for alike in groups}


def _notes(chart: Chart, left_out: str) -> str:
    """Say what all the runs share, and what is left out."""
    run = chart.axis.swept[0]
    varying = [axis.name for axis in (chart.axis, *chart.others)]
    fixed = run.described(name for name in run.values if name not in varying)
    bands = "median and range of the repeats" if any(run.good_repeats > 1 for run in chart.axis.swept) else ""
    series = [f"lines by {heading(axis.name)}" for axis in chart.others if not axis.numeric]
    return _wrapped(_listed(run.study.name, fixed, left_out, bands, *series))


def _listed(*texts: str) -> str:
    return " · ".join(filter(None, texts))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, SMALL_COLUMNS, max_lines=4)


def _style(label: str, colours: dict[str, str]) -> dict[str, Any]:
    """Each line is thinner than the one before and has smaller markers, so that lines that coincide stay visible."""
    number = list(colours).index(label)
    weight = 1 - (number + 1) / len(colours)
    marker = MARKERS[number % len(MARKERS)]
    return {"color": colours[label], "linewidth": 1.3 + 3.5 * weight, "marker": marker, "markersize": 5 + 10 * weight}


def _draw_line(ax: Axes, chart: Chart, line: Line, style: dict[str, Any]) -> Any:
    places = chart.axis.places
    medians, lows, highs = zip(*(chart.lines[line].get(place, MISSING) for place in places), strict=True)
    if lows != highs:
        ax.vlines(places, lows, highs, color=style["color"], linewidth=1)
        ax.fill_between(places, lows, highs, color=style["color"], alpha=0.18, linewidth=0, visible=chart.axis.numeric)
    linestyle = "none"  # values that are words have no order, so no line joins them
    if chart.axis.numeric:
        linestyle = "--" if line.gpu.origin == "simulated" else "-"
    return ax.plot(places, medians, linestyle=linestyle, fillstyle="none", clip_on=False, **style)[0]


def _x_scale(ax: Axes, axis: Axis) -> None:
    """Space the swept values evenly. That suits steps and doublings alike, and shows 0, or 1 MiB + 1 B beside 1 MiB."""
    from numpy import interp

    places, steps = axis.places, range(len(axis.places))
    ax.set_xscale("function", functions=(lambda x: interp(x, places, steps), lambda x: interp(x, steps, places)))
    ticks = places[:: math.ceil(len(places) / MOST_TICKS)] if axis.numeric else places
    ax.set_xticks(ticks, [axis.labels[place][:TICK_COLUMNS] for place in ticks], rotation=30, ha="right")
    ax.set(xlim=(places[0], places[-1]), xlabel=heading(axis.name))
    ax.spines["left"].set_position(("outward", 10))


def _y_scale(ax: Axes, chart: Chart) -> None:
    """Give every panel the same scale."""
    low, high = min(point.low for point in chart.points), max(point.high for point in chart.points)
    log = low > 0 and high / low >= LOG_RATIO
    if log:
        ax.set(yscale="log", ylim=(low / 1.5, high * 1.5))
    else:
        ax.set_ylim(min(0, low * 1.1), max(0, high * 1.1) or 1)
        ax.locator_params("y", nbins=4, integer=isinstance(high, int))
    ax.minorticks_off()
    if is_size(chart.quantity):
        byte_axis(ax, "y", log=log, ticks=4)
    else:
        ax.yaxis.set_major_formatter("{x:.1%}" if is_share(chart.quantity) else lambda y, _: cell(chart.quantity, y))
