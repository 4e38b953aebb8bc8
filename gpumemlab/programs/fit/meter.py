"""The peak of one run of a job, read from the pools of this process."""

from __future__ import annotations

import sys
from collections import Counter
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ...device import driver
from ...device.pools import TorchPool, each_pool, reserved_bytes


class PeakMeter:
    """How far each pool rises from the moment that this is made."""

    def __init__(self, ordinal: int | None) -> None:
        self.start: Counter[str] = Counter()  # by library
        self._cupy_rise: Counter[int] = Counter()  # by GPU
        for pool in each_pool(ordinal):
            self.start[pool.library] = pool.allocated_bytes()
            if isinstance(pool, TorchPool):
                sys.modules["torch"].cuda.reset_peak_memory_stats(ordinal)
                self.start[pool.library] = _torch_peak(ordinal)

    def watching_cupy(self) -> AbstractContextManager[object]:
        """CuPy keeps no peak of its own."""
        if not (cupy := sys.modules.get("cupy")):
            return nullcontext()
        level: Counter[int] = Counter()  # above its start
        rise = self._cupy_rise

        class Hook(cupy.cuda.MemoryHook):  # type: ignore[name-defined]
            name = "gpumemlab.fit"

            def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **details: Any) -> None:
                if mem_ptr:
                    level[device_id] += mem_size
                    rise[device_id] = max(rise[device_id], level[device_id])

            def free_postprocess(self, device_id: int, mem_size: int, **details: Any) -> None:
                level[device_id] -= mem_size

        return Hook()

    def read(self, ordinal: int | None) -> tuple[int, int]:
        """The pools' peak and the most that it could have been; zeros where the job drew on none of them."""
        if ordinal is None or not (context := driver.own_context(ordinal)):
            return 0, 0
        total = 0
        headrooms = []
        for pool in each_pool(ordinal):
            start = self.start[pool.library]
            peak = _torch_peak(ordinal) if isinstance(pool, TorchPool) else start + self._cupy_rise[ordinal]
            total += peak
            if peak > start:  # a limit binds only a job that draws on its pool
                headrooms.append((pool.limit_bytes() or context["total"]) - peak)
        if not headrooms:
            return 0, 0
        return total, min(context["free"] + reserved_bytes(ordinal), total + min(headrooms))


def _torch_peak(ordinal: int | None) -> int:
    """The requested bytes grow more smoothly than the allocated ones, but cudaMallocAsync counts only the latter."""
    stats = sys.modules["torch"].cuda.memory_stats(ordinal)
    return stats.get("requested_bytes.all.peak") or stats.get("allocated_bytes.all.peak", 0)
