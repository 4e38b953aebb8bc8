"""A GPU that follows a profile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from ...model.errors import OutOfMemory, Skipped
from ...model.memory import DeviceMemory
from ...model.pool import Pool, build_pool
from ...model.profile import Profile, fft_key
from ...model.sizes import GiB, round_up
from ..allocators import ALLOCATORS, Allocator, Malloc
from ..devices import DeviceInfo
from . import Backend, Startup

HOST_BYTES = 64 * GiB


class Simulator(Backend):
    def __init__(self, profile: Profile, device: DeviceInfo | None = None) -> None:
        super().__init__(device or DeviceInfo("sim:profile", profile.name, profile=profile))
        self.startup = Startup(
            profile.total_bytes, profile.free_bytes, profile.driver_reserve_bytes, profile.context_bytes, None
        )
        self._stream = 0
        self._profile = profile
        self._memory = DeviceMemory(profile.regions())
        self._host_memory = DeviceMemory([HOST_BYTES])
        self._pools: dict[str, Pool] = {}
        self._limits: dict[str, int] = {}
        self._module_loaded = False
        self._heap_blocks: set[int] = set()
        self._heap_block_size = 0

    def require(self, allocator: type[Allocator]) -> None:
        if allocator.has_model:
            pool = self._pool(allocator)
            self.allocators[allocator] = SimpleNamespace(
                allocate=lambda size: pool.allocate(size, self._stream), free=pool.free, trim=pool.trim
            )
        elif allocator.name in ALLOCATORS:
            raise Skipped(f"the simulator has no model of {allocator.name}, which needs a real GPU")

    def free_memory(self, host: bool = False) -> int:
        if host:
            return HOST_BYTES - self._host_memory.used
        return self._profile.free_bytes - self._memory.used

    @contextmanager
    def stream(self, number: int) -> Iterator[None]:
        outer = self._stream
        self._stream = number
        try:
            yield
        finally:
            self._stream = outer

    def limit(self, name: str) -> int:
        if name == "heap":
            return self._limits.get(name, self._profile.heap_rules().default_bytes)
        return self._limits.get(name, self._profile.launch_rules().default_stack_bytes)

    def set_limit(self, name: str, size: int) -> None:
        if name == "heap":
            self._limits[name] = self._profile.heap_rules().limit(size)
        else:
            self._charge(self._profile.stack_cost(size) - self._profile.stack_cost(self.limit(name)))
            self._limits[name] = round_up(size, self._profile.launch_rules().stack_step_bytes)

    def launch(self, calls_malloc: bool) -> None:
        if not calls_malloc:
            self._charge(self._profile.launch_rules().first_kernel_bytes)
        elif not self._module_loaded:
            self._charge(self._profile.heap_rules().module_bytes)
            self._module_loaded = True

    def heap_allocate(self, count: int, size: int, in_order: bool) -> list[int]:
        self.launch(calls_malloc=True)
        rules = self._profile.heap_rules()
        limit = self.limit("heap")
        taken = self._heap_blocks
        if not self.heap_exists:
            self._charge(self._profile.heap_cost(limit))
        if taken and size != self._heap_block_size:
            raise Skipped("the simulated heap holds blocks of one size at a time")
        self._heap_block_size = size
        places = rules.addresses(min(rules.capacity(limit, size), len(taken) + count), size)
        addresses = [address for address in places if address not in taken][:count]
        taken.update(addresses)
        return addresses

    def heap_free(self, addresses: list[int]) -> None:
        self._heap_blocks.difference_update(addresses)

    def plan_fft(self, length: int, batch: int, keep: bool) -> int:
        key = fft_key(length, batch)
        workspace = self._profile.fft_work_bytes.get(key)
        if workspace is None:
            raise Skipped(f"the profile of {self._profile.name} has no figure for an FFT of {key}")
        if keep and workspace:
            self._pool(Malloc).allocate(workspace)
        return workspace

    def open_peer(self, device: DeviceInfo) -> Backend:
        peer = Simulator(self._profile, device)
        if self._profile.mirrored:
            peer._memory = self._memory
        return peer

    def _pool(self, allocator: type[Allocator]) -> Pool:
        name = allocator.name
        if name not in self._pools:
            malloc = self._pool(Malloc) if self._profile.rules(name).draws_on_malloc else None
            memory = self._host_memory if allocator.host else self._memory
            self._pools[name] = build_pool(self._profile.allocators, name, memory, malloc)
        return self._pools[name]

    def _charge(self, size: int) -> None:
        if size > self._memory.free[0]:
            raise OutOfMemory(size)
        self._memory.map(size)
