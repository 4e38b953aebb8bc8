"""Kernels that call malloc, each kept short: Windows resets a display GPU whose kernel runs for 2 s."""

from __future__ import annotations

import time
from typing import Any

import cupy
import numpy
from cupy.cuda import runtime

from ...model.errors import RunError, Skipped
from ...model.sizes import MiB, ceil_div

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
ONE_THREAD = 1, 1
SMALL_BLOCK = 64  # only such blocks are numerous enough to need more than one lane of a warp


def _lanes(size: int, limit: int) -> int:
    """Each failing lane of a warp searches the whole heap in turn, so a larger heap gets fewer lanes."""
    if size > SMALL_BLOCK:
        return 1
    return max(1, min(WARP, WARP * 8 * MiB // limit))


class HeapKernels:
    def __init__(self) -> None:
        self._module = cupy.RawModule(code=SOURCE)
        self.longest_seconds = self._last_seconds = 0.0
        self.launch_empty()

    def launch_empty(self) -> None:
        self._run("nothing", 1, 1)

    def allocate(self, count: int, size: int, limit: int, in_order: bool) -> list[int]:
        shape = ONE_THREAD if in_order else (GRID, _lanes(size, limit))
        given: list[int] = []
        while len(given) < count:
            if given and self._last_seconds > SLOW_SECONDS:
                raise Skipped(f"after {len(given):,} blocks, malloc is too slow to keep each kernel under 0.5 s")
            asked = min(BATCH, count - len(given))
            blocks = numpy.zeros(asked + 1, numpy.uint64)
            self._run_on(blocks, asked, "take", *shape, numpy.uint64(size), numpy.int64(DEADLINE_CYCLES))
            given += filter(None, blocks[:asked].tolist())
            if blocks[asked]:
                if shape == ONE_THREAD:
                    break
                shape = ONE_THREAD  # threads can fail one another, so only a lone failure means "full"
        if len(set(given)) < len(given):
            raise RunError("the device heap gave one block to two threads, so its count cannot be trusted: run again")
        return given

    def free(self, addresses: list[int]) -> None:
        for start in range(0, len(addresses), BATCH):
            blocks = numpy.array(addresses[start : start + BATCH], numpy.uint64)
            self._run_on(blocks, len(blocks), "give", ceil_div(len(blocks), WARP), WARP)

    def _run_on(self, blocks: Any, count: int, name: str, grid: int, block: int, *arguments: Any) -> None:
        """The list is on the device only during the launch, so that it is in no reading of free memory.

        Mapped host memory will not do: with kernels writing there, an H100's malloc gave out some blocks twice.
        """
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(blocks.nbytes), 0)
        memory.copy_from_host(blocks.ctypes.data, blocks.nbytes)
        self._run(name, grid, block, numpy.uint64(memory.ptr), numpy.uint32(count), *arguments)
        memory.copy_to_host(blocks.ctypes.data, blocks.nbytes)

    def _run(self, name: str, grid: int, block: int, *arguments: Any) -> None:
        kernel = self._module.get_function(name)
        start = time.perf_counter()
        kernel((grid,), (block,), arguments)
        runtime.deviceSynchronize()
        self._last_seconds = time.perf_counter() - start
        self.longest_seconds = max(self.longest_seconds, self._last_seconds)
