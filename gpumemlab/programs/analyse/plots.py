"""The timelines of the answers. matplotlib loads only when one is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .usage import Array, Usage

if TYPE_CHECKING:
    from ...plots.style import Picture

MOST_LINES = 6


def plot_lines(usage: Usage, title: str, origin: str, cost: Array = None, refused: int | None = None) -> Picture:
    """What is requested, stacked by the lines that hold the peak, under what it costs."""
    from ...plots.style import Picture
    from ...plots.timeline import timeline

    largest = [row["where"] for row in usage.lines_after(usage.peak_event)[:MOST_LINES]]
    layers = usage.curves(largest) if largest else {"requested": usage.requested}
    picture = Picture(origin, height=3.4)
    timeline(layers, picture.axes[0], title, cost, refused)
    return picture
