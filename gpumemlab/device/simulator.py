"""A Device that follows a profile."""

from __future__ import annotations

from typing import Literal

from ..model.errors import OutOfMemory, RunError, Skipped
from ..model.pool import Card, Pool, build_pool
from ..model.profile import Profile, fft_key
from ..model.sizes import GiB, round_up
from .allocators import ALLOCATORS
from .base import HEAP_FROZEN, Device, Limit, Startup
from .targets import Target

HOST_BYTES = 64 * GiB


class Simulator(Device):
    def __init__(self, profile: Profile, card: Card | None = None) -> None:
        self._profile = profile
        self._card, self._host = card or Card(profile.regions()), Card([HOST_BYTES])
        self._pools: dict[str, Pool] = {}
        self._limits: dict[Limit, int] = {}
        self._module_loaded = self._heap_made = False
        self._heap_blocks: set[int] = set()
        self._heap_block_size = 0
        self.versions = {}
        self.startup = Startup(
            profile.total_bytes, profile.free_bytes, profile.driver_reserve_bytes, profile.context_bytes, None
        )

    def require(self, allocator: str) -> None:
        self._pool(allocator)

    def allocate(self, allocator: str, size: int) -> int:
        return self._pool(allocator).allocate(size)

    def free(self, allocator: str, address: int) -> None:
        self._pools[allocator].free(address)

    def trim(self, allocator: str) -> None:
        self._pool(allocator).trim()

    def free_memory(self, allocator: str = "malloc") -> int:
        if ALLOCATORS[allocator].host:
            return HOST_BYTES - self._host.used
        return self._profile.free_bytes - self._card.used

    def limit(self, name: Limit) -> int:
        if name == "heap":
            return self._limits.get(name, self._profile.heap_rules().default_bytes)
        return self._limits.get(name, self._profile.launch_rules().default_stack_bytes)

    def set_limit(self, name: Limit, size: int) -> None:
        if name == "stack":
            self._charge(self._profile.stack_cost(size) - self._profile.stack_cost(self.limit(name)))
            self._limits[name] = round_up(size, self._profile.launch_rules().stack_step_bytes)
        elif self._heap_made:
            raise RunError(HEAP_FROZEN)
        else:
            self._limits[name] = self._profile.heap_rules().limit(size)

    def launch(self, kernel: Literal["plain", "heap"]) -> None:
        if kernel == "plain":
            self._charge(self._profile.launch_rules().first_kernel_bytes)
        elif not self._module_loaded:
            self._charge(self._profile.heap_rules().module_bytes)
            self._module_loaded = True

    def heap_allocate(self, count: int, size: int, in_order: bool = False) -> list[int]:
        self.launch("heap")
        rules, limit, held = self._profile.heap_rules(), self.limit("heap"), self._heap_blocks
        if not self._heap_made:
            self._charge(self._profile.heap_cost(limit))
            self._heap_made = True
        if held and size != self._heap_block_size:
            raise Skipped("the simulated heap holds blocks of one size at a time")
        self._heap_block_size = size
        places = rules.addresses(min(rules.capacity(limit, size), len(held) + count), size)
        given = [address for address in places if address not in held][:count]
        held.update(given)
        return given

    def heap_free(self, addresses: list[int]) -> None:
        self._heap_blocks.difference_update(addresses)

    def plan_fft(self, length: int, batch: int, keep: bool = False) -> int:
        key = fft_key(length, batch)
        work = self._profile.fft_work_bytes.get(key)
        if work is None:
            raise Skipped(f"the profile of {self._profile.name} has no figure for an FFT of {key}")
        if keep and work:
            self.allocate("malloc", work)
        return work

    def peer(self, gpu: Target) -> Device:
        return Simulator(self._profile, self._card if self._profile.mirrored else None)

    def _pool(self, allocator: str) -> Pool:
        if allocator not in self._pools:
            malloc = self._pool("malloc") if self._profile.rules(allocator).draws_on_malloc else None
            card = self._host if ALLOCATORS[allocator].host else self._card
            self._pools[allocator] = build_pool(self._profile.allocators, allocator, card, malloc)
        return self._pools[allocator]

    def _charge(self, size: int) -> None:
        if size > self._card.room[0]:
            raise OutOfMemory(size)
        self._card.map(size)
