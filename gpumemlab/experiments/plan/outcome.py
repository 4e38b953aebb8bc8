"""A plan at one n: whether it fits and, if not, why."""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd

from ...model.sizes import format_size
from .pricing import Pricing
from .sizing import largest_n


@dataclass(frozen=True)
class Outcome:
    n: int
    costs: list[int]  # each buffer's drop in free memory
    cost_bytes: int  # with the heap and the stack
    left_bytes: int  # with the reserve
    short_bytes: int = 0
    reason: str = ""  # why it does not fit

    @property
    def fits(self) -> bool:
        return not self.short_bytes


def outcome_at(pricing: Pricing, n: int) -> Outcome:
    packed, room, reserve = pricing.at(n), pricing.room, pricing.spec.reserve
    room_bytes = sum(room.profile.regions(room.free_bytes))
    cost = sum(packed.costs) + pricing.setup_bytes

    needs = f"it costs {format_size(cost)}"
    if reserve:
        needs += f" beside the reserve of {format_size(reserve)}"
    short, reason = cost + reserve - room_bytes, f"{needs}, and {format_size(room_bytes)} can be allocated"
    if not packed.fits and len(pricing.regions) > 1:
        missing = _missing_from_first_region(pricing, n)
        if missing > short:
            sizes = " and ".join(map(format_size, room.profile.regions(room.free_bytes)))
            short, reason = missing, f"{needs}, and the card has regions of {sizes} that no buffer can span"
    if pricing.over_limit_bytes(packed) > max(0, short):
        short = pricing.over_limit_bytes(packed)
        reason = f"the pool would grow by {format_size(packed.pool_bytes)}, past its limit"

    left = max(0, room_bytes - cost)
    if short <= 0:
        return Outcome(n, packed.costs, cost, left)
    return Outcome(n, packed.costs, cost, left, short, reason)


def _missing_from_first_region(pricing: Pricing, n: int) -> int:
    """Packing is slow, so this tries only sizes that segments can add up to, upwards from the least possible."""
    runs = list(pricing.blocks(n).runs())
    first, *others = pricing.regions
    step = 0
    for rules in pricing.room.profile.allocators.values():
        step = gcd(step, rules.page_bytes, rules.medium_page_bytes, rules.large_granule_bytes or 0)
    too_few_steps = max(first, sum(pricing.at(n).costs) - sum(others) - 1) // step

    def missing(more_steps: int) -> int:
        return (too_few_steps + more_steps) * step - first

    def still_fails(more_steps: int) -> tuple[int, bool]:
        return 0, not pricing.pack(runs, missing(more_steps)).fits

    return missing(largest_n(still_fails, room=0) + 1)
