"""What a trace allocates over time, and from which lines, whatever allocator serves it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy
from pandas import DataFrame

from ...model.trace import FailedAllocation, Trace
from ...plots.answer import Row

Array = Any  # one of NumPy's

UNKNOWN_LINE = "unknown code"


class Usage:
    """`blocks` has a row for each block: its `bytes`, its `line`, and the events at which it was `born` and `died`."""

    def __init__(self, trace: Trace) -> None:
        born, died = trace.lifetimes()
        self.events = len(trace)  # which is when a block that is never freed dies
        self.has_lines = any(trace.where)
        self.blocks = DataFrame({"bytes": numpy.array(trace.sizes), "born": born, "died": died}, dtype="int64")
        self.blocks["line"] = [line or UNKNOWN_LINE for line in trace.where]
        self.requested = self.curve(self.blocks)
        self.peak_bytes = int(self.requested.max(initial=0))
        self.peak_event = int(self.requested.argmax()) if trace else 0

    def curve(self, blocks: DataFrame) -> Array:
        """The bytes of these blocks that are allocated after each event."""
        changes = numpy.zeros(self.events + 1, numpy.int64)
        changes[blocks.born] = blocks.bytes
        changes[blocks.died] = -blocks.bytes
        return changes[:-1].cumsum()

    @cached_property
    def lines(self) -> list[Row]:
        """What each line has allocated at the peak, largest first."""
        at_peak = allocated_after(self.blocks, self.peak_event)
        return totals(at_peak, "line", held_bytes="bytes") if self.has_lines else []


def before(curve: Array, failure: FailedAllocation) -> int:
    """The value of a curve just before an allocation failed."""
    return int(curve[failure.event - 1]) if failure.event else 0


def allocated_after(blocks: DataFrame, event: int) -> DataFrame:
    return blocks[(blocks.born <= event) & (blocks.died > event)]


def totals(blocks: DataFrame, by: str, **columns: str) -> list[Row]:
    """A row for each `line`, or for each size (`bytes`), with the sums of some columns. The first sum ranks them."""
    groups = blocks.groupby(blocks[by].rename("where" if by == "line" else "size_bytes"), sort=False)
    table = groups.agg(blocks=("born", "size"), **{name: (column, "sum") for name, column in columns.items()})
    return table.sort_values(next(iter(columns)), ascending=False, kind="stable").reset_index().to_dict("records")
