"""What a trace asks for over time, and from which lines, whatever allocator serves it."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy

from ...model.trace import Trace

Array = Any  # one of NumPy's

UNKNOWN_LINE = "unknown code"
OTHER_LINES = "other lines"


class Usage:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.sizes = numpy.array(trace.sizes, numpy.int64)
        self.blocks = numpy.array(trace.blocks, numpy.int64)
        allocates = numpy.array(trace.allocates, bool)
        self.changes = numpy.where(allocates, self.sizes[self.blocks], -self.sizes[self.blocks])
        self.requested = numpy.cumsum(self.changes)  # what is live after each event
        self.peak_bytes = int(self.requested.max(initial=0))
        self.peak_event = int(self.requested.argmax()) if trace else 0
        self.born = numpy.flatnonzero(allocates)
        self.died = numpy.full(len(self.sizes), len(trace))  # the trace's length for a block that is never freed
        self.died[self.blocks[~allocates]] = numpy.flatnonzero(~allocates)

    @cached_property
    def dropped(self) -> Array:
        """When the program let go of each block. It is freed later if another stream still uses it."""
        dropped = self.died.copy()
        dropped[list(self.trace.let_go)] = list(self.trace.let_go.values())
        return dropped

    @cached_property
    def line_names(self) -> list[str]:
        return list(dict.fromkeys(self.trace.where))

    @cached_property
    def line_of(self) -> Array:
        """For each block, its place in `line_names`."""
        numbers = {name: number for number, name in enumerate(self.line_names)}
        return numpy.fromiter(map(numbers.get, self.trace.where), numpy.int64, len(self.sizes))

    @property
    def has_lines(self) -> bool:
        return any(self.line_names)

    @property
    def kind_of(self) -> Array:
        """For each block, what it shares with those made by the same code: its line, or else its size."""
        return self.line_of if self.has_lines else self.sizes

    def live_after(self, event: int) -> Array:
        """The numbers of the blocks that are allocated once an event has happened."""
        return numpy.flatnonzero((self.born <= event) & (self.died > event))

    def by_line(self, blocks: Array, **amounts: Array) -> list[dict[str, Any]]:
        """A row for each line that made any of the blocks, with the sum of each amount; the first ranks them."""
        lines, group, counts = numpy.unique(self.line_of[blocks], return_inverse=True, return_counts=True)
        names = [self.line_names[line] or UNKNOWN_LINE for line in lines]
        return _ranked({"where": names, "blocks": counts.tolist()}, group, amounts)

    def by_size(self, blocks: Array, most: int | None = None, /, **amounts: Array) -> list[dict[str, Any]]:
        """The same for each size of block."""
        sizes, group, counts = numpy.unique(self.sizes[blocks], return_inverse=True, return_counts=True)
        return _ranked({"size_bytes": sizes.tolist(), "blocks": counts.tolist()}, group, amounts, most)

    def lines_after(self, event: int) -> list[dict[str, Any]]:
        """What each line holds, largest first. Empty for a trace that names no line."""
        if not self.has_lines:
            return []
        live = self.live_after(event)
        return self.by_line(live, held_bytes=self.sizes[live])

    def never_freed(self) -> list[dict[str, Any]]:
        """By line or, in a trace that names none, by size."""
        left = self.live_after(len(self.trace) - 1)
        group = self.by_line if self.has_lines else self.by_size
        return group(left, held_bytes=self.sizes[left])

    def curves(self, names: list[str]) -> dict[str, Array]:
        """What each of the named lines holds after every event, and what the others do together."""
        labels = [name or UNKNOWN_LINE for name in self.line_names]
        line_of_event = self.line_of[self.blocks]
        curves = {name: numpy.cumsum(self.changes * (line_of_event == labels.index(name))) for name in names}
        if len(names) < len(labels):
            curves[OTHER_LINES] = self.requested - sum(curves.values())
        return curves


def _ranked(
    columns: dict[str, list[Any]], group: Array, amounts: dict[str, Array], most: int | None = None
) -> list[dict[str, Any]]:
    for name, values in amounts.items():
        columns[name] = numpy.bincount(group, values).round().astype(numpy.int64).tolist()
    ranked_by = columns[next(iter(amounts))]
    order = numpy.argsort(numpy.negative(ranked_by), kind="stable")[:most]
    return [{name: values[row] for name, values in columns.items()} for row in order.tolist()]
