"""The largest block, and how to take all of a GPU."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from ...model.errors import Disturbed
from ...model.rules import Rules
from ..base import Device
from .holding import ATTEMPTS, MOVED, Holding, steady

STEPS_DOWN = 4
MAX_REGIONS = 64


@dataclass(frozen=True)
class Largest:
    size: int
    tries: int


class _Search:
    """For the largest block. A refusal is cheap and a huge success is not, so it steps down before it bisects."""

    def __init__(self, held: Holding, rules: Rules) -> None:
        self._held, self._page, self._granule = held, rules.page_bytes, rules.granule_bytes
        self.tries = 0

    def refuses(self, size: int) -> bool:
        self.tries += 1
        return self._held.refuses(size)

    def take(self) -> tuple[int, int | None]:
        """The block's size, and its address if there is one."""
        page = self._page
        top = self._held.device.free_memory(self._held.allocator) // page * page
        low, high = 0, top + page
        for candidate in range(top, max(0, top - STEPS_DOWN * page), -page):
            if not self.refuses(candidate + 1):  # asked first, so that the block itself is taken only once
                low = candidate
                break
            self.tries += 1
            address = self._held.try_take(candidate)
            if address is not None:
                return candidate, address
            high = candidate
        size = self._bisect(low, high)
        return size, self._held.try_take(size) if size else None

    def _bisect(self, size: int, high: int) -> int:
        for unit in self._page, self._granule, 1:
            size += unit * bisect_left(range(size + unit, high, unit), True, key=self.refuses)
            high = size + unit
            if self.refuses(size + 1):
                break
        return size


def take_largest(held: Holding, rules: Rules) -> Largest:
    """Take the largest block there is, to the byte.

    A driver now and then refuses what it gives a moment later, so an answer is confirmed: it is whole pages and no
    other is left, or else a byte more is refused once again. Either counts only if nobody else took memory meanwhile.
    """
    search, page = _Search(held, rules), rules.page_bytes
    for _ in range(ATTEMPTS):
        before = held.used
        size, address = search.take()
        if address is not None:
            if size % page == 0 and held.refuses(page) and held.used - before <= size:
                return Largest(size, search.tries)
            held.give(address)
            held.device.trim(held.allocator)
        confirmed = search.refuses(size + 1) and held.used <= before
        if confirmed and (not size or held.try_take(size) is not None):
            return Largest(size, search.tries)
    raise Disturbed(MOVED)


def take_regions(held: Holding, rules: Rules) -> list[Largest]:
    """Take the largest block again and again, while it is a page or more."""
    held.device.require_fill()
    regions: list[Largest] = []
    while len(regions) < MAX_REGIONS:
        largest = take_largest(held, rules)
        if largest.size < rules.page_bytes:
            break
        regions.append(largest)
    return regions


def measure_regions(device: Device, rules: Rules) -> tuple[list[Largest], dict[str, Any]]:
    """The regions, and the fields of a profile that describe them."""

    def measure() -> tuple[list[Largest], dict[str, Any]]:
        with Holding(device) as held:
            regions = take_regions(held, rules)
        sizes = [region.size for region in regions]
        return regions, {"withheld_bytes": held.start - sum(sizes), "region_bytes": sizes if len(sizes) > 1 else []}

    return steady(device, measure)
