"""Memory over the events of a trace."""

from __future__ import annotations

import textwrap
from itertools import chain, pairwise, repeat
from typing import Any

import numpy
from matplotlib.axes import Axes

from .colours import BLUE, GREEN, GREY, INK, ORANGE, PALE, PINK, RED, SKY, YELLOW
from .marks import byte_axis, finish

LAYER_COLOURS = BLUE, ORANGE, GREEN, PINK, SKY, YELLOW  # and grey for the rest
MOST_POINTS = 300  # so that each is wide enough to see


def timeline(layers: dict[str, Any], ax: Axes, title: str, cost: Any = None, refused: int | None = None) -> Axes:
    """Bytes after each event, stacked. A long trace shows the fullest event of each stretch, so no peak is lost."""
    total: Any = sum(layers.values())
    edges = numpy.unique(numpy.linspace(0, len(total), MOST_POINTS + 1).astype(int))
    fullest = [start + total[start:end].argmax() for start, end in pairwise(edges)]
    if cost is not None:
        highest = numpy.maximum.reduceat(cost, edges[:-1])
        ax.stairs(highest, edges, fill=True, facecolor=PALE, edgecolor=INK, linewidth=0.8, label="cost")
    below = numpy.zeros(len(fullest))
    for (name, values), colour in zip(layers.items(), chain(LAYER_COLOURS, repeat(GREY)), strict=False):
        top = below + values[fullest]
        label = textwrap.fill(name, 26, max_lines=3, placeholder="…")
        if label.startswith("_"):  # which a legend would drop
            label = f" {label}"
        ax.stairs(top, edges, baseline=below, fill=True, color=colour, label=label)
        below = top
    if refused is not None:
        ax.axvline(refused, color=RED, linestyle="--", label="refused")
    ax.set_ylim(bottom=0)
    byte_axis(ax, "y")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return finish(ax, title, "event")
