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

NO_LIBRARY, STUB_LIBRARY, NO_DEVICE = -1, 34, 100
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


def current_ordinal() -> int | None:
    """The GPU that this process works on, if it has a context on any."""
    if not (cuda := library()):
        return None
    current = _read(cuda.cuCtxGetDevice, ctypes.c_int)
    ordinals = [*([] if current is None else [current]), *range(_read(cuda.cuDeviceGetCount, ctypes.c_int) or 0)]
    return next((ordinal for ordinal in ordinals if _active(cuda, ordinal)), None)


@contextmanager
def _entered(cuda: ctypes.CDLL, ordinal: int) -> Iterator[None]:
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
    if not (cuda := library()) or not _active(cuda, ordinal):
        return None
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    with _entered(cuda, ordinal):
        if cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)):
            return None
        stack, heap = (_read(cuda.cuCtxGetLimit, ctypes.c_size_t, limit) or 0 for limit in (STACK_LIMIT, HEAP_LIMIT))
        # The driver refuses to touch the limit once the heap exists; otherwise this changes nothing.
        heap *= bool(cuda.cuCtxSetLimit(HEAP_LIMIT, ctypes.c_size_t(heap))) if heap_made else 1
    sms, threads = (_read(cuda.cuDeviceGetAttribute, ctypes.c_int, a, ordinal) or 0 for a in (SM_COUNT, THREADS_PER_SM))
    return {"free": free.value, "total": total.value, "stack": stack, "heap": heap, "threads": sms * threads}


def integrated(ordinal: int) -> bool:
    return bool((cuda := library()) and _read(cuda.cuDeviceGetAttribute, ctypes.c_int, INTEGRATED, ordinal))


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
        gpus.append([f"GPU-{uuid.UUID(bytes=identity.raw)}", name.value.decode()])
    return {"status": 0, "gpus": gpus, "version": _read(cuda.cuDriverGetVersion, ctypes.c_int)}


if __name__ == "__main__":
    print(json.dumps(_listing()))
