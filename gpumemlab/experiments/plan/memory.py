"""What a plan may use: the GPU as it is now, under the limit and settings of the caller's pool."""

from __future__ import annotations

import os
import sys

from ...device import driver, nvml
from ...device.allocators import ALLOCATORS
from ...device.devices import DeviceInfo
from ...device.handle import GPU
from ...device.pools import pools_on, torch_settings
from ...device.workers import Session
from ...model.errors import InputError
from ...model.profile import Profile
from ...model.pytorch import with_pytorch
from ...model.sizes import format_size

CUPY_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"


class Memory:
    def __init__(self, gpu: DeviceInfo, profile: Profile, allocator: str) -> None:
        self.profile = profile  # with the allocator's rules as this process's settings make them
        self.free_bytes = profile.free_bytes
        self.stack_limit: int | None = None  # None: the default
        self.pool_headroom_bytes: int | None = None  # how much more the pool may take, where it has a limit
        self.gaps: list[int] = []  # the pool's cached blocks in segments that it cannot give back
        self.notes = [gpu.note] if gpu.note else []
        if profile.withheld_bytes is None:
            self.notes.append("This GPU was never filled to measure its last pages, so two are left out.")
        if library := ALLOCATORS[allocator].pool:
            self._count_pool(gpu, library)
        if gpu.simulated:
            return
        if context := driver.own_context(gpu.ordinal):
            self.free_bytes, self.stack_limit = context["free"], context["stack"]
        elif (free := nvml.usage(gpu.spec).free_bytes) is not None and profile.context_bytes:
            self.free_bytes = max(0, free - profile.context_bytes)
        else:
            with Session(gpu) as session:
                self.free_bytes = session.run(GPU.free_memory)

    def _count_pool(self, gpu: DeviceInfo, library: str) -> None:
        if library == "torch" and (settings := torch_settings()).text:
            allocators = with_pytorch(self.profile.allocators, settings)
            self.profile = self.profile.model_copy(update={"allocators": allocators})
            self.notes.append(f"This process's allocator settings are counted: {settings.text}.")
        limit, reserved = _limit_before_use(gpu, library, self.profile.total_bytes), 0
        with pools_on(None if gpu.simulated else gpu.ordinal) as pools:
            for pool in [pool for pool in pools if pool.library == library]:
                # The cache is emptied, not just counted: a small buffer could split a segment that a large one needs.
                before = pool.reserved_bytes()
                pool.trim()
                limit, reserved, self.gaps = pool.limit_bytes(), pool.reserved_bytes(), pool.gaps()
                self.notes.append(
                    f"Of {pool.name}'s cache, {format_size(before - reserved)} was given back, "
                    f"and {format_size(sum(self.gaps))} of gaps between arrays is counted."
                )
        if limit:
            self.pool_headroom_bytes = max(0, limit - reserved)
            self.notes.append(f"This process limits the pool to {format_size(limit)}.")


def _limit_before_use(gpu: DeviceInfo, library: str, total_bytes: int) -> int | None:
    """The limit that a pool will have once this process uses it on the GPU, or 0."""
    if library == "torch":
        others = dict(setting.split(":", 1) for setting in torch_settings().others)
        return int(float(others.get("per_process_memory_fraction", 0)) * total_bytes)
    text, cupy = os.environ.get(CUPY_VARIABLE) or "0", sys.modules.get("cupy")
    try:
        if text.endswith("%"):  # CuPy would make a context to work this out
            return int(float(text.removesuffix("%")) / 100 * total_bytes)
        if cupy and not gpu.simulated and cupy.cuda.runtime.getDevice() == gpu.ordinal:
            return cupy.get_default_memory_pool().get_limit()
        return int(text)
    except ValueError:
        raise InputError(f"{CUPY_VARIABLE} must be a number of bytes or a percentage, not {text!r:.60}") from None
