"""What a trace allocates over time, what is wasted beside that, and the lines behind both."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy
from pandas import DataFrame

from ...model.layout import Layout
from ...model.replay import Replay
from ...model.rules import Rules
from ...model.sizes import MiB, round_up
from ...model.trace import FailedAllocation, Trace
from ...plots.answer import Row

Array = Any  # one of NumPy's

UNKNOWN_LINE = "unknown code"

# One flat block is worth proposing if it saves this much, and this share of what its blocks cost.
SMALLEST_SAVING_BYTES, SMALLEST_SAVING_SHARE = MiB, 0.05


class Usage:
    """`blocks` has a row for each block: its `bytes`, its `line`, and the events at which it was `born` and `died`."""

    def __init__(self, trace: Trace) -> None:
        born, died = trace.lifetimes()
        self.events = len(trace)  # which is when a block that is never freed dies
        self.has_lines = any(trace.where)
        self.caller_column = "line" if self.has_lines else "bytes"  # what blocks from the same code have in common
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


class Waste:
    """The waste after one event. `parts` add up to what is reserved."""

    def __init__(self, usage: Usage, played: Replay, layout: Layout, event: int, rules: Rules) -> None:
        moment = layout.after(event)
        sizes, taken = moment.blocks.sizes, numpy.asarray(played.block_bytes)[moment.numbers]
        rounded = numpy.minimum(round_up(sizes, rules.granule_bytes), taken)
        stranded = moment.stranded_by_block()
        reserved = played.used[event] if usage.events else 0
        self._has_lines, self._rules = usage.has_lines, rules
        self._blocks = usage.blocks.iloc[moment.numbers].assign(
            wasted=stranded, gaps=(sizes + stranded - taken).clip(0)
        )
        parts = {
            "requested": sizes.sum(),
            "rounding": (rounded - sizes).sum(),
            "page_tails": (taken - rounded).sum(),
            "stranded_gaps": (sizes + stranded - taken).sum(),
            "pool_cache": reserved - (sizes + stranded).sum(),
        }
        self.parts = {name: int(size) for name, size in parts.items()}

    def by_size(self) -> list[Row]:
        return [row for row in totals(self._blocks, "bytes", wasted_bytes="wasted") if row["wasted_bytes"]]

    def by_line(self) -> list[Row]:
        rows = totals(self._blocks, "line", wasted_bytes="wasted", held_bytes="bytes", pinned_bytes="gaps")
        return [row for row in rows if row["wasted_bytes"] and self._has_lines]

    def flat_savings(self) -> list[Row]:
        """What each line would save if it made its small blocks, or its large ones, as one. The largest comes first."""
        blocks, rules = self._blocks, self._rules
        groups = blocks.groupby(["line", blocks.bytes > rules.shared_max], as_index=False)
        table = groups.agg(blocks=("born", "size"), total=("bytes", "sum"), wasted=("wasted", "sum"))
        cost = table.total + table.wasted
        table["saved"] = cost - table.total.map(rules.segment)
        saves_enough = (table.saved >= SMALLEST_SAVING_BYTES) & (table.saved >= SMALLEST_SAVING_SHARE * cost)
        worthwhile = self._has_lines & (table.blocks > 1) & saves_enough
        return table[worthwhile].sort_values("saved", ascending=False).to_dict("records")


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
