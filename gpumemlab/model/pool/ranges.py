"""cudaMallocAsync's pool."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from ..errors import OutOfMemory
from ..sizes import round_up
from .base import Pool
from .card import UNLIMITED, DeviceMemory
from .packers import EndToEnd, Packer
from .spans import Lane, Shelf, Span

if TYPE_CHECKING:
    from ..rules import Rules


class RangePool(Pool):
    """One address range whose pages are mapped while a block touches them.

    Gaps that are mapped throughout are tried before those that would need a page.
    """

    straddles = True

    def __init__(self, rules: Rules, card: DeviceMemory) -> None:
        super().__init__(rules, card)
        self._granule = rules.granule_bytes
        self._page = rules.page_bytes
        self._page_cost = rules.page_bytes * (100 + rules.allowance_percent) // 100
        self._mapped_bytes = 0
        self._mapped_gaps, self._other_gaps = Shelf(self), Shelf(self)
        self._other_gaps.add(Span(card.place_range(self._page), UNLIMITED, self._other_gaps))

    @property
    def held_bytes(self) -> int:
        return self._mapped_bytes

    def take(self, size: int, lane: Lane) -> Span:
        size += -size % self._granule
        block = self._mapped_gaps.take(size)
        still_unmapped = 0
        if block is None:
            block = self._other_gaps.take(size)
            assert block is not None, "the range has no end"
            still_unmapped = self._unmapped(block.start + size, block.start + block.size)
            self._map(block, self._unmapped(block.start, block.start + block.size) - still_unmapped)
        if block.size > size:
            self._shelve(block.split(size), still_unmapped)
        return block

    def give(self, block: Span) -> None:
        start, end = block.start, block.start + block.size
        block.absorb_gaps()
        gap_end = block.start + block.size
        unmapped = self._unmapped(block.start, gap_end)
        if unmapped:
            freed = unmapped - self._unmapped(block.start, start) - self._unmapped(end, gap_end)
            self.card.unmap(self._cost(freed))
            self._mapped_bytes -= freed
        self._shelve(block, unmapped)

    def packer(self, gaps: Iterable[int] = ()) -> Packer:
        return EndToEnd(self.rules, self.card.map, gaps, page=lambda size: self._page)

    def _map(self, gap: Span, size: int) -> None:
        try:
            self.card.map(self._cost(size))
        except OutOfMemory:
            self._other_gaps.add(gap)
            raise
        self._mapped_bytes += size

    def _cost(self, size: int) -> int:
        return size // self._page * self._page_cost

    def _shelve(self, gap: Span, unmapped: int) -> None:
        gap.shelf = self._other_gaps if unmapped else self._mapped_gaps
        gap.shelf.add(gap)

    def _unmapped(self, start: int, end: int) -> int:
        """The whole pages in a gap."""
        if end - start < self._page:
            return 0
        return end - end % self._page - round_up(start, self._page)
