"""What a plan may use: the GPU as it is now, under the limit and settings of the caller's pool."""

from __future__ import annotations

import os
import sys

from ...device import driver, nvml
from ...device.allocators import ALLOCATORS
from ...device.devices import DeviceInfo
from ...device.handle import GPU
from ...device.pools import each_pool, torch_settings
from ...device.workers import Session
from ...model.errors import InputError
from ...model.profile import Profile
from ...model.pytorch import with_pytorch
from ...model.sizes import MAX_BYTES, format_size
from .plan_file import PlanFile

CUPY_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"


class Memory:
    def __init__(self, gpu: DeviceInfo, profile: Profile, spec: PlanFile) -> None:
        self.gpu = gpu
        self.spec = spec
        self.profile = profile  # with the allocator's rules as this process's settings make them
        self.pool_headroom_bytes = MAX_BYTES  # how much more the pool may take
        self.gaps: list[int] = []  # the pool's cached blocks in segments that it cannot give back
        self.notes = gpu.notes()
        if profile.withheld_bytes is None:
            self.notes.append("This GPU was never filled to measure its last pages, so two are left out.")
        if library := ALLOCATORS[spec.allocator].pool:
            self._count_pool(gpu, library)

        free_bytes, stack_now = _read_now(gpu, profile)
        self.limit_costs = []  # what it costs to raise each of `spec.limits`
        if spec.heap:
            self.limit_costs.append(profile.heap_cost(spec.heap) + profile.heap_rules().module_bytes)
        if spec.stack:
            paid = profile.stack_cost(stack_now) if stack_now else 0
            self.limit_costs.append(profile.stack_cost(spec.stack) - paid)
        self.available_bytes = sum(profile.regions(free_bytes))
        self.regions = profile.regions(free_bytes - spec.reserve - sum(self.limit_costs))  # for the buffers

    def _count_pool(self, gpu: DeviceInfo, library: str) -> None:
        # Until this process uses the pool, its limit can only be told from the settings.
        limit: int | None = 0
        if library == "cupy":
            limit = _cupy_limit(gpu, self.profile.total_bytes)
        elif (settings := torch_settings()).text:
            allocators = with_pytorch(self.profile.allocators, settings)
            self.profile = self.profile.model_copy(update={"allocators": allocators})
            self.notes.append(f"This process's allocator settings are counted: {settings.text}.")
            others = dict(setting.split(":", 1) for setting in settings.others)
            limit = int(float(others.get("per_process_memory_fraction", 0)) * self.profile.total_bytes)
        reserved = 0
        for pool in each_pool(None if gpu.simulated else gpu.ordinal):
            if pool.library == library:
                # The cache is emptied, not just counted: a small buffer could split a segment that a large one needs.
                before = pool.reserved_bytes()
                pool.trim()
                limit = pool.limit_bytes()
                reserved = pool.reserved_bytes()
                self.gaps = pool.gaps()
                self.notes.append(
                    f"Of {pool.name}'s cache, {format_size(before - reserved)} was given back, "
                    f"and {format_size(sum(self.gaps))} of gaps between arrays is counted."
                )
        if limit:
            self.pool_headroom_bytes = max(0, limit - reserved)
            self.notes.append(f"This process limits the pool to {format_size(limit)}.")


def _read_now(gpu: DeviceInfo, profile: Profile) -> tuple[int, int | None]:
    """The free memory that a context has, and its stack limit if this process has made that context."""
    if gpu.simulated:
        return profile.free_bytes, None
    if context := driver.own_context(gpu.ordinal):
        return context["free"], context["stack"]
    free = nvml.usage(gpu.spec).free_bytes
    if free is not None and profile.context_bytes:
        return free - profile.context_bytes, None
    with Session(gpu) as session:
        return session.run(GPU.free_memory), None


def _cupy_limit(gpu: DeviceInfo, total_bytes: int) -> int:
    """The limit that CuPy's pool will have once this process uses it on the GPU, or 0."""
    text = os.environ.get(CUPY_VARIABLE) or "0"
    cupy = sys.modules.get("cupy")
    try:
        if text.endswith("%"):  # CuPy would make a context to work this out
            return int(float(text.removesuffix("%")) / 100 * total_bytes)
        if cupy and not gpu.simulated and cupy.cuda.runtime.getDevice() == gpu.ordinal:
            return cupy.get_default_memory_pool().get_limit()
        return int(text)
    except ValueError:
        raise InputError(f"{CUPY_VARIABLE} must be a number of bytes or a percentage, not {text!r:.60}") from None
