"""What a plan costs at any n, and the largest n that fits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache

from ...model.errors import InputError
from ...model.packing import Packed, pack
from ...model.search import largest
from ...model.sizes import MAX_BYTES, MiB, format_size
from .memory import Memory
from .plan_file import PlanFile, Request

GUESSES = 4
MAX_GROWTH = 1024  # of n from one guess to the next, since a function may build a list that long


@dataclass(frozen=True)
class Outcome:
    """A plan at one n."""

    n: int
    costs: list[int]  # each buffer's drop in free memory
    cost_bytes: int  # with the heap and the stack
    left_bytes: int  # with the reserve
    short_bytes: int
    reason: str  # why it does not fit

    @property
    def fits(self) -> bool:
        return not self.short_bytes


class Pricing:
    def __init__(self, spec: PlanFile, memory: Memory, requests: Callable[[int], list[Request]]) -> None:
        self._spec, self._memory, self.requests = spec, memory, lru_cache(2)(requests)
        self._packed = cache(self._pack)
        profile = memory.profile
        self.limit_costs = {}  # what it costs to raise the heap's and the stack's limits
        if spec.heap:
            self.limit_costs["heap"] = profile.heap_cost(spec.heap) + profile.heap_rules().module_bytes
        if spec.stack:
            now = memory.stack_limit or profile.launch_rules().default_stack_bytes
            self.limit_costs["stack"] = profile.stack_cost(spec.stack) - profile.stack_cost(now)
        self.available_bytes = sum(profile.regions(memory.free_bytes))
        self._regions = profile.regions(memory.free_bytes - spec.reserve - sum(self.limit_costs.values()))

    def _pack(self, n: int, more_bytes: int = 0) -> Packed:
        """With `more_bytes`, on a GPU whose first region is that much larger."""
        first, *others = self._regions
        runs = [(request.padded_size, request.copies) for request in self.requests(n)]
        allocators, gaps = self._memory.profile.allocators, self._memory.gaps
        return pack(allocators, self._spec.allocator, [first + more_bytes, *others], runs, gaps)

    def _over_limit_bytes(self, n: int) -> int:
        headroom = self._memory.pool_headroom_bytes
        return 0 if headroom is None else max(0, self._packed(n).pool_bytes - headroom)

    def fits(self, n: int) -> bool:
        return self._packed(n).fits and not self._over_limit_bytes(n)

    def fits_without_pool_limit(self, n: int) -> bool:
        return self._packed(n).fits

    def at(self, n: int) -> Outcome:
        packed, reserve = self._packed(n), self._spec.reserve
        cost = sum(packed.costs) + sum(self.limit_costs.values())
        needs = f"it costs {format_size(cost)}"
        if reserve:
            needs += f" beside the reserve of {format_size(reserve)}"
        short, reason = max(0, cost + reserve - self.available_bytes), ""
        if self._over_limit_bytes(n) > short:
            short = self._over_limit_bytes(n)
            reason = f"the pool would grow by {format_size(packed.pool_bytes)}, past its limit"
        elif short:
            reason = f"{needs}, and {format_size(self.available_bytes)} can be allocated"
        elif not packed.fits:
            short = 1 + largest(lambda more_bytes: not self._pack(n, more_bytes).fits, guess=MiB)
            sizes = " and ".join(map(format_size, self._regions))
            reason = f"{needs}, and the GPU has regions of {sizes} that no buffer can span"
        return Outcome(n, packed.costs, cost, max(0, self.available_bytes - cost), short, reason)

    def largest_n(self) -> int:
        """The largest multiple of `multiple_of` that fits, or 0."""
        step, usable = self._spec.multiple_of, sum(self._regions)
        first_size = sum(request.size * request.copies for request in self.requests(step))
        guess = step * min(MAX_GROWTH, 1 + usable // (1 + first_size))
        # Packing is slow and costs are nearly linear, so lines from the first size lead close to the answer.
        for _ in range(GUESSES):
            growth = sum(self._packed(guess).costs) - first_size
            on_the_line = step + (guess - step) * (usable - first_size) // growth if growth > 0 else MAX_BYTES
            guess = max(step, min(on_the_line, MAX_GROWTH * guess))
        n = largest(self.fits, guess, MAX_BYTES, step)
        if n + step > MAX_BYTES:
            names = ", ".join(repr(request.name) for request in self.requests(1)[:3]) or "there are none"
            raise InputError(f"buffers: {names}: the cost never grows with n")
        return n
