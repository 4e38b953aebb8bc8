"""The timeline of a trace, and the call tree of its peak. matplotlib loads only when a timeline is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy
from pandas import DataFrame

from ...model.layout import Array
from ...plots.answer import Row
from ...plots.text import heading
from .kinds import KINDS
from .sources import Source

if TYPE_CHECKING:
    from ...plots.style import Picture

MOST_LINES = 6
SMALLEST_CALL_SHARE = 0.001  # of the peak


def plot_timeline(
    source: Source, title: str, origin: str, reserved: Array = None, failure: int | None = None
) -> Picture:
    """What is allocated, stacked by kind or else by line, under what is reserved."""
    from ...plots.style import Picture
    from ...plots.timeline import timeline

    blocks = source.classified
    if source.kinds:
        layers = {heading(kind): source.curve(blocks[blocks.kind == kind]) for kind in KINDS}
    else:
        lines = [row["where"] for row in source.lines[:MOST_LINES]]
        layers = {line: source.curve(blocks[blocks.line == line]) for line in lines}
        layers["other lines" if lines else "allocated"] = source.requested - sum(layers.values())
    picture = Picture(origin, height=3.6)
    timeline(layers, picture.axes[0], title, reserved, source.steps, failure)
    return picture


def call_tree(source: Source) -> list[Row]:
    """The bytes at the peak under each kind and call, as rows with a `name`, `size_bytes` and further `calls`."""

    def path(block: Any) -> list[str]:
        if not source.kinds:
            return [block.line]
        return [heading(block.kind), *block.calls[:-1], block.origin]

    def branches(blocks: DataFrame, depth: int) -> list[Row]:
        return [
            {"name": name, "size_bytes": below.bytes.sum(), "calls": branches(below, depth + 1)}
            for name, below in blocks.groupby(blocks.path.str[depth])
            if below.bytes.sum() >= SMALLEST_CALL_SHARE * source.peak_bytes
        ]

    return branches(source.at_peak.assign(path=numpy.fromiter(map(path, source.at_peak.itertuples()), object)), 0)
