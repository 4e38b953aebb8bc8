"""The cost of allocations that are never freed, a run of equal blocks at a time.

Without frees only the sizes of gaps matter, not their addresses, so a million equal blocks are one step.
A property test holds this shortcut to `Pool`.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from .pool import UNLIMITED, Card, malloc_rules
from .profile import Rules
from .sizes import round_up

Take = Callable[[int, int], object]


@dataclass(frozen=True)
class Packed:
    costs: list[int]  # the drop in free memory at each run
    fits: bool


def pack(allocators: Mapping[str, Rules], name: str, regions: list[int], runs: Iterable[tuple[int, int]]) -> Packed:
    """Allocate (size, count) runs in order."""
    rules = allocators[name]
    card = Card([*([sum(regions)] if rules.kind == "range" else regions), UNLIMITED << 64])
    if rules.kind == "range":
        take = _contiguous(rules, card.take)
    else:
        source = _best_fit(malloc_rules(allocators, name), card.take) if rules.kind == "cache" else card.take
        take = _best_fit(rules, source)
    costs, before = [], 0
    for size, count in runs:
        if size and count:
            take(size, count)
        costs.append(card.used - before)
        before = card.used
    return Packed(costs, fits=card.room[-1] == UNLIMITED << 64)


def _contiguous(rules: Rules, source: Take) -> Take:
    end = 0

    def take(size: int, count: int) -> None:
        nonlocal end
        mapped = round_up(end, rules.page_bytes)
        end += round_up(size, rules.granule_bytes) * count
        if end > mapped:
            source(round_up(end, rules.page_bytes) - mapped, 1)

    return take


def _best_fit(rules: Rules, source: Take) -> Take:
    granule, shared_max, segment = rules.granule_bytes, rules.shared_max, rules.segment
    small: tuple[list[int], dict[int, int], int] = [], {}, 0
    # The third item is the largest remainder that is not kept as a gap.
    large: tuple[list[int], dict[int, int], int] = [], {}, shared_max if rules.kind == "cache" else UNLIMITED

    def take(size: int, count: int) -> None:
        size = -(-size // granule) * granule
        sizes, gaps, lost = small if size <= shared_max else large
        while count:
            index = bisect_left(sizes, size)
            reuse = index < len(sizes)
            room = sizes[index] if reuse else segment(size)
            if count == 1:
                each = used = 1
            else:
                each = min(count, room // size, max(0, room - lost - 1) // size + 1)
                used = min(count // each, gaps[room]) if reuse else count // each
            if not reuse:
                source(room, used)
            elif gaps[room] == used:
                del gaps[room], sizes[index]
            else:
                gaps[room] -= used
            count -= each * used
            room -= each * size
            if room in gaps:
                gaps[room] += used
            elif room > lost:
                gaps[room] = used
                insort(sizes, room)

    return take
