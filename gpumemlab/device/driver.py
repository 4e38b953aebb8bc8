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


def _read(function: Any, kind: Any, *arguments: int) -> int | None:
    value = kind()
    return None if function(ctypes.byref(value), *arguments) else value.value


def _active(cuda: ctypes.CDLL, ordinal: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    return not cuda.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active)) and bool(active)


def start() -> None:
    """What fails here fails again, and is explained, when a context is made."""
    if cuda := library():
        cuda.cuInit(0)


def active_ordinals() -> list[int]:
    """The GPUs on which this process has a context."""
    if not (cuda := library()):
        return []
    count = _read(cuda.cuDeviceGetCount, ctypes.c_int) or 0
    return [ordinal for ordinal in range(count) if _active(cuda, ordinal)]


def current_ordinal() -> int | None:
    """The GPU that this process works on, if it has a context on any."""
    active, cuda = active_ordinals(), library()
    if not active or not cuda:
        return None
    current = _read(cuda.cuCtxGetDevice, ctypes.c_int)
    return current if current in active else active[0]


@contextmanager
def entered(ordinal: int) -> Iterator[None]:
    """Work on one of the `active_ordinals`. Leaving CuPy's `with Device(n)` would make a context on GPU 0."""
    if not (cuda := library()):
        yield
        return
    context = ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), ordinal)
    cuda.cuCtxPushCurrent_v2(context)
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent_v2(ctypes.byref(context))
        cuda.cuDevicePrimaryCtxRelease_v2(ordinal)


def own_context(ordinal: int, heap_made: bool = False) -> dict[str, int] | None:
    """Free memory and limits as this process's context sees them; None where it has no context.

    With `heap_made`, the heap's limit is 0 until a kernel has made the heap.
    """
    cuda = library()
    if not cuda or not _active(cuda, ordinal):
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with entered(ordinal):
        if cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
            return None
        stack = _read(cuda.cuCtxGetLimit, ctypes.c_size_t, STACK_LIMIT) or 0
        heap = _read(cuda.cuCtxGetLimit, ctypes.c_size_t, HEAP_LIMIT) or 0
        if heap_made:
            # Setting the limit to what it is changes nothing, and the driver refuses it once the heap exists.
            status = cuda.cuCtxSetLimit(HEAP_LIMIT, ctypes.c_size_t(heap))
            if status == SUCCESS:
                heap = 0
    threads = _attribute(ordinal, SM_COUNT) * _attribute(ordinal, THREADS_PER_SM)
    return {"free": free.value, "total": total.value, "stack": stack, "heap": heap, "threads": threads}


def _attribute(ordinal: int, attribute: int) -> int:
    """0 where the driver does not answer."""
    if not (cuda := library()):
        return 0
    return _read(cuda.cuDeviceGetAttribute, ctypes.c_int, attribute, ordinal) or 0


def integrated(ordinal: int) -> bool:
    return bool(_attribute(ordinal, INTEGRATED))


def _listing() -> dict[str, Any]:
    if not (cuda := library()):
        return {"status": NO_LIBRARY}
    if status := cuda.cuInit(0):
        return {"status": status}
    gpus = []
    for ordinal in range(_read(cuda.cuDeviceGetCount, ctypes.c_int) or 0):
        name, identity = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
        cuda.cuDeviceGetName(name, len(name), ordinal)
        cuda.cuDeviceGetUuid_v2(identity, ordinal)
        gpus.append([str(uuid.UUID(bytes=identity.raw)), name.value.decode()])
    return {"status": SUCCESS, "gpus": gpus, "version": _read(cuda.cuDriverGetVersion, ctypes.c_int)}


if __name__ == "__main__":
    print(json.dumps(_listing()))
