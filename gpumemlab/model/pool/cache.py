"""The pools of PyTorch and CuPy."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from ..errors import OutOfMemory
from .base import Pool
from .card import UNLIMITED, DeviceMemory
from .packers import BestFit, Packer
from .segments import Segment
from .spans import Lane, Shelf, Span

if TYPE_CHECKING:
    from ..rules import Rules


class CachePool(Pool):
    """Takes segments from malloc, splits them, and keeps them until memory runs out."""

    caches = True
    draws_on_malloc = True
    malloc: Pool

    def __init__(self, rules: Rules, card: DeviceMemory, malloc: Pool) -> None:
        super().__init__(rules, card, malloc)
        self._rounded = cache(rules.rounded)
        self._shared_max = rules.shared_max
        self._max_split = rules.max_split_bytes or UNLIMITED
        self._from_malloc: dict[int, Span] = {}  # by segment
        self._emptied: dict[int, Span] = {}  # the segments that were empty at some time since the last trim
        self._next_start = card.place_range(rules.page_bytes)

    def take(self, size: int, lane: Lane) -> Span:
        size = self._rounded(size)
        if size <= self._shared_max:
            shelf = lane.small
            block = shelf.take(size) or self._grow(size, shelf)
            unsplit = 0
        else:
            shelf = lane.large
            block = shelf.take(size, self._too_large(size)) or self._grow(size, shelf)
            unsplit = self._unsplit(size)
        if block.size - size > unsplit:
            shelf.add(block.split(size))
        return block

    def give(self, block: Span) -> None:
        block.absorb_gaps()
        block.shelf.add(block)
        if block.before is None and block.after is None:
            self._emptied[block.start] = block

    def trim(self) -> None:
        for gap in self._emptied.values():
            if gap.free and gap.before is None and gap.after is None and not gap.shelf.private:
                gap.shelf.remove(gap)
                self._release(gap)
        self._emptied.clear()

    def packer(self, gaps: Iterable[int] = ()) -> Packer:
        return BestFit(self.rules, self.malloc.packer().take, gaps, self._unsplit, self._too_large)

    def _unsplit(self, size: int) -> int:
        """The largest remainder that stays with a large block."""
        return self._shared_max if size < self._max_split else UNLIMITED

    def _too_large(self, size: int) -> int:
        """The smallest gap that a large request leaves alone."""
        return self._max_split if size < self._max_split else size + self.rules.oversize_slack_bytes

    def _grow(self, size: int, shelf: Shelf) -> Span:
        segment = self.rules.segment(size)
        try:
            return self._buy(segment, shelf)
        except OutOfMemory:
            if self._release_oversize(size, shelf):
                with suppress(OutOfMemory):
                    return self._buy(segment, shelf)
            if not shelf.private:  # nothing can be freed while a graph is being captured
                self.trim()
            return self._buy(segment, shelf)

    def _release_oversize(self, size: int, shelf: Shelf) -> bool:
        """Release one unsplit segment that makes room, or else several; says whether that came to enough."""
        if not self.rules.max_split_bytes:
            return False
        missing = max(size, self._max_split)
        oversize = shelf.take_all(self._max_split)
        for gap in oversize:
            shelf.add(gap)
        whole = [gap for gap in oversize if gap.before is None and gap.after is None]
        smallest_enough = [gap for gap in whole if gap.size >= missing][:1]
        for gap in smallest_enough or reversed(whole):
            shelf.remove(gap)
            self._release(gap)
            missing -= gap.size
            if missing <= 0:
                return True
        return False

    def _buy(self, size: int, shelf: Shelf) -> Span:
        bought = self.malloc.take(size, self.malloc.lane())
        start = bought.start
        if self.rules.ties == "segment age":  # with addresses that rise, the lowest gap is in the oldest segment
            start = self._next_start
            self._next_start += size
        self._from_malloc[start] = bought
        self.segments.add(start, size)
        return Span(start, size, shelf)

    def _release(self, segment: Span) -> None:
        self.segments.remove(segment.start)
        self.malloc.give(self._from_malloc.pop(segment.start))

    def _rebuild(self, layout: Sequence[Segment]) -> list[tuple[Segment, Span]]:
        rebuilt = []
        for segment in sorted(layout, key=lambda segment: -segment.address):  # the order in which the driver gave them
            lane = self.lane(segment.stream, segment.pool)
            rebuilt.append((segment, self._buy(segment.size, lane.small if segment.small else lane.large)))
        return rebuilt
