"""What the driver says about a GPU without a CUDA context. None always means "it would not tell"."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import pynvml

_start = cache(pynvml.nvmlInit)


@dataclass(frozen=True)
class Identity:
    uuid: str
    name: str
    split: bool  # by MIG, into GPUs with UUIDs of their own


@dataclass
class Usage:
    reserved_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None  # the whole GPU, with the driver's reserve
    processes: dict[int, int | None] | None = None
    display: int | None = None  # 1 if it drives one


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    with suppress(pynvml.NVMLError):
        _start()
        return question(*arguments)


def driver_version() -> str | None:
    return _ask(pynvml.nvmlSystemGetDriverVersion)


def cuda_version() -> int:
    """Return the newest CUDA that the driver runs, such as 12080, or else 0."""
    return _ask(pynvml.nvmlSystemGetCudaDriverVersion) or 0


def identities() -> list[Identity]:
    """Return the GPUs in NVML's order."""
    found = []
    try:
        for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0):
            gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
            mig_modes = _ask(pynvml.nvmlDeviceGetMigMode, gpu) or [False]  # the current one comes first
            found.append(Identity(pynvml.nvmlDeviceGetUUID(gpu), pynvml.nvmlDeviceGetName(gpu), mig_modes[0]))
    except pynvml.NVMLError:
        return []
    return found


def usage(uuid: str) -> Usage:
    gpu = _ask(pynvml.nvmlDeviceGetHandleByUUID, uuid)
    found = Usage()
    if gpu is None:
        return found
    if memory := _ask(pynvml.nvmlDeviceGetMemoryInfo, gpu, pynvml.nvmlMemory_v2):
        found = Usage(memory.reserved, memory.used, memory.free, memory.total)
    processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, gpu)
    if processes is not None:
        processes += _ask(pynvml.nvmlDeviceGetGraphicsRunningProcesses, gpu) or []
        # Under MPS one server stands for all its clients, so those are asked for too.
        processes += _ask(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, gpu) or []
        found.processes = {process.pid: process.usedGpuMemory for process in processes}
    found.display = _ask(pynvml.nvmlDeviceGetDisplayActive, gpu)
    return found
