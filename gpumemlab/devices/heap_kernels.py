"""Kernels that call malloc, each kept short: Windows resets a display GPU whose kernel runs for 2 s."""

from __future__ import annotations

import time
from typing import Any

import cupy
import numpy
from cupy.cuda import runtime

from ..model.sizes import MiB

SOURCE = r"""
typedef unsigned long long u64;
__device__ u64 blocks[BATCH];
__device__ unsigned state[2];  // calls claimed, and whether one failed

extern "C" __global__ void nothing() {}

extern "C" __global__ void take(unsigned count, u64 size, long long cycles) {
    long long start = clock64();
    while (!((volatile unsigned*)state)[1] && clock64() - start < cycles) {
        unsigned i = atomicAdd(state, 1);
        if (i >= count) return;
        if (!(blocks[i] = (u64)malloc(size))) state[1] = 1;
    }
}

extern "C" __global__ void give(unsigned count) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) free((void*)blocks[i]);
}
"""
BATCH = 16384
DEADLINE_CYCLES = 60_000_000  # about 40 ms; a thread starts no call after it
WARP, WIDTH = 32, 256


class HeapKernels:
    def __init__(self) -> None:
        self._module = cupy.RawModule(code=SOURCE.replace("BATCH", str(BATCH)))
        self.longest_seconds = 0.0
        self._run("nothing", 1, 1)
        self._blocks, self._state = (self._module.get_global(name) for name in ("blocks", "state"))

    def allocate(self, count: int, size: int, limit: int, in_order: bool) -> list[int]:
        # A failing malloc searches the whole heap, so a larger heap gets fewer threads at once.
        width = max(1, min(WIDTH, WIDTH * 32 * MiB // limit))
        shape = (1, 1) if in_order else (width, WARP if size <= 64 else 1)
        given: list[int] = []
        while len(given) < count:
            asked = min(BATCH, count - len(given))
            self._state.memset(0, 8)
            self._run("take", *shape, numpy.uint32(asked), numpy.uint64(size), numpy.int64(DEADLINE_CYCLES))
            claimed, failed = self._read(self._state, 2, numpy.uint32)
            given += filter(None, self._read(self._blocks, min(asked, claimed), numpy.uint64))
            if failed and shape == (1, 1):
                break
            if failed:  # threads can fail one another, so only a lone failure means "full"
                shape = 1, 1
        return given

    def free(self, addresses: list[int]) -> None:
        for start in range(0, len(addresses), BATCH):
            batch = numpy.array(addresses[start : start + BATCH], numpy.uint64)
            self._blocks.copy_from_host(batch.ctypes.data, batch.nbytes)
            self._run("give", -(-len(batch) // WARP), WARP, numpy.uint32(len(batch)))

    def _run(self, name: str, grid: int, block: int, *arguments: Any) -> None:
        kernel = self._module.get_function(name)
        start = time.perf_counter()
        kernel((grid,), (block,), arguments)
        runtime.deviceSynchronize()
        self.longest_seconds = max(self.longest_seconds, time.perf_counter() - start)

    @staticmethod
    def _read(source: Any, count: int, kind: type) -> list[int]:
        values = numpy.empty(count, kind)
        source.copy_to_host(values.ctypes.data, values.nbytes)
        return values.tolist()
