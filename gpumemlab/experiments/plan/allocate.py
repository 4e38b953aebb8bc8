"""A plan's buffers allocated for real: in a worker to verify it, or in the caller's process to use it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...device import driver
from ...device.allocators import ALLOCATORS, is_failed_allocation
from ...device.handle import GPU
from ...device.pools import trim_pools
from ...model.errors import InputError, OutOfMemory
from ...model.sizes import round_up
from .plan_file import PlanFile, Request

MAX_ALLOCATIONS = 1_000_000


def require_few(requests: list[Request]) -> None:
    """Making more allocations one by one would take minutes."""
    count = sum(request.copies for request in requests)
    if count > MAX_ALLOCATIONS:
        raise InputError(
            f"this plan makes {count:,} separate allocations, and at most {MAX_ALLOCATIONS:,} are made for real: "
            "make the small buffers one, with size_per_item, or take the prediction unverified"
        )


def allocates(gpu: GPU, allocator: str, limits: dict[str, int], requests: list[Request]) -> bool:
    """Whether all the buffers can be had. The worker's exit frees them."""
    try:
        for name, size in limits.items():
            gpu.set_limit(name, size)
        if "heap" in limits:
            gpu.malloc_in_kernel(1)
        for request in requests:
            for _ in range(request.copies if request.size else 0):
                gpu.allocate(request.padded_size, allocator)
    except OutOfMemory:
        return False
    return True


@contextmanager
def buffers(spec: PlanFile, requests: list[Request], ordinal: int, cost_bytes: int) -> Iterator[dict[str, Any]]:
    """Memory goes back when the last array over it does, so an array that is kept never dangles."""
    from cupy.cuda import runtime

    # The context is made through CuPy, so that it outlives the block.
    previous = runtime.getDevice()
    runtime.setDevice(ordinal)
    runtime.deviceSynchronize()
    if previous in driver.active_ordinals():  # going back to a GPU that has no context would make one there
        runtime.setDevice(previous)

    lists: dict[str, list[Any]] = {request.name: [] for request in requests}
    arrays: dict[str, Any] = {}  # only these two refer to the memory, so that a traceback keeps none of it
    with driver.entered(ordinal):
        stack_limit = runtime.deviceGetLimit(runtime.cudaLimitStackSize)
        try:
            trim_pools(ordinal)  # a small buffer could split a large cached segment
            if spec.heap and runtime.deviceGetLimit(runtime.cudaLimitMallocHeapSize) < spec.heap:
                runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, spec.heap)
            runtime.deviceSetLimit(runtime.cudaLimitStackSize, spec.stack or stack_limit)
            for request in requests:
                made = lists[request.name]
                made.extend(_array(spec.allocator, request, ordinal) for _ in range(request.copies))
                arrays[request.name] = made if request.is_list else made[0]
        except Exception as error:
            _let_go(arrays, *lists.values())
            trim_pools(ordinal)
            runtime.deviceSetLimit(runtime.cudaLimitStackSize, stack_limit)
            if is_failed_allocation(error):
                raise OutOfMemory(cost_bytes) from None
            raise
        try:
            yield arrays
        finally:
            _let_go(arrays, *lists.values())


def _let_go(*holders: Any) -> None:
    from cupy.cuda import runtime

    for holder in holders:
        holder.clear()
    runtime.deviceSynchronize()


def _array(allocator: str, request: Request, ordinal: int) -> Any:
    import cupy

    size = request.padded_size
    if ALLOCATORS[allocator].pool == "torch" and size:
        import torch

        pointer = cupy.asarray(torch.empty(size, dtype=torch.uint8, device=f"cuda:{ordinal}")).data
    elif allocator == "malloc":
        pointer = cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)
    elif allocator == "async":
        pointer = cupy.cuda.malloc_async(size)
    else:
        pointer = cupy.get_default_memory_pool().malloc(size)
    to_boundary = round_up(pointer.ptr, request.alignment) - pointer.ptr
    return cupy.ndarray(request.size, cupy.uint8, pointer + to_boundary)
