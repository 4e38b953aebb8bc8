"""The CUDA driver through ctypes: for questions that must not create a context or need CuPy.

Run as a script it prints the visible GPUs. That is a process of its own because cuInit fixes CUDA_VISIBLE_DEVICES
and breaks CUDA in later forks.
"""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, byref, c_int, c_size_t, c_void_p, create_string_buffer
from typing import Any
from uuid import UUID

SUCCESS = 0
STUB_LIBRARY = 34
NO_DEVICE = 100
STACK_LIMIT = 0
HEAP_LIMIT = 2
SM_COUNT = 16
INTEGRATED = 18
THREADS_PER_SM = 39

try:
    cuda: Any = CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")  # loading it starts nothing
except OSError:
    cuda = None


def _read(function: str, *arguments: int, kind: Any = c_int) -> int | None:
    """Return the value that a driver function puts in its first argument, or None if it fails."""
    value = kind()
    return value.value if cuda and getattr(cuda, function)(byref(value), *arguments) == SUCCESS else None


def _ordinals() -> range:
    """There are none until this process has started CUDA."""
    return range(_read("cuDeviceGetCount") or 0)


def active_ordinals() -> list[int]:
    """Return the GPUs on which this process has a context."""

    def is_active(ordinal: int) -> bool:
        active = c_int()  # which stays 0 if the call fails
        cuda.cuDevicePrimaryCtxGetState(ordinal, byref(c_int()), byref(active))
        return bool(active)

    return list(filter(is_active, _ordinals()))


def current_ordinal() -> int | None:
    """Return the GPU of this thread's context, if it has one."""
    return _read("cuCtxGetDevice")


@contextmanager
def entered(ordinal: int) -> Iterator[None]:
    """Work on one of the `active_ordinals`. Leaving CuPy's `with Device(n)` would make a context on GPU 0."""
    context = _read("cuDevicePrimaryCtxRetain", ordinal, kind=c_void_p)
    if context:
        cuda.cuCtxPushCurrent_v2(c_void_p(context))
    try:
        yield
    finally:
        if context:
            _read("cuCtxPopCurrent_v2", kind=c_void_p)
            cuda.cuDevicePrimaryCtxRelease_v2(ordinal)


def own_context(ordinal: int, heap_made: bool = False) -> dict[str, int] | None:
    """Return free memory and limits as this process's context sees them, or None where it has no context.

    With `heap_made`, the heap's limit is 0 until a kernel has made the heap.
    """
    if ordinal not in active_ordinals():
        return None
    free = c_size_t()
    total = c_size_t()
    with entered(ordinal):
        if cuda.cuMemGetInfo_v2(byref(free), byref(total)):
            return None
        stack = _read("cuCtxGetLimit", STACK_LIMIT, kind=c_size_t) or 0
        heap = _read("cuCtxGetLimit", HEAP_LIMIT, kind=c_size_t) or 0
        # Setting the limit to what it is changes nothing, and the driver refuses it once the heap exists.
        if heap_made and cuda.cuCtxSetLimit(HEAP_LIMIT, c_size_t(heap)) == SUCCESS:
            heap = 0
    threads = attribute(ordinal, SM_COUNT) * attribute(ordinal, THREADS_PER_SM)
    return {"free": free.value, "total": total.value, "stack": stack, "heap": heap, "threads": threads}


def attribute(ordinal: int, number: int) -> int:
    """Return a device attribute, or 0 where the driver does not answer."""
    return _read("cuDeviceGetAttribute", number, ordinal) or 0


def _uuid_and_name(ordinal: int) -> tuple[str, str]:
    identity = create_string_buffer(16)
    cuda.cuDeviceGetUuid_v2(identity, ordinal)
    name = create_string_buffer(256)
    cuda.cuDeviceGetName(name, len(name), ordinal)
    return f"GPU-{UUID(bytes=identity.raw)}", name.value.decode()


if __name__ == "__main__":
    status = cuda.cuInit(0) if cuda else "no library"
    print(json.dumps([status, _read("cuDriverGetVersion"), list(map(_uuid_and_name, _ordinals()))]))
