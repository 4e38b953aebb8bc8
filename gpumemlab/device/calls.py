"""Each allocator's calls behind one shape. Only workers open them, so each imports its own library."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..model.errors import OutOfMemory, Skipped

ERROR_OUT_OF_MEMORY = 2


@dataclass(frozen=True)
class Calls:
    allocate: Callable[[int], int]
    free: Callable[[int], object]
    free_memory: Callable[[], int]
    trim: Callable[[], object] = lambda: None
    refusal: type[Exception] = MemoryError

    def refused(self, error: Exception) -> bool:
        return isinstance(error, self.refusal) or getattr(error, "status", None) == ERROR_OUT_OF_MEMORY


def malloc() -> Calls:
    from cupy.cuda import runtime

    return Calls(runtime.malloc, runtime.free, lambda: runtime.memGetInfo()[0])


def malloc_async() -> Calls:
    from cupy.cuda import runtime

    def free_memory() -> int:
        runtime.deviceSynchronize()  # the pool gives memory back only at a sync
        return runtime.memGetInfo()[0]

    return Calls(
        allocate=lambda size: runtime.mallocAsync(size, 0),
        free=lambda address: runtime.freeAsync(address, 0),
        free_memory=free_memory,
        trim=runtime.deviceSynchronize,
    )


def pinned() -> Calls:
    """Page-locked memory cannot be swapped out, so too much of it stalls the whole machine."""
    import psutil
    from cupy.cuda import runtime

    process, host = psutil.Process(), psutil.virtual_memory()

    def free_memory() -> int:
        memory = process.memory_info()  # this process's own figure, as the host's free memory never stands still
        return host.total - getattr(memory, "shared", memory.rss)

    unlimited = Calls(lambda size: runtime.hostAlloc(size, 0), runtime.freeHost, free_memory)
    return _within(host.available // 4, unlimited)


def managed() -> Calls:
    """Oversubscribed managed memory can hang a GPU, so half of what was free stays free, rounding included."""
    from cupy.cuda import runtime

    plain = malloc()
    half = plain.free_memory() // 2

    def allocate(size: int) -> int:
        if plain.free_memory() - size < half:
            raise OutOfMemory(size)
        address = runtime.mallocManaged(size)
        runtime.memset(address, 0, size)  # untouched managed memory may have no pages behind it
        runtime.deviceSynchronize()
        return address

    return _within(half, replace(plain, allocate=allocate))


def cupy_pool() -> Calls:
    import cupy

    pool = cupy.cuda.MemoryPool()
    blocks: dict[int, Any] = {}  # a block goes back to the pool with its last reference

    def allocate(size: int) -> int:
        block = pool.malloc(size)
        blocks[block.ptr] = block
        return block.ptr

    return replace(malloc(), allocate=allocate, free=blocks.__delitem__, trim=pool.free_all_blocks)


def torch_pool() -> Calls:
    from cupy.cuda import runtime

    ordinal = runtime.getDevice()
    try:
        from torch import cuda

        cuda.set_device(ordinal)
    except Exception as error:  # a build without CUDA raises AttributeError or AssertionError
        raise Skipped(f"this PyTorch cannot use the GPU ({error})") from None
    stream = cuda.current_stream(ordinal).cuda_stream
    return replace(
        malloc(),
        allocate=lambda size: cuda.caching_allocator_alloc(size, ordinal, stream),
        free=cuda.caching_allocator_delete,
        trim=cuda.empty_cache,
        refusal=cuda.OutOfMemoryError,
    )


def torch_expandable() -> Calls:
    """Where PyTorch has no expandable segments it only warns, and goes on with ordinary ones."""
    calls = torch_pool()
    from torch import cuda

    address = calls.allocate(1)
    expands = any(segment.get("is_expandable") for segment in cuda.memory_snapshot())
    calls.free(address)
    calls.trim()
    if not expands:
        raise Skipped("this PyTorch has no expandable segments on this system")
    return calls


def _within(budget: int, source: Calls) -> Calls:
    """Refuses what would take all blocks together over the budget."""
    sizes: dict[int, int] = {}

    def allocate(size: int) -> int:
        nonlocal budget
        if size > budget:
            raise OutOfMemory(size)
        address = source.allocate(size)
        sizes[address] = size
        budget -= size
        return address

    def free(address: int) -> None:
        nonlocal budget
        budget += sizes.pop(address)
        source.free(address)

    return replace(source, allocate=allocate, free=free)
