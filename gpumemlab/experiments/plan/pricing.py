"""What a plan costs at any n, and the largest n that fits."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, lru_cache

from ...model.errors import InputError
from ...model.packing import Packed, pack
from ...model.search import largest
from ...model.sizes import MAX_BYTES
from .memory import Memory
from .plan_file import Request

GUESSES = 4
MAX_GROWTH = 1024  # of n from one guess to the next, since a function may build a list that long


class Pricing:
    def __init__(self, memory: Memory, requests: Callable[[int], list[Request]]) -> None:
        self.memory = memory
        self.requests = lru_cache(2)(requests)
        self.packed = cache(self.pack)

    def pack(self, n: int, more_bytes: int = 0) -> Packed:
        """With `more_bytes`, on a GPU whose first region is that much larger."""
        memory = self.memory
        first, *others = memory.regions
        runs = ((request.padded_size, request.copies) for request in self.requests(n))
        return pack(memory.profile.allocators, memory.spec.allocator, [first + more_bytes, *others], runs, memory.gaps)

    def fits(self, n: int) -> bool:
        packed = self.packed(n)
        return packed.fits and packed.pool_bytes <= self.memory.pool_headroom_bytes

    def largest_n(self) -> int:
        """The largest multiple of `multiple_of` that fits, or 0."""
        step = self.memory.spec.multiple_of
        usable = sum(self.memory.regions)
        first_size = sum(request.size * request.copies for request in self.requests(step))
        guess = step * min(MAX_GROWTH, 1 + usable // (1 + first_size))
        # Packing is slow and costs are nearly linear, so lines from the first size lead close to the answer.
        for _ in range(GUESSES):
            growth = sum(self.packed(guess).costs) - first_size
            on_the_line = step + (guess - step) * (usable - first_size) // growth if growth > 0 else MAX_BYTES
            guess = max(step, min(on_the_line, MAX_GROWTH * guess))
        n = largest(self.fits, guess, MAX_BYTES, step)
        if n + step > MAX_BYTES:
            names = ", ".join(repr(request.name) for request in self.requests(1)[:3]) or "there are none"
            raise InputError(f"buffers: {names}: the cost never grows with n")
        return n
