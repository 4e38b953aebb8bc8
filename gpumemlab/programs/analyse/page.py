"""The timeline of a trace, and the call tree of its peak. matplotlib loads only when a timeline is drawn."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...plots.answer import Row
from ...plots.text import heading
from .kinds import KINDS
from .sources import Source
from .usage import Array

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

    usage, blocks = source.usage, source.classified
    if blocks is not None:
        layers = {heading(kind): usage.curve(blocks[blocks.kind == kind]) for kind in KINDS}
    else:
        lines = [row["where"] for row in usage.lines[:MOST_LINES]]
        layers = {line: usage.curve(usage.blocks[usage.blocks.line == line]) for line in lines}
        layers["other lines" if lines else "allocated"] = usage.requested - sum(layers.values())
    picture = Picture(origin, height=3.6)
    timeline(layers, picture.axes[0], title, reserved, source.steps, failure)
    return picture


def call_tree(source: Source) -> list[Row]:
    """The bytes at the peak under each kind and call, as rows with a `name`, `size_bytes` and further `calls`."""
    paths = []
    for block in source.at_peak.itertuples():
        stack = source.stacks[block.stack_number].calls()[:-1] if source.kinds else []
        paths.append(([heading(block.kind), *stack, block.origin] if source.kinds else [block.line], block.bytes))
    return _branches(paths, SMALLEST_CALL_SHARE * source.usage.peak_bytes)


def _branches(paths: list[tuple[list[str], int]], smallest: float) -> list[Row]:
    below: dict[str, list[tuple[list[str], int]]] = {}
    for path, size in paths:
        if path:
            below.setdefault(path[0], []).append((path[1:], size))
    rows = [
        {"name": name, "size_bytes": total, "calls": _branches(rest, smallest)}
        for name, rest in below.items()
        if (total := sum(size for _, size in rest)) >= smallest
    ]
    return sorted(rows, key=lambda row: row["size_bytes"], reverse=True)
