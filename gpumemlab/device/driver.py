"""The CUDA driver through ctypes: for questions that must not create a context or need CuPy.

Run as a script it prints the visible GPUs. That is a process of its own because cuInit fixes CUDA_VISIBLE_DEVICES
and breaks CUDA in later forks.
"""

from __future__ import annotations

import ctypes
import json
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

NO_LIBRARY, SUCCESS, STUB_LIBRARY, NO_DEVICE = -1, 0, 34, 100
STACK_LIMIT, HEAP_LIMIT = 0, 2
SM_COUNT, INTEGRATED, THREADS_PER_SM = 16, 18, 39


def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _read(function: str, *arguments: int, kind: Any = ctypes.c_int) -> int | None:
    """Return the value that a driver function puts in its first argument, or None if it fails."""
    cuda, value = library(), kind()
    return value.value if cuda and getattr(cuda, function)(ctypes.byref(value), *arguments) == SUCCESS else None


def active_ordinals() -> list[int]:
    """Return the GPUs on which this process has a context."""
    cuda: Any = library()
    ordinals, flags, active = [], ctypes.c_uint(), ctypes.c_int()
    for ordinal in range(_read("cuDeviceGetCount") or 0):
        if cuda.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active)) == SUCCESS and active:
            ordinals.append(ordinal)
    return ordinals


def current_ordinal() -> int | None:
    """Return the GPU that this process works on, if it has a context on any."""
    active, current = active_ordinals(), _read("cuCtxGetDevice")
    return current if current in active else min(active, default=None)


@contextmanager
def entered(ordinal: int) -> Iterator[None]:
    """Work on one of the `active_ordinals`. Leaving CuPy's `with Device(n)` would make a context on GPU 0."""
    cuda: Any = library()
    context = _read("cuDevicePrimaryCtxRetain", ordinal, kind=ctypes.c_void_p)
    if context:
        cuda.cuCtxPushCurrent_v2(ctypes.c_void_p(context))
    try:
        yield
    finally:
        if context:
            _read("cuCtxPopCurrent_v2", kind=ctypes.c_void_p)
            cuda.cuDevicePrimaryCtxRelease_v2(ordinal)


def own_context(ordinal: int, heap_made: bool = False) -> dict[str, int] | None:
    """Return free memory and limits as this process's context sees them, or None where it has no context.

    With `heap_made`, the heap's limit is 0 until a kernel has made the heap.
    """
    if ordinal not in active_ordinals():
        return None
    cuda: Any = library()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with entered(ordinal):
        if cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
            return None
        stack, heap = (_read("cuCtxGetLimit", limit, kind=ctypes.c_size_t) or 0 for limit in (STACK_LIMIT, HEAP_LIMIT))
        # Setting the limit to what it is changes nothing, and the driver refuses it once the heap exists.
        if heap_made and cuda.cuCtxSetLimit(HEAP_LIMIT, ctypes.c_size_t(heap)) == SUCCESS:
            heap = 0
    threads = attribute(ordinal, SM_COUNT) * attribute(ordinal, THREADS_PER_SM)
    return {"free": free.value, "total": total.value, "stack": stack, "heap": heap, "threads": threads}


def attribute(ordinal: int, number: int) -> int:
    """Return a device attribute, or 0 where the driver does not answer."""
    return _read("cuDeviceGetAttribute", number, ordinal) or 0


def _listing() -> dict[str, Any]:
    cuda: Any = library()
    status = cuda.cuInit(0) if cuda else NO_LIBRARY
    gpus = []
    for ordinal in range(_read("cuDeviceGetCount") or 0):
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        cuda.cuDeviceGetName(name, len(name), ordinal)
        cuda.cuDeviceGetUuid_v2(identity, ordinal)
        gpus.append([str(uuid.UUID(bytes=identity.raw)), name.value.decode()])
    return {"status": status, "gpus": gpus, "version": _read("cuDriverGetVersion")}


if __name__ == "__main__":
    print(json.dumps(_listing()))
