"""What a plan costs at any n, and the largest n that fits."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...device.base import Limit
from ...model.errors import InputError
from ...model.packing import Packed, pack
from .demand import Blocks, Demand
from .room import Room
from .sizing import NeverGrows, largest_n

FFT_ROUNDS, FFT_START = 4, 16
FftWork = Callable[[int, int], int]  # the work area for a length and a batch


@dataclass(frozen=True)
class Setup:
    """A limit that the plan raises, and what that costs."""

    name: Limit
    limit_bytes: int
    cost_bytes: int


class Pricing:
    def __init__(self, demand: Demand, room: Room, fft_work: FftWork) -> None:
        self.demand, self.room, self.spec = demand, room, demand.spec
        self.setup = self._setup()
        self.setup_bytes = sum(item.cost_bytes for item in self.setup)
        self.ffts_grow = any(fft.batch_per_item for fft in self.spec.fft)
        # What the buffers may take from the driver, and what they could hold if nothing were wasted.
        self.regions = room.profile.regions(max(0, room.free_bytes - self.spec.reserve - self.setup_bytes))
        self.usable_bytes = sum(self.regions)
        if room.pool_limit_bytes is not None:
            self.usable_bytes = min(self.usable_bytes, room.pool_limit_bytes)
        self.usable_bytes += sum(room.gaps)
        self._fft_work = fft_work
        self._fft_n = 0  # where the work areas were measured; at other n they are scaled
        self._packed: dict[int, Packed] = {}

    def _setup(self) -> list[Setup]:
        profile, heap, stack = self.room.profile, self.spec.heap, self.spec.stack
        setup = []
        if heap:
            setup.append(Setup("heap", heap, profile.heap_cost(heap) + profile.heap_rules().module_bytes))
        if stack:
            launch = profile.launch_rules()
            if launch.stack_slack_bytes is None:
                self.room.notes.append("The stack's cost may be one page high: this profile lacks how it rounds.")
            now = self.room.stack_limit or launch.default_stack_bytes
            setup.append(Setup("stack", stack, profile.stack_cost(stack) - profile.stack_cost(now)))
        return setup

    def blocks(self, n: int) -> Blocks:
        """The buffers at n, then the FFT work areas."""
        blocks = self.demand.at(n)
        if not self.spec.fft:
            return blocks
        areas = []
        for fft in self.spec.fft:
            measured_batch = fft.batch_at(self._fft_n or n)
            areas.append(self._fft_work(fft.length, measured_batch) * fft.batch_at(n) // measured_batch)
        return blocks + Blocks.single([fft.name for fft in self.spec.fft], areas)

    def pack(self, runs: Iterable[tuple[int, int]], more_bytes: int = 0) -> Packed:
        """With `more_bytes`, on a card whose first region is that much larger."""
        first, *rest = self.regions
        room = self.room
        return pack(room.profile.allocators, room.allocator, [first + more_bytes, *rest], runs, room.gaps)

    def over_limit_bytes(self, packed: Packed) -> int:
        limit = self.room.pool_limit_bytes
        return 0 if limit is None else max(0, packed.pool_bytes - limit)

    def fits(self, packed: Packed) -> bool:
        """On the card, and within the pool's limit."""
        return packed.fits and not self.over_limit_bytes(packed)

    def at(self, n: int) -> Packed:
        if n not in self._packed:
            self._packed[n] = self.pack(self.blocks(n).runs())
        return self._packed[n]

    def largest(self, price: Callable[[int], tuple[int, bool]], start: int = 1) -> int:
        """The largest multiple of `multiple_of` at which `price`, a cost and whether it fits, says yes."""
        step = self.spec.multiple_of
        try:
            return step * largest_n(lambda k: price(k * step), self.usable_bytes, start // step)
        except NeverGrows as error:
            names = ", ".join(map(repr, self.blocks(1).names[:3])) or "there are none"
            raise InputError(f"buffers: {names}: {error}") from None

    def solve(self) -> int:
        """The largest n that fits, or 0."""
        if not self.ffts_grow:
            return self._search()
        # A work area is measured at one n and scaled, so measure again at each answer until it stands.
        n = FFT_START
        for _ in range(FFT_ROUNDS):
            self._measure_ffts_at(n)
            n = self._search()
            if n in (0, self._fft_n):
                return n
        step = self.spec.multiple_of
        while n:
            self._measure_ffts_at(n)
            if self.fits(self.at(n)):
                break
            n = n * 99 // 100 // step * step
        return n

    def _measure_ffts_at(self, n: int) -> None:
        self._fft_n = n
        self._packed.clear()

    def _search(self) -> int:
        """Adding the sizes up is quick, and leads the slower packing close to its answer."""

        def added_up(n: int) -> tuple[int, bool]:
            total = self.blocks(n).total_bytes
            return total, total <= self.usable_bytes

        def packed(n: int) -> tuple[int, bool]:
            return sum(self.at(n).costs) + sum(self.room.gaps), self.fits(self.at(n))

        return self.largest(packed, start=self.largest(added_up))
