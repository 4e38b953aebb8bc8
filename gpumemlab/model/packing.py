"""The cost of allocations that are never freed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .pool import UNLIMITED, DeviceMemory, build_pool
from .rules import Rules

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
    card = DeviceMemory([*regions, OVERFLOW_BYTES])
    packer = build_pool(allocators, name, card).packer(gaps)
    costs = []
    for size, count in runs:
        before = card.used
        if size and count:
            packer.take(size, count)
        costs.append(card.used - before)
    return Packed(costs, fits=card.free[-1] == OVERFLOW_BYTES, pool_bytes=packer.held_bytes)
