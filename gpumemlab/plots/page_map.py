"""Which pages a set of blocks holds and pins, after any event.

A held byte is live, cached (emptying the pool would give it back) or stranded (a live block keeps it from going back).
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy

Array = Any  # one of NumPy's

WHOLE_SEGMENT = 1 << 62  # as a unit
MOST_PAGES = 1 << 20


@dataclass(frozen=True)
class Spans:
    """Ranges of addresses, each there from the event `born` until the event `died`."""

    starts: Array
    sizes: Array
    born: Array
    died: Array

    @property
    def ends(self) -> Array:
        return self.starts + self.sizes

    def __getitem__(self, chosen: Array) -> Spans:
        return Spans(self.starts[chosen], self.sizes[chosen], self.born[chosen], self.died[chosen])

    def __add__(self, more: Spans) -> Spans:
        return Spans(*(numpy.concatenate([column, vars(more)[name]]) for name, column in vars(self).items()))

    def alive(self, event: int) -> Array:
        return (self.born <= event) & (self.died > event)

    def rounded_out(self, unit: Array, origin: Array = 0) -> Spans:
        """To whole units, counted from `origin`."""
        before, after = (self.starts - origin) % unit, (origin - self.ends) % unit
        return replace(self, starts=self.starts - before, sizes=before + self.sizes + after)

    def most_bytes(self) -> int:
        """That are there at once."""
        events = self.died.max(initial=0) + 1
        changes = numpy.bincount(self.born, self.sizes, events) - numpy.bincount(self.died, self.sizes, events)
        return int(changes.cumsum().max())


class _Row:
    """The pages that some spans touch, side by side with nothing between them. The spans are in address order."""

    def __init__(self, spans: Spans, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        firsts = spans.starts // page_bytes
        reached = numpy.maximum.accumulate((spans.ends - 1) // page_bytes + 1)
        skips = firsts - numpy.concatenate([[0], reached[:-1]])
        self._run_starts = firsts[skips > 0]  # a run is a stretch of pages with none skipped
        self._skipped = numpy.concatenate([[0], skips[skips > 0].cumsum()])  # before each run
        self.count = int(reached.max(initial=0) - self._skipped[-1])

    def places(self, addresses: Array) -> Array:
        """In bytes from the start of the row."""
        run = numpy.searchsorted(self._run_starts, addresses // self.page_bytes, "right")
        return addresses - self._skipped[run] * self.page_bytes

    def addresses(self) -> Array:
        """Of each page."""
        pages = numpy.arange(self.count)
        run = numpy.searchsorted(self._run_starts - self._skipped[1:], pages, "right")
        return (pages + self._skipped[run]) * self.page_bytes

    def covered(self, spans: Spans) -> Array:
        """How many bytes of each page the spans cover."""
        starts = self.places(spans.starts)
        return (self._after(starts) - self._after(starts + spans.sizes)).clip(0, self.page_bytes)

    def _after(self, places: Array) -> Array:
        """For each page, the sum over the places of its bytes that lie after that place."""
        pages, offsets = numpy.divmod(places.clip(0, self.count * self.page_bytes), self.page_bytes)
        passed = numpy.bincount(pages, minlength=self.count + 1).cumsum()
        before = numpy.bincount(pages, offsets, self.count + 1).astype(numpy.int64)
        return (passed * self.page_bytes - before)[: self.count]


@dataclass(frozen=True)
class Moment:
    """The pages that are held after one event."""

    # For each page.
    numbers: Array
    live_bytes: Array
    stranded_bytes: Array
    cached_bytes: Array

    # For each live block: its number, and the first and the last of the pages above that it pins.
    blocks: Array
    first_pinned: Array
    last_pinned: Array

    def pinning(self, index: int) -> Array:
        """The blocks that keep a page from going back."""
        return self.blocks[(self.first_pinned <= index) & (index <= self.last_pinned)]


class PageMap:
    """Every page that is ever held has one number, in address order."""

    def __init__(self, blocks: Spans, segments: Spans, units: Array, page_bytes: int, events: int) -> None:
        """`segments` are what the allocator holds. `units` has, for each block, the size in which that goes back."""
        self.blocks, self.events = blocks, events
        self._units = numpy.broadcast_to(units, blocks.sizes.shape)
        self._segments = segments[numpy.argsort(segments.starts)]
        self._by_address = numpy.argsort(blocks.starts)  # searches are several times quicker in this order
        self._by_address = self._by_address[blocks.sizes[self._by_address] > 0]
        self._sorted_blocks = blocks[self._by_address]

        self.page_bytes = page_bytes
        self._every_page = _Row(self._segments, page_bytes)
        most_bytes = segments.most_bytes()
        while min(self._every_page.count, most_bytes // self.page_bytes) > MOST_PAGES:
            self.page_bytes *= 2
            self._every_page = _Row(self._segments, self.page_bytes)
        self.count = self._every_page.count
        self.most_held = min(self.count, most_bytes // self.page_bytes)
        self.pages_in_one = self.page_bytes // page_bytes  # over 1 only for terabytes

    def at(self, event: int) -> Moment:
        segments = self._segments[numpy.flatnonzero(self._segments.alive(event))]
        chosen = numpy.flatnonzero(self._sorted_blocks.alive(event))
        if not len(segments.starts):
            chosen = chosen[:0]  # a full card may have taken back a block that only waited for a stream
        blocks, numbers = self._sorted_blocks[chosen], self._by_address[chosen]

        home = (numpy.searchsorted(segments.starts, blocks.starts, "right") - 1).clip(0)
        pins = blocks.rounded_out(numpy.minimum(self._units[numbers], segments.sizes[home]), segments.starts[home])

        row = _Row(segments, self.page_bytes)
        held = row.covered(segments)
        pinned = numpy.minimum(row.covered(pins), held)
        live = numpy.minimum(row.covered(blocks), pinned)
        pin_starts = row.places(pins.starts)
        return Moment(
            numbers=self._every_page.places(row.addresses()) // self.page_bytes,
            live_bytes=live,
            stranded_bytes=pinned - live,
            cached_bytes=held - pinned,
            blocks=numbers,
            first_pinned=pin_starts // self.page_bytes,
            last_pinned=(pin_starts + pins.sizes - 1) // self.page_bytes,
        )
