"""PyTorch's pool with `expandable_segments:True`."""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from ..errors import OutOfMemory
from ..sizes import round_up
from .base import Pool
from .card import UNLIMITED, DeviceMemory
from .packers import EndToEnd, Packer
from .segments import Segment
from .spans import Lane, Shelf, Span

if TYPE_CHECKING:
    from ..rules import Rules


@dataclass
class _Range:
    """The addresses behind one shelf. A hole is a span that is not mapped; the last one has no end."""

    page: int
    origin: int
    holes: list[Span]  # in address order


class ExpandablePool(Pool):
    """Each shelf has one address range, whose pages are mapped as it grows and unmapped when memory runs out."""

    caches = True
    straddles = True

    def __init__(self, rules: Rules, card: DeviceMemory) -> None:
        super().__init__(rules, card)
        self._rounded = cache(rules.rounded)
        self._shared_max = rules.shared_max
        self._smallest = rules.granule_bytes
        self._max_split = rules.max_split_bytes or UNLIMITED
        self._ranges: dict[Shelf, _Range] = {}
        self._holes: set[Span] = set()

    def take(self, size: int, lane: Lane) -> Span:
        size = self._rounded(size)
        shelf = lane.small if size <= self._shared_max else lane.large
        block = shelf.take(size)
        if block is not None and block.after in self._holes:
            block = self._spare_the_edge(block, shelf)
        if block is not None and block.size >= self._max_split and self._too_large(block, size):
            shelf.add(block)
            block = None
        if block is None:
            block = self._grow(size, shelf)
        if block.size - size >= self._smallest:
            shelf.add(block.split(size))
        return block

    def give(self, block: Span) -> None:
        block.absorb_gaps()
        block.shelf.add(block)

    def trim(self) -> None:
        for shelf, addresses in self._ranges.items():
            if not shelf.private:
                for gap in shelf.take_all(addresses.page):
                    self._unmap_within(gap, addresses)

    def packer(self, gaps: Iterable[int] = ()) -> Packer:
        return EndToEnd(self.rules, self.card.map, gaps, self._page)

    def _page(self, size: int) -> int:
        if size <= self._shared_max:
            return self.rules.page_bytes
        return self.rules.medium_page_bytes or self.rules.page_bytes

    def _too_large(self, gap: Span, size: int) -> bool:
        return size < self._max_split or gap.size >= size + self.rules.oversize_slack_bytes

    def _spare_the_edge(self, gap: Span, shelf: Shelf) -> Span:
        """A gap that can grow counts at its full reach, so the next gap by size may be the better fit."""
        passed = []
        while True:
            rival = shelf.take(gap.size)
            if rival is None:
                break
            if self._reach(rival) >= self._reach(gap):
                passed.append(rival)
                break
            passed.append(gap)
            gap = rival
        for other in passed:
            shelf.add(other)
        return gap

    def _reach(self, gap: Span) -> int:
        after = gap.after
        return gap.size + after.size if after is not None and after in self._holes else gap.size

    def _grow(self, size: int, shelf: Shelf) -> Span:
        addresses = self._range(shelf, self._page(size))
        try:
            return self._map_room(size, addresses)
        except OutOfMemory:
            if not shelf.private:  # nothing can be freed while a graph is being captured
                self.trim()
            return self._map_room(size, addresses)

    def _range(self, shelf: Shelf, page: int) -> _Range:
        if shelf not in self._ranges:
            everything = Span(self.card.place_range(page), UNLIMITED, shelf)
            self._holes.add(everything)
            self._ranges[shelf] = _Range(page, everything.start, [everything])
        return self._ranges[shelf]

    def _map_room(self, size: int, addresses: _Range) -> Span:
        """Map the pages that are missing from the lowest stretch of holes and gaps that is long enough."""
        for hole in addresses.holes:
            first = hole.before if hole.before is not None and hole.before.free else hole
            end = first.start + size
            stretch = list(self._unused(first, end))
            if stretch[-1].start + stretch[-1].size >= end:
                break
        missing = {
            span: min(span.size, round_up(end - span.start, addresses.page)) for span in stretch if span in self._holes
        }
        self.card.map(sum(missing.values()))
        block = first
        for hole, length in missing.items():
            block = self._map(hole, length, addresses)
        block.shelf.remove(block)
        return block

    def _unused(self, span: Span | None, end: int) -> Iterator[Span]:
        """Holes and gaps, up to the first block or to `end`."""
        while span is not None and span.start < end and (span.free or span in self._holes):
            yield span
            span = span.after

    def _map(self, hole: Span, size: int, addresses: _Range) -> Span:
        """Turn the start of a hole into a gap, joined with its neighbours."""
        self._fill(hole, size, addresses)
        self.give(hole)
        return hole

    def _fill(self, hole: Span, size: int, addresses: _Range) -> None:
        """Turn the start of a hole into a block."""
        self._forget(hole, addresses)
        if size < hole.size:
            self._note(hole.split(size), addresses)
        self.segments.map(hole.start, size)

    def _unmap_within(self, gap: Span, addresses: _Range) -> None:
        """Turn a gap's whole pages into a hole, and put its ends back on the shelf."""
        start = gap.start + (addresses.origin - gap.start) % addresses.page
        size = (gap.start + gap.size - start) // addresses.page * addresses.page
        shelf, hole = gap.shelf, gap
        if size <= 0:
            shelf.add(gap)
            return
        if gap.start < start:
            hole = gap.split(start - gap.start)
            shelf.add(gap)
        if size < hole.size:
            shelf.add(hole.split(size))
        self.card.unmap(size)
        self.segments.unmap(start, size)
        for neighbour in hole.before, hole.after:
            if neighbour is not None and neighbour in self._holes:
                self._forget(neighbour, addresses)
                hole.absorb(neighbour)
        self._note(hole, addresses)

    def _note(self, hole: Span, addresses: _Range) -> None:
        self._holes.add(hole)
        insort(addresses.holes, hole, key=lambda span: span.start)

    def _forget(self, hole: Span, addresses: _Range) -> None:
        self._holes.remove(hole)
        addresses.holes.remove(hole)

    def _rebuild(self, layout: Sequence[Segment]) -> list[tuple[Segment, Span]]:
        rebuilt = []
        shifts: dict[Shelf, int] = {}  # from a recorded address to ours
        for segment in sorted(layout, key=lambda segment: segment.address):
            lane = self.lane(segment.stream, segment.pool)
            shelf = lane.small if segment.small else lane.large
            addresses = self._range(shelf, self._page(0 if segment.small else UNLIMITED))
            start = segment.address + shifts.setdefault(shelf, addresses.origin - segment.address)
            hole = addresses.holes[-1]
            if hole.start < start:
                hole = hole.split(start - hole.start)
                self._note(hole, addresses)
            self.card.map(segment.size)
            self._fill(hole, segment.size, addresses)
            rebuilt.append((segment, hole))
        return rebuilt
