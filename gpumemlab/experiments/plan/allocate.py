"""A plan, allocated in the caller's process."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from ...device import driver
from ...device.allocators import ALLOCATORS
from ...device.calls import Calls
from ...model.errors import OutOfMemory
from ...model.sizes import round_up
from ...programs.errors.recognise import is_out_of_memory
from ...programs.live.pools import pools_on
from .demand import padded
from .plan_file import PlanFile
from .pricing import Pricing

Source = Callable[[int], Any]  # from a size to a CuPy pointer, whose memory goes back when nothing refers to it


@contextmanager
def buffers(pricing: Pricing, n: int, ordinal: int) -> Iterator[dict[str, Any]]:
    """Memory goes back when the last array over it does, so an array that is kept never dangles."""
    from cupy.cuda import runtime

    arrays: dict[str, Any] = {}
    _make_context(ordinal)
    with driver.entered(ordinal):
        stack_limit = runtime.deviceGetLimit(runtime.cudaLimitStackSize)
        try:
            _trim(ordinal)  # a small buffer could pin a large cached segment
            _set_limits(pricing.spec)
            _fill(arrays, pricing, n, ordinal)
        except BaseException as error:
            _give_back(arrays)
            _trim(ordinal)
            runtime.deviceSetLimit(runtime.cudaLimitStackSize, stack_limit)
            if is_out_of_memory(error):
                raise OutOfMemory(sum(pricing.at(n).costs) + pricing.setup_bytes) from None
            raise
        try:
            yield arrays
        finally:
            _give_back(arrays)


def _make_context(ordinal: int) -> None:
    """Through CuPy, so that it outlives the block. Going back to a GPU that has no context would make one there."""
    from cupy.cuda import runtime

    active = driver.active_ordinals()
    if ordinal in active:
        return
    previous = runtime.getDevice()
    runtime.setDevice(ordinal)
    runtime.deviceSynchronize()
    if previous in active:
        runtime.setDevice(previous)


def _trim(ordinal: int) -> None:
    with pools_on(ordinal) as pools:
        for pool in pools:
            pool.trim()


def _set_limits(spec: PlanFile) -> None:
    from cupy.cuda import runtime

    if spec.heap and runtime.deviceGetLimit(runtime.cudaLimitMallocHeapSize) < spec.heap:
        runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, spec.heap)
    if spec.stack:
        runtime.deviceSetLimit(runtime.cudaLimitStackSize, spec.stack)


def _fill(arrays: dict[str, Any], pricing: Pricing, n: int, ordinal: int) -> None:
    """Only `arrays` refers to the memory, so that a traceback keeps none of it."""
    source = _source(pricing.room.allocator, ordinal)
    blocks, counted = pricing.demand.at(n), pricing.demand.counted_names()
    for name, size, count, alignment in zip(blocks.names, blocks.sizes, blocks.counts, blocks.alignments, strict=True):
        if name in counted:
            arrays[name] = []
            for _ in range(count):
                arrays[name].append(_array(source, size, alignment))
        else:
            arrays[name] = _array(source, size, alignment)


def _give_back(arrays: dict[str, Any]) -> None:
    from cupy.cuda import runtime

    for name in arrays:
        if isinstance(arrays[name], list):
            arrays[name].clear()
    arrays.clear()
    runtime.deviceSynchronize()


def _array(source: Source, size: int, alignment: int) -> Any:
    import cupy

    if not size:
        return cupy.empty(0, cupy.uint8)
    pointer = source(padded(size, alignment))
    to_boundary = round_up(pointer.ptr, alignment) - pointer.ptr
    return cupy.ndarray(size, cupy.uint8, pointer + to_boundary)


def _source(name: str, ordinal: int) -> Source:
    import cupy

    allocator = ALLOCATORS[name]
    if allocator.pool == "cupy":
        return cupy.get_default_memory_pool().malloc
    if allocator.pool == "torch":
        return partial(_from_torch, ordinal)
    return partial(_from_cuda, allocator.open(), ordinal)


def _from_torch(ordinal: int, size: int) -> Any:
    import torch

    tensor = torch.empty(size, dtype=torch.uint8, device=f"cuda:{ordinal}")
    return _pointer(tensor.data_ptr(), size, tensor, ordinal)


class _Owner:
    """Stands for a block of CUDA's own, which is freed when this is."""


def _from_cuda(calls: Calls, ordinal: int, size: int) -> Any:
    address, owner = calls.allocate(size), _Owner()
    weakref.finalize(owner, _free, calls, ordinal, address).atexit = False  # the process's end frees it faster
    return _pointer(address, size, owner, ordinal)


def _free(calls: Calls, ordinal: int, address: int) -> None:
    with driver.entered(ordinal):
        calls.free(address)


def _pointer(address: int, size: int, owner: object, ordinal: int) -> Any:
    import cupy

    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, ordinal), 0)
