"""What the driver says about a GPU without a CUDA context. None always means "it would not tell"."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any


@dataclass(frozen=True)
class Identity:
    uuid: str
    name: str
    split: bool  # by MIG, into GPUs with UUIDs of their own


@dataclass(frozen=True)
class Usage:
    reserved_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    total_bytes: int | None = None  # the whole GPU, with the driver's reserve
    processes: dict[int, int | None] | None = None
    display: bool | None = None


@cache
def _library() -> Any:
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return pynvml


def _ask(question: Callable[[Any], Any]) -> Any:
    nvml = _library()
    if nvml is None:
        return None
    try:
        return question(nvml)
    except nvml.NVMLError:
        return None


def driver_version() -> str | None:
    return _ask(lambda nvml: nvml.nvmlSystemGetDriverVersion())


def cuda_major() -> int | None:
    """Return the newest CUDA that the driver runs."""
    return _ask(lambda nvml: nvml.nvmlSystemGetCudaDriverVersion() // 1000)


def identities() -> list[Identity]:
    """Return the GPUs in NVML's order."""

    def identity(nvml: Any, index: int) -> Identity:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        split = _ask(lambda _: nvml.nvmlDeviceGetMigMode(handle)[0])
        return Identity(nvml.nvmlDeviceGetUUID(handle), nvml.nvmlDeviceGetName(handle), bool(split))

    return _ask(lambda nvml: [identity(nvml, index) for index in range(nvml.nvmlDeviceGetCount())]) or []


def usage(uuid: str) -> Usage:
    handle = _ask(lambda nvml: nvml.nvmlDeviceGetHandleByUUID(uuid))
    if handle is None:
        return Usage()
    memory = _ask(lambda nvml: nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2))
    compute = _ask(lambda nvml: nvml.nvmlDeviceGetComputeRunningProcesses(handle))
    graphics = _ask(lambda nvml: nvml.nvmlDeviceGetGraphicsRunningProcesses(handle)) or []
    # Under MPS one server stands for all its clients, so those are asked for too.
    clients = _ask(lambda nvml: nvml.nvmlDeviceGetMPSComputeRunningProcesses(handle)) or []
    processes = None
    if compute is not None:
        processes = {process.pid: process.usedGpuMemory for process in [*compute, *graphics, *clients]}
    display = _ask(lambda nvml: bool(nvml.nvmlDeviceGetDisplayActive(handle)))
    if memory is None:
        return Usage(processes=processes, display=display)
    return Usage(memory.reserved, memory.used, memory.free, memory.total, processes, display)
