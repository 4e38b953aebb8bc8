"""A chart as a picture: its panels one above another, narrow enough for a phone."""

from __future__ import annotations

import math
import textwrap
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ..plots.colours import PALE, colours_for
from ..plots.marks import MARKERS, byte_axis
from ..plots.text import cell, heading, is_share, is_size
from ..results.results import grouped
from .charts import Axis, Chart, Line, Point, listed
from .gpus import Gpu, joint_name
from .studies import finding_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ..plots.style import Picture

WIDTH, PANEL_HEIGHT, MARGINS_HEIGHT, TEXT_LINE_HEIGHT = 5.2, 1.5, 2.6, 0.19  # in inches
MOST_PANELS = 6
MOST_TICKS = 12
MOST_SEPARATE_GPUS = 4  # beyond this, GPUs with the same figures share a line
LOG_RATIO = 32  # figures that lie further apart get a logarithmic scale
MISSING = Point(math.nan, math.nan, math.nan)  # which breaks the line
Panel = dict[str, tuple[Gpu, Line]]  # by the line's label


def draw(chart: Chart, most_panels: int = MOST_PANELS) -> Picture:
    from ..plots.style import Picture

    panels = list(_panels(chart).items())
    run = chart.axis.swept[0]
    notes = listed(run.study.name, run.described(name for name in run.values if name not in run.study.axes))
    if run.good_repeats > 1:
        notes += " · median and range of the repeats"
    if len(panels) > most_panels:
        notes += f" · the first {most_panels} of {len(panels)} panels"
        del panels[most_panels:]
    styles = _styles([label for _, lines in panels for label in lines])

    picture = Picture("", len(panels), shared=True)
    handles = {}
    for ax, (title, lines) in zip(picture.axes, panels, strict=True):
        for label, (gpu, line) in lines.items():
            handles[_wrapped(label)] = _draw_line(ax, chart.axis, gpu, line, styles[label])
        ax.set_title(_wrapped(title), loc="left", fontsize=9.5, y=1)
        ax.grid(axis="y", color=PALE)
    _label_x(ax, chart.axis)  # the panels share both axes
    _y_scale(ax, chart)

    picture.suptitle(textwrap.fill(chart.title, width=48), x=0.02, ha="left", size=11, weight="bold")
    picture.supylabel(finding_name(chart.quantity), fontsize=10)
    notes = _wrapped(notes)
    picture.legend(
        handles.values(),
        handles,
        title=notes,
        loc="outside lower left",
        alignment="left",
        frameon=False,
        fontsize=9,
        title_fontsize=8,
        handlelength=3,
    )
    text_lines = len("\n".join([notes, *handles]).splitlines())
    picture.set_size_inches(WIDTH, MARGINS_HEIGHT + PANEL_HEIGHT * len(panels) + TEXT_LINE_HEIGHT * text_lines)
    return picture


def _panels(chart: Chart) -> dict[str, Panel]:
    """Sort the lines into panels, by title. A panel compares one GPU's series, or with one series the GPUs."""
    is_fleet = len(chart.lines) > MOST_SEPARATE_GPUS
    alike = grouped(chart.lines, lambda gpu: (gpu.origin, repr(chart.lines[gpu])) if is_fleet else gpu)
    panels: dict[str, Panel] = defaultdict(dict)
    for gpu, *others in alike.values():
        name = f"{joint_name([gpu, *others])} ({gpu.origin})"
        for (series, setting), line in chart.lines[gpu].items():
            if len(chart.trends) > 1:
                panels[listed(name, setting)][series or chart.quantity] = gpu, line
            else:
                panels[listed(series, setting)][name] = gpu, line
    return panels


def _wrapped(text: str) -> str:
    return textwrap.fill(text, width=52, max_lines=4)


def _styles(labels: list[str]) -> dict[str, dict[str, Any]]:
    """Each line is thinner than the one before and has smaller markers, so that lines that coincide stay visible."""
    colours = colours_for(labels)
    styles = {}
    for number, (label, colour) in enumerate(colours.items()):
        weight = 1 - (number + 1) / len(colours)
        marker = MARKERS[number % len(MARKERS)]
        styles[label] = {
            "color": colour,
            "marker": marker,
            "linewidth": 1.3 + 3.5 * weight,
            "markersize": 5 + 10 * weight,
        }
    return styles


def _draw_line(ax: Axes, axis: Axis, gpu: Gpu, line: Line, style: dict[str, Any]) -> Any:
    places = range(len(axis.values))  # even spaces suit steps and doublings alike, and show 1 MiB + 1 B beside 1 MiB
    medians, lows, highs = zip(*(line.get(value, MISSING) for value in axis.values), strict=True)
    if lows != highs:
        ax.vlines(places, lows, highs, color=style["color"], linewidth=1)
        ax.fill_between(places, lows, highs, color=style["color"], alpha=0.18, linewidth=0, visible=axis.numeric)
    linestyle = "none"  # values that are words have no order, so no line joins them
    if axis.numeric:
        linestyle = "--" if gpu.origin == "simulated" else "-"
    return ax.plot(places, medians, linestyle=linestyle, fillstyle="none", clip_on=False, **style)[0]


def _label_x(ax: Axes, axis: Axis) -> None:
    ax.set_xticks(range(len(axis.values)), [value[:24] for value in axis.values], rotation=30, ha="right")
    if axis.numeric:
        ax.locator_params("x", nbins=MOST_TICKS)
    ax.set_xlabel(heading(axis.name))


def _y_scale(ax: Axes, chart: Chart) -> None:
    log = 0 < LOG_RATIO * chart.figures[0] <= chart.figures[-1]
    if log:
        ax.set_yscale("log")
    else:
        ax.update_datalim([(0, 0)], updatex=False)  # so that the scale reaches zero
        ax.locator_params("y", nbins=4, integer=isinstance(chart.figures[-1], int))
    ax.minorticks_off()
    if is_size(chart.quantity):
        byte_axis(ax, "y", log=log, ticks=4)
    else:
        ax.yaxis.set_major_formatter("{x:.1%}" if is_share(chart.quantity) else lambda y, _: cell(chart.quantity, y))
