"""CUDA's allocators behind one shape. Only worker processes import this, as it imports CuPy."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import cupy
import psutil
from cupy.cuda import runtime

from ..model.errors import OutOfMemory, Skipped

ERROR_OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Allocator:
    allocate: Callable[[int], int]
    free: Callable[[int], object]
    trim: Callable[[], object] = lambda: None
    refusal: type[Exception] = cupy.cuda.memory.OutOfMemoryError

    def refused(self, error: Exception) -> bool:
        return isinstance(error, self.refusal) or getattr(error, "status", None) == ERROR_OUT_OF_MEMORY


def why_missing(name: str, attributes: dict[str, int]) -> str | None:
    if name == "async" and not attributes.get("MemoryPoolsSupported"):
        return "this GPU or driver has no cudaMallocAsync"
    if name == "managed" and not attributes.get("ManagedMemory"):
        return "this GPU has no managed memory"
    if name == "torch" and not find_spec("torch"):
        return "PyTorch is not installed"
    return None


def build(name: str, ordinal: int) -> Allocator:
    if name == "malloc":
        return Allocator(runtime.malloc, runtime.free)
    if name == "async":
        return Allocator(lambda size: runtime.mallocAsync(size, 0), _free_async, runtime.deviceSynchronize)
    if name == "pinned":
        # Page-locked memory cannot be swapped out, so too much of it stalls the whole machine.
        pinned = Allocator(lambda size: runtime.hostAlloc(size, 0), runtime.freeHost)
        return _within(psutil.virtual_memory().available // 4, pinned)
    return {"managed": _managed, "cupy-pool": _cupy_pool, "torch": _torch}[name](ordinal)


def _free_async(address: int) -> None:
    runtime.freeAsync(address, 0)


def _within(budget: int, source: Allocator) -> Allocator:
    """Refuses what would take all blocks together over the budget."""
    sizes: dict[int, int] = {}

    def allocate(size: int) -> int:
        nonlocal budget
        if size > budget:
            raise OutOfMemory(size)
        sizes[address := source.allocate(size)] = size
        budget -= size
        return address

    def free(address: int) -> None:
        nonlocal budget
        budget += sizes.pop(address)
        source.free(address)

    return Allocator(allocate, free)


def _managed(ordinal: int) -> Allocator:
    """Oversubscribed managed memory can hang a GPU, so half of what was free stays free, rounding included."""
    half = runtime.memGetInfo()[0] // 2

    def allocate(size: int) -> int:
        if runtime.memGetInfo()[0] - size < half:
            raise OutOfMemory(size)
        address = runtime.mallocManaged(size)
        runtime.memset(address, 0, size)  # untouched managed memory may have no pages behind it
        runtime.deviceSynchronize()
        return address

    return _within(half, Allocator(allocate, runtime.free))


def _cupy_pool(ordinal: int) -> Allocator:
    pool = cupy.cuda.MemoryPool()
    held: dict[int, Any] = {}

    def allocate(size: int) -> int:
        block = pool.malloc(size)
        held[block.ptr] = block
        return block.ptr

    return Allocator(allocate, held.__delitem__, pool.free_all_blocks)


def _torch(ordinal: int) -> Allocator:
    try:
        from torch import cuda

        cuda.set_device(ordinal)
    except Exception as error:  # a build without CUDA raises AttributeError or AssertionError
        raise Skipped(f"this PyTorch cannot use the GPU ({error})") from None
    stream = cuda.current_stream(ordinal).cuda_stream
    return Allocator(
        lambda size: cuda.caching_allocator_alloc(size, ordinal, stream),
        cuda.caching_allocator_delete,
        cuda.empty_cache,
        cuda.OutOfMemoryError,
    )
