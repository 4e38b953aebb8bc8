"""The cost of allocations that are never freed, a run of equal ones at a time.

Without frees only the sizes of gaps matter, not their addresses, so a million equal blocks are one step.
A property test holds this shortcut to the pools.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache

from .memory import UNLIMITED, DeviceMemory
from .rules import Rules, malloc_rules
from .sizes import ceil_div, round_up

OVERFLOW_BYTES = UNLIMITED << 64  # a last region, so that a plan that does not fit still has a cost


@dataclass(frozen=True)
class Packed:
    costs: list[int]  # the drop in free memory at each run
    fits: bool
    pool_bytes: int  # how much the pool itself grew, which is what a limit on it is tested against


def pack(
    allocators: Mapping[str, Rules],
    name: str,
    regions: list[int],
    runs: Iterable[tuple[int, int]],
    gaps: Iterable[int] = (),
) -> Packed:
    """Allocate (size, count) runs in order. `gaps` are the free blocks that the pool starts with, at no cost."""
    memory = DeviceMemory([*regions, OVERFLOW_BYTES])
    rules = allocators[name]
    source: Callable[[int, int], object] = memory.take
    if rules.draws_on_malloc:
        source = _Packer(malloc_rules(allocators, name), source).take
    packer = _Packer(rules, source, gaps)
    costs = []
    for size, count in runs:
        before = memory.used
        if size:
            packer.take(size, count)
        costs.append(memory.used - before)
    return Packed(costs, fits=memory.free[-1] == OVERFLOW_BYTES, pool_bytes=packer.reserved_bytes)


class _Gaps:
    """How many gaps there are of each size."""

    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._counts: dict[int, int] = defaultdict(int)

    def add(self, size: int, count: int = 1) -> None:
        if size not in self._counts:
            insort(self._sizes, size)
        self._counts[size] += count

    def take(self, minimum: int, below: int) -> tuple[int, int]:
        """Remove the smallest gaps of at least `minimum` bytes. Returns their size and number, which may be 0."""
        index = bisect_left(self._sizes, minimum)
        if index == len(self._sizes) or self._sizes[index] >= below:
            return 0, 0
        size = self._sizes.pop(index)
        return size, self._counts.pop(size)


def _blocks_in(gap: int, size: int, unsplit: int) -> int:
    """How many blocks a gap takes. The last one keeps a remainder of up to `unsplit`."""
    return min(gap // size, max(1, ceil_div(gap - unsplit, size)))


class _Packer:
    def __init__(self, rules: Rules, source: Callable[[int, int], object], gaps: Iterable[int] = ()) -> None:
        """`source(size, count)` gives the pool more segments."""
        self.rules = rules
        self._source = source
        self._straddles = rules.straddles  # a pydantic model is slow to ask
        self._shared_max = rules.shared_max
        self._rounded = cache(rules.rounded)
        self._segment = cache(rules.segment)
        self._split_limits = cache(rules.split_limits)
        self.reserved_bytes = 0
        self._small = _Gaps()
        self._large = _Gaps()
        self._range_ends: Counter[int] = Counter()  # by the range's page size
        for gap in gaps:
            self._gaps_for(gap).add(gap)

    def take(self, size: int, count: int) -> None:
        size = self._rounded(size)
        gaps = self._gaps_for(size)
        unsplit, too_large = (0, UNLIMITED) if self._straddles else self._split_limits(size)
        while count:
            gap, available = gaps.take(size, too_large)
            if not available and self._straddles:
                return self._extend_range(size, count)
            gap = gap or self._segment(size)
            each = 1 if count == 1 else min(count, _blocks_in(gap, size, unsplit))
            filled = count // each
            if not available:
                self._reserve(gap, filled)
            elif filled < available:
                gaps.add(gap, available - filled)
            else:
                filled = available
            rest = gap - each * size
            if rest > unsplit:
                gaps.add(rest, filled)
            count -= filled * each

    def _extend_range(self, size: int, count: int) -> None:
        page = self.rules.page_bytes if size <= self._shared_max else self.rules.large_page
        mapped = round_up(self._range_ends[page], page)
        self._range_ends[page] += size * count
        self._reserve(1, round_up(self._range_ends[page], page) - mapped)  # loose bytes, as in `DeviceMemory.map`

    def _reserve(self, size: int, count: int) -> None:
        self._source(size, count)
        self.reserved_bytes += size * count

    def _gaps_for(self, size: int) -> _Gaps:
        return self._small if size <= self._shared_max else self._large
