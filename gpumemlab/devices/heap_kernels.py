"""Kernels that call malloc, each kept short: Windows resets a display GPU whose kernel runs for 2 s."""

from __future__ import annotations

import ctypes
import time
from typing import Any

import cupy
import numpy
from cupy.cuda import runtime

from ..model.errors import Skipped
from ..model.sizes import MiB

SOURCE = r"""
typedef unsigned long long u64;

extern "C" __global__ void nothing() {}

// blocks[count] says that some call failed.
extern "C" __global__ void take(volatile u64* blocks, unsigned count, u64 size, long long cycles) {
    long long start = clock64();
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        u64 block = (u64)malloc(size);
        blocks[block ? i : count] = block ? block : 1;
        if (blocks[count] || clock64() - start > cycles) return;
    }
}

extern "C" __global__ void give(u64* blocks, unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) free((void*)blocks[i]);
}
"""
BATCH = 16384
DEADLINE_CYCLES = 60_000_000  # about 40 ms; a thread starts no call after it
SLOW_SECONDS = 0.4
WARP, GRID = 32, 256


class HeapKernels:
    def __init__(self) -> None:
        self._module = cupy.RawModule(code=SOURCE)
        self.longest_seconds = self._last_seconds = 0.0
        # In host memory, so that the pointers cost no device memory of their own.
        self._address = runtime.hostAlloc(8 * (BATCH + 1), 0)
        self._blocks = numpy.frombuffer((ctypes.c_uint64 * (BATCH + 1)).from_address(self._address), numpy.uint64)
        self._run("nothing", 1, 1)

    def allocate(self, count: int, size: int, limit: int, in_order: bool) -> list[int]:
        # Each failing lane of a warp searches the whole heap in turn, so a larger heap gets fewer lanes.
        lanes = max(1, min(WARP, WARP * 8 * MiB // limit)) if size <= 64 else 1
        shape = (1, 1) if in_order else (GRID, lanes)
        given: list[int] = []
        while len(given) < count:
            if given and self._last_seconds > SLOW_SECONDS:
                raise Skipped(f"after {len(given):,} blocks, malloc is too slow to keep each kernel under 0.5 s")
            asked = min(BATCH, count - len(given))
            self._blocks[: asked + 1] = 0
            self._run("take", *shape, *self._list(asked), numpy.uint64(size), numpy.int64(DEADLINE_CYCLES))
            given += filter(None, self._blocks[:asked].tolist())
            if self._blocks[asked]:
                if shape == (1, 1):
                    break
                shape = 1, 1  # threads can fail one another, so only a lone failure means "full"
        return given

    def free(self, addresses: list[int]) -> None:
        for start in range(0, len(addresses), BATCH):
            batch = addresses[start : start + BATCH]
            self._blocks[: len(batch)] = batch
            self._run("give", -(-len(batch) // WARP), WARP, *self._list(len(batch)))

    def _list(self, count: int) -> tuple[Any, Any]:
        return numpy.uint64(self._address), numpy.uint32(count)

    def _run(self, name: str, grid: int, block: int, *arguments: Any) -> None:
        kernel = self._module.get_function(name)
        start = time.perf_counter()
        kernel((grid,), (block,), arguments)
        runtime.deviceSynchronize()
        self._last_seconds = time.perf_counter() - start
        self.longest_seconds = max(self.longest_seconds, self._last_seconds)
