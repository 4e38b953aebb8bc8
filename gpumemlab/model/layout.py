"""Where an allocator's memory is after any event, and the one definition of stranded bytes.

Every reserved byte is one of three things:

- requested: the program asked for it, and has not freed it;
- cached: emptying the allocator's cache would give it back;
- stranded: neither. It is rounding, or lies in a page or segment that an allocated block keeps reserved.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy

from .replay import Replay
from .trace import Trace

Array = Any  # one of NumPy's

WHOLE_SEGMENT = 1 << 62  # as the unit in which memory goes back


@dataclass(frozen=True)
class Ranges:
    """Ranges of addresses, each there from the event `born` until the event `died`."""

    starts: Array
    sizes: Array
    born: Array
    died: Array

    @property
    def ends(self) -> Array:
        return self.starts + self.sizes

    def __getitem__(self, chosen: Array) -> Ranges:
        return Ranges(*(column[chosen] for column in vars(self).values()))

    def __add__(self, more: Ranges) -> Ranges:
        return Ranges(*map(numpy.append, vars(self).values(), vars(more).values()))

    def after(self, event: int) -> Array:
        """The numbers of those that are there after an event, in address order."""
        there = numpy.flatnonzero((self.born <= event) & (self.died > event) & (self.sizes > 0))
        return there[numpy.argsort(self.starts[there])]

    def rounded_out(self, unit: Array, origin: Array = 0) -> Ranges:
        """Widened to whole units, which are counted from `origin`."""
        below = (self.starts - origin) % unit
        above = (origin - self.ends) % unit
        return replace(self, starts=self.starts - below, sizes=below + self.sizes + above)


@dataclass(frozen=True)
class Moment:
    """The memory after one event. Everything is in address order."""

    segments: Ranges  # what is reserved; those that share a page overlap
    numbers: Array  # of the allocated blocks, in the trace
    blocks: Ranges  # what was requested for each
    kept: Ranges  # what each keeps reserved; those of neighbours overlap

    def stranded_by_block(self) -> Array:
        """Each block's share of the stranded bytes. Two that keep the same gap reserved have half of it each."""
        starts = self.kept.starts.copy()
        ends = self.kept.ends
        middles = (self.blocks.ends[:-1] + self.blocks.starts[1:]) // 2
        ends[:-1] = middles.clip(starts[1:], ends[:-1])  # which leaves an end that is below the next start
        starts[1:] = numpy.maximum(starts[1:], ends[:-1])
        return ends - starts - self.blocks.sizes


@dataclass(frozen=True)
class Layout:
    """The blocks and segments of a whole trace."""

    blocks: Ranges
    segments: Ranges
    units: Array  # for each block, or one for all: the page in which its memory goes back, or WHOLE_SEGMENT

    def after(self, event: int) -> Moment:
        segments = self.segments[self.segments.after(event)]
        numbers = self.blocks.after(event)
        blocks = self.blocks[numbers]
        homes = segments[numpy.searchsorted(segments.starts, blocks.starts, "right") - 1]
        units = numpy.broadcast_to(self.units, self.blocks.sizes.shape)[numbers]
        return Moment(segments, numbers, blocks, blocks.rounded_out(numpy.minimum(units, homes.sizes), homes.starts))


def layout_of(trace: Trace, played: Replay) -> Layout:
    """The layout of a replay, or of what a snapshot recorded. Pinned blocks on the host are left out."""
    born, died = trace.lifetimes()
    died[list(trace.free_requested)] = list(trace.free_requested.values())  # a pool that runs short takes these back
    blocks = Ranges(numpy.array(played.addresses), numpy.array(trace.sizes), born, died)
    segments = Ranges(*numpy.array(played.segments.log, numpy.int64).reshape(-1, 4).T)
    units = numpy.full(len(born), WHOLE_SEGMENT)
    names = numpy.array(trace.allocators, object)
    blocks.sizes[~numpy.isin(names, list(played.rules))] = 0
    for name, rules in played.rules.items():
        own = names == name
        if rules.straddles:
            units[own] = numpy.where(blocks.sizes[own] > rules.shared_max, rules.large_page, rules.page_bytes)
        if rules.kind == "range":  # it has no segments: a page is reserved while a block touches it
            segments += blocks[own].rounded_out(rules.page_bytes)
    if malloc := played.malloc:  # which reserves whole pages for a pool's segments
        shares_a_page = segments.sizes <= malloc.shared_max
        segments = segments.rounded_out(numpy.where(shares_a_page, malloc.page_bytes, malloc.large_granularity))
    return Layout(blocks, segments, units)
