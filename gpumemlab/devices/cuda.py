"""A real GPU, through CuPy. Only worker processes import this."""

from __future__ import annotations

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Literal

import cupy
import psutil
from cupy.cuda import runtime

from ..model.errors import OutOfMemory, RunError, Skipped
from ..model.sizes import MiB
from . import allocators, nvml
from .base import Device, Limit, Startup
from .heap_kernels import HeapKernels
from .targets import Target

LIMITS = {"stack": runtime.cudaLimitStackSize, "heap": runtime.cudaLimitMallocHeapSize}
SPILL_MARGIN = 2 * MiB  # a request is rounded up to a page, which must not be the first one in host memory
HOST_BYTES = psutil.virtual_memory().total
nvml.driver_version()  # starts NVML while the worker waits for its turn


class CudaDevice(Device):
    def __init__(self, gpu: Target, caller: int | None = None, allow_fill: bool = False) -> None:
        """`caller` is the process that asked for the measurement, which is no neighbour."""
        self._gpu, self._caller, self.allow_fill = gpu, caller, allow_fill
        self._ordinal = ordinal = gpu.ordinal
        self._built: dict[str, allocators.Allocator] = {}
        before = nvml.usage(gpu.spec)
        self._listed = len(before.processes or ())
        self._kept: list[Any] = []
        self._process = psutil.Process()
        runtime.setDevice(ordinal)
        free, total = runtime.memGetInfo()
        self._attributes = cupy.cuda.Device(ordinal).attributes
        windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
        self._spills = windows and not self._attributes.get("TccDriver")
        self.busy = "it shares the host's memory" if self._attributes.get("Integrated") else before.why_busy(caller)
        context = None if before.free_bytes is None or self._spills else before.free_bytes - free
        self.startup = Startup(total, free, before.reserved_bytes, context, before.used_bytes)
        version = runtime.driverGetVersion()
        self.versions = {"cuda": f"{version // 1000}.{version % 1000 // 10}", "cupy": cupy.__version__}

    def require(self, allocator: str) -> None:
        if reason := allocators.why_missing(allocator, self._attributes):
            raise Skipped(reason)

    def safe_allocators(self) -> list[str]:
        return [name for name in super().safe_allocators() if name != "managed"]

    def alone(self) -> bool:
        # Counted, not compared: in a container the driver may list this process under another id.
        if not self.busy and len(nvml.usage(self._gpu.spec).processes or ()) > self._listed + 1:
            self.busy = "another process has started to use it"
        return not self.busy

    def allocate(self, allocator: str, size: int) -> int:
        source = self._allocator(allocator)
        if allocator != "pinned":
            self.require_room(size)
            if self._spills and size + SPILL_MARGIN > self.free_memory():
                raise OutOfMemory(size)
        try:
            return source.allocate(size)
        except Exception as error:
            if source.refused(error):
                raise OutOfMemory(size) from None
            raise

    def free(self, allocator: str, address: int) -> None:
        self._allocator(allocator).free(address)

    def trim(self, allocator: str) -> None:
        self._allocator(allocator).trim()

    def free_memory(self, allocator: str = "malloc") -> int:
        self._allocator(allocator)
        if allocator == "pinned":  # this process's own figure, as the host's free memory never stands still
            memory = self._process.memory_info()
            return HOST_BYTES - getattr(memory, "shared", memory.rss)
        if allocator == "async":
            runtime.deviceSynchronize()
        return runtime.memGetInfo()[0]

    def limit(self, name: Limit) -> int:
        return runtime.deviceGetLimit(LIMITS[name])

    def set_limit(self, name: Limit, size: int) -> None:
        threads = self._attributes["MultiProcessorCount"] * self._attributes["MaxThreadsPerMultiProcessor"]
        with self._taking((size - self.limit(name)) * (threads if name == "stack" else 1)):
            try:
                runtime.deviceSetLimit(LIMITS[name], size)
            except runtime.CUDARuntimeError as error:
                if error.status == allocators.ERROR_OUT_OF_MEMORY:
                    raise
                raise RunError(f"CUDA refused a {name} limit of {size:,} B: {error}") from None

    def launch(self, kernel: Literal["plain", "heap"]) -> None:
        if kernel == "heap":
            self._kept.append(self.heap_kernels)
            return
        self._kept.append(nothing := cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing"))
        nothing((1,), (1,), ())
        runtime.deviceSynchronize()

    @cached_property
    def heap_kernels(self) -> HeapKernels:
        return HeapKernels()

    def heap_allocate(self, count: int, size: int, in_order: bool = False) -> list[int]:
        with self._taking(0):
            return self.heap_kernels.allocate(count, size, self.limit("heap"), in_order)

    def heap_free(self, addresses: list[int]) -> None:
        self.heap_kernels.free(addresses)

    def plan_fft(self, length: int, batch: int, keep: bool = False) -> int:
        try:
            from cupy.cuda import cufft
        except ImportError as error:
            raise Skipped(f"cuFFT is not installed ({error})") from None
        asked = []

        def work_area(size: int) -> Any:
            """Hands cuFFT a real block only for a plan that is kept; others are never run."""
            asked.append(size)
            address = self.allocate("malloc", size if keep else 1) if size else 0
            self._kept.append(address)
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, self._ordinal), 0)

        with cupy.cuda.using_allocator(work_area):
            try:
                self._kept.append(cufft.Plan1d(length, cufft.CUFFT_C2C, batch))
            except cufft.CuFFTError as error:
                raise Skipped(f"cuFFT cannot plan {batch:,} transforms of length {length:,} ({error})") from None
        if not keep:
            self._kept.pop()
            if asked and (address := self._kept.pop()):
                self.free("malloc", address)
        return sum(asked)

    def peer(self, gpu: Target) -> Device:
        if not self.allow_fill and (busy := nvml.usage(gpu.spec).why_busy(self._caller)) not in (None, nvml.DISPLAY):
            raise Skipped(f"{busy}; set allow_fill to true to make a context there anyway")
        return CudaDevice(gpu, self._caller, self.allow_fill)

    def _allocator(self, name: str) -> allocators.Allocator:
        if runtime.getDevice() != self._ordinal:
            runtime.setDevice(self._ordinal)
        if name not in self._built:
            self.require(name)
            self._built[name] = allocators.build(name, self._ordinal)
        return self._built[name]

    @contextmanager
    def _taking(self, size: int) -> Iterator[None]:
        """Guards a call that takes device memory other than by allocating."""
        self.require_room(size)
        if size > 0 and size > self.free_memory():
            raise OutOfMemory(size)
        try:
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            if error.status == allocators.ERROR_OUT_OF_MEMORY:
                raise OutOfMemory(size) from None
            raise
