"""A chart as a picture: its panels one above another, narrow enough for a phone."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...model.sizes import ceil_div
from ...plots.colours import INK, PALE, SERIES
from ...plots.marks import MARKERS, byte_axis
from ...plots.text import heading
from ...results.keys import grouped
from ..gpus import Gpu, joint_name
from ..studies import finding_name
from .charts import Axis, Chart, Panel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from ...plots.style import Picture

WIDTH, LEFT, RIGHT = 5.2, 0.95, 0.35  # in inches, as are the heights
PANEL, LONE_PANEL, PANEL_TITLE, X_AXIS, TEXT_LINE = 1.35, 2.3, 0.36, 0.6, 0.19
TITLE_COLUMNS, SMALL_COLUMNS = 50, 68
MOST_TICKS = 6
MOST_SEPARATE_LINES = 4  # beyond this, GPUs with the same figures share a line
LOG_RATIO = 32  # figures that lie further apart get a logarithmic scale


def draw(chart: Chart, most_panels: int) -> Picture:
    panels = chart.spread(most_panels)
    sharing = _sharing_a_line(chart, panels)
    notes = [chart.study.name]
    if len(panels) < len(chart.panels):
        notes.append(f"{len(panels)} of the {len(chart.panels)} settings of the other axes")
    if chart.study.fixed:
        notes.append(chart.study.fixed)
    footer = _wrapped(" · ".join(notes), SMALL_COLUMNS)
    key = _key(sharing)
    title = f"{_wrapped(chart.claim, TITLE_COLUMNS)}:\n{chart.span}"
    picture = _laid_out(len(panels), title, key.lines, footer)

    places = sorted({place for panel in panels for place in panel.places})
    numbers = _style_numbers(chart, sharing)
    for ax, panel in zip(picture.axes, panels, strict=True):
        for number, gpus in zip(numbers, sharing, strict=True):
            points = panel.points(gpus[0])
            ax.plot(list(points), list(points.values()), **_style(number, gpus[0]))
        ax.text(0, 1.05, textwrap.shorten(panel.held, SMALL_COLUMNS - 8), transform=ax.transAxes, fontsize=9.5)
        ax.grid(axis="y", color=PALE)
        _x_scale(ax, chart.axis, places)
        _y_scale(ax, chart)
        ax.label_outer()
    lowest = picture.axes[-1]
    lowest.set_xlabel(heading(chart.axis.name))
    picture.supylabel(finding_name(chart.finding), x=0.01, y=_middle(picture), fontsize=10)
    corner = 0.02, (_line_count([footer]) + 0.5) * TEXT_LINE / picture.get_figheight()
    style = {"frameon": False, "fontsize": 9, "title_fontsize": 9, "alignment": "left", "labelspacing": 0.3}
    picture.legend(lowest.lines, key.labels, title=key.title, ncols=key.columns, loc=corner, handlelength=3, **style)
    return picture


@dataclass(frozen=True)
class Key:
    labels: list[str]
    title: str = ""
    columns: int = 1

    @property
    def lines(self) -> int:
        rows = ceil_div(_line_count(self.labels), self.columns)
        return rows + 1 if self.title else rows


def _key(sharing: list[list[Gpu]]) -> Key:
    """Of many lines of one model, the model is named once."""
    models = {(gpu.model, gpu.origin) for gpus in sharing for gpu in gpus}
    if len(models) > 1 or len(sharing) <= MOST_SEPARATE_LINES:
        return Key([_wrapped(f"{joint_name(gpus)} ({gpus[0].origin})", SMALL_COLUMNS - 8) for gpus in sharing])
    model, origin = models.pop()
    details = [joint_name(gpus).removeprefix(model).strip(" []") for gpus in sharing]
    side_by_side = max(map(len, details)) < SMALL_COLUMNS // 3
    return Key(details, f"{model[: SMALL_COLUMNS - 16]} ({origin})", columns=2 if side_by_side else 1)


def _laid_out(panels: int, title: str, key_lines: int, footer: str) -> Picture:
    """The margins are counted here, as a constrained layout would draw everything twice."""
    from ...plots.style import Picture

    panel_height = LONE_PANEL if panels == 1 else PANEL
    top = (_line_count([title]) + 0.5) * TEXT_LINE + PANEL_TITLE
    bottom = (key_lines + _line_count([footer]) + 1) * TEXT_LINE + X_AXIS
    height = top + panels * panel_height + (panels - 1) * PANEL_TITLE + bottom
    picture = Picture("", panels)
    picture.set_layout_engine(None)
    picture.set_size_inches(WIDTH, height)
    margins = {"left": LEFT / WIDTH, "right": 1 - RIGHT / WIDTH, "top": 1 - top / height, "bottom": bottom / height}
    picture.subplots_adjust(**margins, hspace=PANEL_TITLE / panel_height)
    title_style = {"fontsize": 11, "fontweight": "bold", "color": INK}
    left_edge = (0.15 - LEFT) / (WIDTH - LEFT - RIGHT)  # of the picture, in widths of a panel
    picture.axes[0].set_title(title, loc="left", x=left_edge, y=1, pad=26, **title_style)
    picture.text(0.03, 0.5 * TEXT_LINE / height, footer, fontsize=8, color="#666666")
    return picture


def _middle(picture: Picture) -> float:
    return (picture.subplotpars.top + picture.subplotpars.bottom) / 2


def _wrapped(text: str, columns: int) -> str:
    return textwrap.fill(text, columns, max_lines=3)


def _line_count(texts: list[str]) -> int:
    return sum(text.count("\n") + 1 for text in texts)


def _sharing_a_line(chart: Chart, panels: list[Panel]) -> list[list[Gpu]]:
    gpus = [gpu for gpu in chart.study.by_gpu if any(gpu in panel.lines for panel in panels)]
    if len(gpus) <= MOST_SEPARATE_LINES:
        return [[gpu] for gpu in gpus]

    def points(gpu: Gpu) -> str:
        return repr([sorted(panel.lines.get(gpu, {}).items()) for panel in panels])

    return list(grouped(gpus, lambda gpu: (gpu.origin, points(gpu))).values())


def _style_numbers(chart: Chart, sharing: list[list[Gpu]]) -> list[int]:
    """While there are enough colours, a GPU keeps its own in every chart."""
    gpus = list(chart.study.by_gpu)
    if len(gpus) > len(SERIES):
        return list(range(len(sharing)))
    return [gpus.index(alike[0]) for alike in sharing]


def _style(number: int, gpu: Gpu) -> dict[str, Any]:
    """The first line is the widest, so that it still shows under others that coincide with it."""
    lap, colour = divmod(number, len(SERIES))
    return {
        "color": SERIES[colour],
        "marker": MARKERS[(number + lap) % len(MARKERS)],
        "markersize": 9 if number == 0 else 5,
        "fillstyle": "none",
        "linewidth": 2.6 if number == 0 else 1.3,
        "linestyle": "--" if gpu.simulated else "-",
        "clip_on": False,
    }


def _needs_log(values: list[float]) -> bool:
    return min(values) > 0 and max(values) / min(values) >= LOG_RATIO


def _x_scale(ax: Axes, axis: Axis, places: list[float]) -> None:
    """Ticks on the swept values: the first, the last, and as many between as have room."""
    log = axis.numeric and _needs_log(places)
    ax.set_xscale("log" if log else "linear")
    spots = [math.log(place) for place in places] if log else places
    least_gap = (spots[-1] - spots[0]) / MOST_TICKS if axis.numeric else 0
    ticks, last_spot = [], -math.inf
    for place, spot in zip(places, spots, strict=True):
        has_room = min(spot - last_spot, spots[-1] - spot) >= least_gap
        if has_room or place == places[-1]:
            ticks.append(place)
            last_spot = spot
    columns = max(SMALL_COLUMNS // len(ticks) - 3, 4)
    ax.set_xticks(ticks, [textwrap.fill(axis.labels[place], columns, max_lines=2, placeholder="…") for place in ticks])
    margin = (spots[-1] - spots[0]) / 20
    left, right = spots[0] - margin, spots[-1] + margin
    if log:
        left, right = math.exp(left), math.exp(right)
    ax.set_xlim(left, right)
    ax.minorticks_off()


def _y_scale(ax: Axes, chart: Chart) -> None:
    """The same in every panel."""
    low, high = min(chart.figures), max(chart.figures)
    log = _needs_log([low, high])
    if log:
        ax.set(yscale="log", ylim=(low / 1.5, high * 1.5))
    else:
        ax.set_ylim(min(0, low * 1.1), max(0, high * 1.1) or 1)
    if chart.finding.endswith("_bytes"):
        byte_axis(ax, "y", log=log, ticks=4)
        return
    if not log:
        ax.locator_params("y", nbins=4, integer=all(type(figure) is int for figure in chart.figures))
    ax.minorticks_off()
    ax.yaxis.set_major_formatter(lambda value, _: _tick(chart.finding, value))


def _tick(finding: str, value: float) -> str:
    if "share" in finding:
        return f"{value * 100:g}%"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:g}"
