"""Kernels that call malloc, each kept short: Windows resets a display GPU whose kernel runs for 2 s."""

from __future__ import annotations

import time
from typing import Any

import cupy
import numpy
from cupy.cuda import runtime
from numpy import uint32, uint64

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
WARP = 32
GRID = 256
ONE_THREAD = 1, 1
SMALL_BLOCK = 64  # only such blocks are numerous enough to need more than one lane of a warp


def allocate(count: int, size: int, limit: int, in_order: bool) -> list[int]:
    launch("nothing")  # so that loading the module is not timed, and takes no memory beside the list of blocks
    # Each failing lane of a warp searches the whole heap in turn, so a larger heap gets fewer lanes.
    lanes = max(1, min(WARP, WARP * 8 * MiB // limit)) if size <= SMALL_BLOCK else 1
    shape = ONE_THREAD if in_order else (GRID, lanes)
    given: list[int] = []
    seconds = 0.0
    while len(given) < count:
        if given and seconds > SLOW_SECONDS:
            raise Skipped(f"after {len(given):,} blocks, malloc is too slow to keep each kernel under 0.5 s")
        asked = min(BATCH, count - len(given))
        blocks = numpy.zeros(asked + 1, uint64)
        seconds = _launch_on(blocks, asked, "take", *shape, size, DEADLINE_CYCLES)
        *addresses, some_failed = blocks.tolist()
        given += filter(None, addresses)
        if some_failed:
            if shape == ONE_THREAD:
                break
            shape = ONE_THREAD  # threads can fail one another, so only a lone failure means "full"
    if len(set(given)) < len(given):
        raise RunError("the device heap gave one block to two threads, so its count cannot be trusted: run again")
    return given


def free(addresses: list[int]) -> None:
    for start in range(0, len(addresses), BATCH):
        blocks = numpy.array(addresses[start : start + BATCH], uint64)
        _launch_on(blocks, len(blocks), "give", ceil_div(len(blocks), WARP), WARP)


def launch(name: str, grid: int = 1, block: int = 1, *arguments: Any) -> float:
    """Run a kernel to its end, and return the seconds that it took."""
    kernel = cupy.RawModule(code=SOURCE).get_function(name)  # CuPy loads it once on each GPU
    start = time.perf_counter()
    kernel((grid,), (block,), arguments)
    runtime.deviceSynchronize()
    return time.perf_counter() - start


def _launch_on(blocks: Any, count: int, name: str, grid: int, block: int, *arguments: int) -> float:
    """The list is on the device only during the launch, so that it is in no reading of free memory.

    Mapped host memory will not do: with kernels writing there, an H100's malloc gave out some blocks twice.
    """
    memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(blocks.nbytes), 0)
    memory.copy_from_host(blocks.ctypes.data, blocks.nbytes)
    seconds = launch(name, grid, block, uint64(memory.ptr), uint32(count), *map(uint64, arguments))
    memory.copy_to_host(blocks.ctypes.data, blocks.nbytes)
    return seconds
