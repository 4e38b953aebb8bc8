"""cudaMalloc and its kin."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from .base import Pool
from .card import UNLIMITED, DeviceMemory
from .packers import BestFit, Packer
from .spans import Lane, Shelf, Span

if TYPE_CHECKING:
    from ..rules import Rules


class PagePool(Pool):
    """Small blocks share pages, and a large one has pages of its own. An empty page goes back at once."""

    def __init__(self, rules: Rules, card: DeviceMemory) -> None:
        super().__init__(rules, card)
        self._granule = rules.granule_bytes
        self._shared_max = rules.shared_max
        self._regions: dict[int, int] = {}  # by segment

    def take(self, size: int, lane: Lane) -> Span:
        size += -size % self._granule
        if size > self._shared_max:
            return self._grow(size, lane.large)
        shelf = lane.small
        block = shelf.take(size) or self._grow(size, shelf)
        if block.size > size:
            shelf.add(block.split(size))
        return block

    def give(self, block: Span) -> None:
        block.absorb_gaps()
        if block.before is None and block.after is None:
            self.segments.remove(block.start)
            self.card.give(block.size, self._regions.pop(block.start))
        else:
            block.shelf.add(block)

    def packer(self, gaps: Iterable[int] = ()) -> Packer:
        return BestFit(self.rules, self.card.take, gaps, unsplit=lambda size: UNLIMITED)

    def _grow(self, size: int, shelf: Shelf) -> Span:
        size = self.rules.segment(size)
        region = self.card.take(size)
        start = self.card.place(size)
        self._regions[start] = region
        self.segments.add(start, size)
        return Span(start, size, shelf)
