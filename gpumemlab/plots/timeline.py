"""Memory over the events of a trace."""

from __future__ import annotations

import textwrap
from itertools import pairwise
from typing import Any

import numpy
from matplotlib.axes import Axes

from .colours import BLUE, GREEN, GREY, INK, ORANGE, PALE, PINK, RED, SKY, YELLOW
from .marks import byte_axis, finish

LAYER_COLOURS = BLUE, GREEN, PINK, YELLOW, ORANGE, SKY, GREY
MOST_POINTS = 300  # so that each is wide enough to see


def timeline(layers: dict[str, Any], ax: Axes, title: str, reserved: Any, steps: Any, failure: int | None) -> Axes:
    """Bytes after each event, stacked. A long trace shows the fullest event of each stretch, so no peak is lost."""
    total: Any = sum(layers.values())
    edges = numpy.unique(numpy.linspace(0, len(total), MOST_POINTS + 1, dtype=int))
    fullest = [start + total[start:end].argmax() for start, end in pairwise(edges)]
    if reserved is not None:
        highest = numpy.maximum.reduceat(reserved, edges[:-1])
        ax.stairs(highest, edges, fill=True, facecolor=PALE, edgecolor=INK, linewidth=0.8, label="reserved")
    heights = [values[[*fullest, -1]] for values in layers.values()]  # one for each edge
    labels = [_label(name) if values.any() else "" for name, values in layers.items()]
    ax.stackplot(edges, heights, labels=labels, colors=LAYER_COLOURS, step="post", linewidth=0)
    ax.plot(total.argmax(), total.max(), "v", color=INK, clip_on=False, label="peak")
    if len(steps):
        ax.plot(steps, [0] * len(steps), "|", color=INK, markersize=12, clip_on=False, zorder=3, label="step")
    if failure is not None:
        ax.axvline(failure, color=RED, linestyle="--", label="failed allocation")
    ax.set_ylim(bottom=0)
    byte_axis(ax, "y")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.locator_params("x", integer=True, nbins=6)
    return finish(ax, title, "allocations and frees")


def _label(name: str) -> str:
    """The indent keeps a name that starts with an underscore in the legend."""
    return textwrap.fill(name, 26, max_lines=3, placeholder="…", initial_indent=" " * name.startswith("_"))
