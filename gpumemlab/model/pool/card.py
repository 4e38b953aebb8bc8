"""A GPU's physical memory, and the addresses that its driver hands out."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import OutOfMemory
from ..sizes import MiB, round_up

UNLIMITED = 1 << 61
ALIGNMENT, RESERVATION = 2 * MiB, 32 * MiB
TAILS = 32  # how many reservations are tried for room, newest first
RANGE_SPACING = 1 << 44


@dataclass(slots=True, eq=False)
class _Tail:
    """The unused end of a reservation."""

    start: int
    size: int


class DeviceMemory:
    """Regions that no segment spans. Pages are remapped, so a region never fragments."""

    def __init__(self, regions: list[int], placed: Mapping[int, list[int]] | None = None) -> None:
        """`placed` has addresses that the driver really gave, by size; they are handed out first."""
        self.free = list(regions)
        self.used = 0
        self.least_refused = UNLIMITED  # the smallest card that would have granted one of the refused requests
        self._mapped = [0] * len(regions)
        self._placed = {size: deque(addresses) for size, addresses in (placed or {}).items()}
        self._highest = 1 << 60
        lowest = min(map(min, self._placed.values()), default=self._highest)
        self._lowest = lowest - lowest % RESERVATION
        self._tails: deque[_Tail] = deque(maxlen=TAILS)

    def take(self, size: int, count: int = 1) -> int:
        """Charge equal segments, each to the first region with room; returns the last region used."""
        for region, room in enumerate(self.free):
            here = count if count * size <= room else room // size
            self.free[region] -= here * size
            self.used += here * size
            count -= here
            if not count:
                return region
        raise self._refusal(size)

    def give(self, size: int, region: int) -> None:
        self.free[region] += size
        self.used -= size

    def map(self, size: int) -> None:
        """Charge loose pages, which can come from several regions."""
        if size > sum(self.free):
            raise self._refusal(size)
        for region, room in enumerate(self.free):
            here = min(size, room)
            self.give(-here, region)
            self._mapped[region] += here
            size -= here

    def unmap(self, size: int) -> None:
        for region, mapped in enumerate(self._mapped):
            here = min(size, mapped)
            self.give(here, region)
            self._mapped[region] -= here
            size -= here

    def stretch(self, size: int) -> None:
        """Grow by as little as lets a refused segment in."""
        self.free[0] = max(self.free[0], size)

    def place(self, size: int) -> int:
        """The address of a new segment, for the pools that break ties by address.

        The driver reserves ranges downwards, and first tries the unused tails of the newest ones.
        """
        if self._placed.get(size):
            return self._placed[size].popleft()
        size = round_up(size, ALIGNMENT)
        for tail in self._tails:
            if size <= tail.size:
                tail.start += size
                tail.size -= size
                if not tail.size:
                    self._tails.remove(tail)
                return tail.start - size
        reserved = round_up(size, RESERVATION)
        self._lowest -= reserved
        if reserved > size:
            self._tails.appendleft(_Tail(self._lowest + size, reserved - size))
        return self._lowest

    def place_range(self, page: int) -> int:
        """The start of a new address range, on a page boundary and above all that came before."""
        self._highest += RANGE_SPACING
        return round_up(self._highest, page)

    def _refusal(self, size: int) -> OutOfMemory:
        self.least_refused = min(self.least_refused, self.used + size)
        return OutOfMemory(size)
