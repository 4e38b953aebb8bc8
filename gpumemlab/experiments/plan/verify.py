"""A plan, allocated in a worker process whose exit frees it all."""

from __future__ import annotations

from dataclasses import dataclass

from ...device import driver
from ...device.allocators import ALLOCATORS
from ...device.base import Device, Limit
from ...device.profiles import profile
from ...device.session import Session
from ...device.targets import Target
from ...model.errors import InputError, OutOfMemory
from ...model.pytorch import with_pytorch
from .demand import Blocks
from .pricing import Pricing
from .room import Room

MAX_ALLOCATIONS = 1_000_000


@dataclass(frozen=True)
class Proof:
    allocates: bool
    next_allocates: bool | None  # None: not tried
    as_predicted: bool

    def sentence(self, simulated: bool) -> str:
        verdict = "Verified" if self.as_predicted else "NOT as predicted"
        where = "the simulator" if simulated else "the GPU"
        outcome = "the plan allocates" if self.allocates else "the plan does not allocate"
        if self.next_allocates is not None:
            outcome += ", and the next n allocates too" if self.next_allocates else ", and the next n does not"
        return f"{verdict} on {where}: {outcome}."


def require_few(blocks: Blocks) -> None:
    """Refuse to make allocations one by one where that would take minutes."""
    count = sum(blocks.counts)
    if count > MAX_ALLOCATIONS:
        raise InputError(
            f"this plan makes {count:,} separate allocations, and at most {MAX_ALLOCATIONS:,} are made for real: "
            "make the small buffers one, with size_per_item, or take the prediction unverified"
        )


def allocates(device: Device, allocator: str, limits: dict[Limit, int], runs: list[tuple[int, int]]) -> bool:
    try:
        for name, size in limits.items():
            device.set_limit(name, size)
        if "heap" in limits:
            device.heap_allocate(1, 1)
        for size, count in runs:
            for _ in range(count if size else 0):
                device.allocate(allocator, size)
    except OutOfMemory:
        return False
    return True


def prove(gpu: Target, pricing: Pricing, n: int, next_n: int | None, allow_fill: bool) -> Proof:
    """A worker's pool has no limit, so it is held to what was predicted for the card."""
    if not gpu.simulated and gpu.ordinal in driver.active_ordinals():
        raise InputError("this process has a CUDA context, so a worker's would not fit beside the plan: use allocate()")
    require_few(pricing.blocks(n))
    ns = [n]
    if next_n and not pricing.at(next_n).fits:
        ns.append(next_n)
    # Worked out first: an FFT's work area may need a turn on the GPU of its own.
    trials = [list(pricing.blocks(size).runs()) for size in ns]
    allocator = _worker_allocator(gpu, pricing.room)
    limits = {item.name: item.limit_bytes for item in pricing.setup}
    with Session(gpu, allow_fill=allow_fill, processes=len(ns), preload=[__name__]) as session:
        allocated = [session.fresh(allocates, allocator, limits, runs) for runs in trials]
    predicted = [pricing.at(size).fits for size in ns]
    return Proof(allocated[0], allocated[1] if len(ns) > 1 else None, as_predicted=allocated == predicted)


def _worker_allocator(gpu: Target, room: Room) -> str:
    """A worker takes none of the caller's settings, so it needs an allocator that follows the plan's rules as it is."""
    untuned = with_pytorch(profile(gpu, room.allocator).allocators)
    for name in room.allocator, *ALLOCATORS:
        if untuned.get(name) == room.profile.rules(room.allocator):
            return name
    raise InputError("a worker cannot take this process's allocator settings: unset them, or use allocate() in Python")
