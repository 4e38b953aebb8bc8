"""Best fit over segments: the one mechanism behind every allocator."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Mapping
from typing import Any

from sortedcontainers import SortedList

from .errors import OutOfMemory, Skipped
from .profile import Rules

UNLIMITED = 1 << 61
ALIGNMENT, RESERVATION, TAILS = 2 << 20, 32 << 20, 32


class Card:
    """Physical memory: regions that no segment spans. Pages are remapped, so a region never fragments."""

    def __init__(self, regions: list[int]) -> None:
        self.room = list(regions)
        self.used = 0
        self._taken: dict[int, tuple[int, int]] = {}
        self._lowest = 1 << 60
        self._tails: deque[list[int]] = deque(maxlen=TAILS)  # the start and end of each, newest first

    def take(self, size: int, count: int = 1) -> int:
        """Charge equal segments, each to the first region with room; returns the last region used."""
        for region, room in enumerate(self.room):
            here = min(count, room // size)
            self.room[region] -= here * size
            self.used += here * size
            count -= here
            if not count:
                return region
        raise OutOfMemory(size)

    def give(self, size: int, region: int) -> None:
        self.room[region] += size
        self.used -= size

    def allocate(self, size: int) -> int:
        region = self.take(size)
        address = self._place(-(-size // ALIGNMENT) * ALIGNMENT)
        self._taken[address] = size, region
        return address

    def _place(self, size: int) -> int:
        """Addresses as the driver hands them out, for the pools that break ties by address.

        It reserves ranges downwards, and first tries the unused tails of the newest ones.
        """
        for tail in self._tails:
            if tail[0] + size <= tail[1]:
                tail[0] += size
                if tail[0] == tail[1]:
                    self._tails.remove(tail)
                return tail[0] - size
        end = self._lowest
        self._lowest += -size // RESERVATION * RESERVATION
        if self._lowest + size < end:
            self._tails.appendleft([self._lowest + size, end])
        return self._lowest

    def free(self, address: int) -> None:
        self.give(*self._taken.pop(address))


class _Queue(OrderedDict[int, None]):
    """Equal gaps, oldest first, under the method names of a SortedList."""

    add = OrderedDict.setdefault
    remove = OrderedDict.__delitem__


# Distinct gap sizes in order, and the gaps of each size in tie order.
Shelf = tuple[list[int], dict[int, Any]]


class Pool:
    """Small blocks share pages; large ones get segments of their own, which only a cache splits."""

    def __init__(self, rules: Rules, source: Card | Pool) -> None:
        self.rules, self.source = rules, source
        self.blocks: dict[int, int] = {}
        self.segments: dict[int, int] = {}
        self._gaps: dict[int, tuple[int, Shelf]] = {}
        self._gap_ending: dict[int, int] = {}
        self._small: Shelf = [], {}
        self._large: Shelf = [], {}
        self._bin = _Queue if rules.ties == "oldest" else SortedList
        self._granule, self._shared_max, self._caches = rules.granule_bytes, rules.shared_max, rules.kind == "cache"

    def allocate(self, size: int) -> int:
        size = -(-size // self._granule) * self._granule
        small = size <= self._shared_max
        sizes, bins = shelf = self._small if small else self._large
        index = bisect_left(sizes, size)
        if index < len(sizes):
            address = next(iter(bins[sizes[index]]))
            room = self._close(address)
        else:
            room = self.rules.segment(size)
            address = self._grow(room)
        if room > size and (small or (self._caches and room - size > self._shared_max)):
            self._open(address + size, room - size, shelf)
            room = size
        self.blocks[address] = room
        return address

    def free(self, address: int) -> None:
        shelf = self._small if (size := self.blocks.pop(address)) <= self._shared_max else self._large
        start, size = self._merge(address, size)
        if not self._caches and self.segments.get(start) == size:
            self._release(start)
        else:
            self._open(start, size, shelf)

    def trim(self) -> None:
        """Give back the segments that hold no block."""
        for start in [s for s, size in self.segments.items() if s in self._gaps and self._gaps[s][0] == size]:
            self._close(start)
            self._release(start)

    def _grow(self, size: int) -> int:
        try:
            address = self.source.allocate(size)
        except OutOfMemory:
            if not self._caches:
                raise
            self.trim()
            address = self.source.allocate(size)
        self.segments[address] = size
        return address

    def _release(self, start: int) -> None:
        del self.segments[start]
        self.source.free(start)

    def _merge(self, start: int, size: int) -> tuple[int, int]:
        """Join a freed block with the gaps on both sides, within its segment."""
        end = start + size
        if end in self._gaps and end not in self.segments:
            size += self._close(end)
        if start in self._gap_ending and start not in self.segments:
            start = self._gap_ending[start]
            size += self._close(start)
        return start, size

    def _open(self, start: int, size: int, shelf: Shelf) -> None:
        sizes, bins = shelf
        if size not in bins:
            bins[size] = self._bin()
            insort(sizes, size)
        bins[size].add(start)
        self._gaps[start] = size, shelf
        self._gap_ending[start + size] = start

    def _close(self, start: int) -> int:
        size, (sizes, bins) = self._gaps.pop(start)
        del self._gap_ending[start + size]
        if len(bins[size]) == 1:
            del bins[size], sizes[bisect_left(sizes, size)]
        else:
            bins[size].remove(start)
        return size


class RangePool(Pool):
    """One address range whose pages are mapped while a block touches them.

    Gaps that are mapped throughout are tried before those that would need a page.
    """

    def __init__(self, rules: Rules, card: Card) -> None:
        super().__init__(rules, card)
        self._card, self._page = card, rules.page_bytes
        self._open(0, UNLIMITED, self._large)

    def allocate(self, size: int) -> int:
        size = -(-size // self._granule) * self._granule
        sizes, bins = self._small if self._small[0] and self._small[0][-1] >= size else self._large
        room = sizes[bisect_left(sizes, size)]
        address: int = next(iter(bins[room]))
        unmapped = self._unmapped(address + size, room - size)
        if needed := self._unmapped(address, room) - unmapped:
            if needed > sum(self._card.room):
                raise OutOfMemory(size)
            self._map(needed)
        self._close(address)
        if room > size:
            self._open(address + size, room - size, self._large if unmapped else self._small)
        self.blocks[address] = size
        return address

    def free(self, address: int) -> None:
        end = address + self.blocks.pop(address)
        start, size = self._merge(address, end - address)
        if unmapped := self._unmapped(start, size):
            self._map(self._unmapped(start, address - start) + self._unmapped(end, start + size - end) - unmapped)
        self._open(start, size, self._large if unmapped else self._small)

    def _map(self, size: int) -> None:
        self._card.give(-size, 0)

    def _unmapped(self, start: int, size: int) -> int:
        return max(0, (start + size) // self._page + -start // self._page) * self._page


def build_pool(allocators: Mapping[str, Rules], name: str, card: Card, malloc: Pool | None = None) -> Pool:
    """An allocator over a card; a cache is stacked on `malloc`."""
    rules = allocators[name]
    if rules.kind == "range":
        return RangePool(rules, card)
    if rules.kind == "pages":
        return Pool(rules, card)
    return Pool(rules, malloc or Pool(malloc_rules(allocators, name), card))


def malloc_rules(allocators: Mapping[str, Rules], cache: str) -> Rules:
    if "malloc" not in allocators or allocators["malloc"].kind != "pages":
        raise Skipped(f"{cache} draws on malloc, for which the profile has no figures")
    return allocators["malloc"]
