"""A real GPU, through CuPy. Only worker processes import this."""

from __future__ import annotations

import os
import platform
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Literal

import cupy
from cupy.cuda import runtime

from ..model.errors import OutOfMemory, RunError, Skipped
from ..model.sizes import MiB
from . import nvml, sharing
from .allocators import ALLOCATORS
from .base import HEAP_FROZEN, Device, Limit, Startup
from .calls import ERROR_OUT_OF_MEMORY, Calls
from .heap_kernels import HeapKernels
from .targets import Target

LIMITS = {"stack": runtime.cudaLimitStackSize, "heap": runtime.cudaLimitMallocHeapSize}
SPILL_MARGIN = 2 * MiB  # a request is rounded up to a page, which must not be the first one in host memory
WATCH_SECONDS = 0.5  # how often a run of allocations looks for a new neighbour
nvml.driver_version()  # starts NVML while the worker waits for its turn


class CudaDevice(Device):
    def __init__(self, gpu: Target, ours: dict[str, sharing.Ours], allow_fill: bool = False) -> None:
        """`ours` has, for each GPU of the machine, the processes that are no neighbours there."""
        self._gpu, self._ours, self.allow_fill = gpu, ours, allow_fill
        self._opened: dict[str, Calls] = {}
        self._heap_made = False
        self._fft_plans: list[Any] = []
        before = nvml.usage(gpu.spec)
        self._watched = time.monotonic()
        runtime.setDevice(gpu.ordinal)
        free, total = runtime.memGetInfo()
        self._attributes = cupy.cuda.Device(gpu.ordinal).attributes
        windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
        self._spills = windows and not self._attributes.get("TccDriver")
        self.busy = sharing.INTEGRATED if self._attributes.get("Integrated") else ours[gpu.spec].why_shared(before)
        self.startup = self._startup(before, free, total)
        version = runtime.driverGetVersion()
        self.versions = {"cuda": f"{version // 1000}.{version % 1000 // 10}", "cupy": cupy.__version__}

    def _startup(self, before: nvml.Usage, free: int, total: int) -> Startup:
        if before.free_bytes is None or before.used_bytes is None or self._spills:
            return Startup(total, free, before.reserved_bytes, None, before.used_bytes)
        # The driver was started before that reading. On an idle GPU, what it took is part of the context's price.
        idle = before.processes == {} and before.used_bytes <= sharing.UNOWNED_BYTES
        others = 0 if idle else before.used_bytes
        context = before.free_bytes + before.used_bytes - others - free
        return Startup(total, free, before.reserved_bytes, context, others)

    def require(self, allocator: str) -> None:
        wanted = ALLOCATORS[allocator]
        if wanted.attribute and not self._attributes.get(wanted.attribute):
            raise Skipped(f"this GPU or driver has no {allocator} allocator")
        if not find_spec(wanted.module):
            raise Skipped(f"{allocator} needs {wanted.module}, which is not installed")
        for other in self._opened:
            if not wanted.shares_process_with(ALLOCATORS[other]):
                raise Skipped(f"{allocator} needs a process in which {other} has not been used")

    def alone(self) -> bool:
        ours = self._ours[self._gpu.spec].with_worker(os.getpid())
        if not self.busy and ours.strangers(nvml.usage(self._gpu.spec)):
            self.busy = "another process has started to use it"
        self._watched = time.monotonic()
        return not self.busy

    def require_room(self, size: int) -> None:
        if time.monotonic() > self._watched + WATCH_SECONDS:
            self.alone()
        super().require_room(size)

    def allocate(self, allocator: str, size: int) -> int:
        calls = self._calls(allocator)
        if not ALLOCATORS[allocator].host:
            self.require_room(size)
            if self._spills and size + SPILL_MARGIN > self.free_memory():
                raise OutOfMemory(size)
        try:
            return calls.allocate(size)
        except Exception as error:
            if calls.refused(error):
                raise OutOfMemory(size) from None
            raise

    def free(self, allocator: str, address: int) -> None:
        self._calls(allocator).free(address)

    def trim(self, allocator: str) -> None:
        self._calls(allocator).trim()

    def free_memory(self, allocator: str = "malloc") -> int:
        return self._calls(allocator).free_memory()

    def limit(self, name: Limit) -> int:
        self._select()
        return runtime.deviceGetLimit(LIMITS[name])

    def set_limit(self, name: Limit, size: int) -> None:
        if name == "stack":
            threads = self._attributes["MultiProcessorCount"] * self._attributes["MaxThreadsPerMultiProcessor"]
            cost = (size - self.limit("stack")) * threads
        elif self._heap_made:
            raise RunError(HEAP_FROZEN)
        else:
            cost = size
        with self._taking(cost):
            try:
                runtime.deviceSetLimit(LIMITS[name], size)
            except runtime.CUDARuntimeError as error:
                if error.status == ERROR_OUT_OF_MEMORY:
                    raise
                raise RunError(f"CUDA refused a {name} limit of {size:,} B: {error}") from None

    def launch(self, kernel: Literal["plain", "heap"]) -> None:
        self._select()
        if kernel == "heap":
            self.heap_kernels.launch_empty()
        else:
            self._empty_kernel((1,), (1,), ())
            runtime.deviceSynchronize()

    @cached_property
    def _empty_kernel(self) -> Any:
        return cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")

    @cached_property
    def heap_kernels(self) -> HeapKernels:
        return HeapKernels()

    def heap_allocate(self, count: int, size: int, in_order: bool = False) -> list[int]:
        limit = self.limit("heap")
        with self._taking(0 if self._heap_made else limit):
            kernels = self.heap_kernels
            self._heap_made = True
            return kernels.allocate(count, size, limit, in_order)

    def heap_free(self, addresses: list[int]) -> None:
        self._select()
        self.heap_kernels.free(addresses)

    def plan_fft(self, length: int, batch: int, keep: bool = False) -> int:
        try:
            from cupy.cuda import cufft
        except ImportError as error:
            raise Skipped(f"cuFFT is not installed ({error})") from None
        work_bytes, blocks = 0, []

        def work_area(size: int) -> Any:
            """Hands cuFFT a whole block only for a plan that is kept; others are never run."""
            nonlocal work_bytes
            work_bytes += size
            address = 0
            if size:
                address = self.allocate("malloc", size if keep else 1)
                blocks.append(address)
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, self._gpu.ordinal), 0)

        # CuPy 14.3 deprecates Plan1d for nvmath, which older ones lack. It still asks the allocator for its work area.
        self._select()
        with cupy.cuda.using_allocator(work_area), warnings.catch_warnings(action="ignore"):
            try:
                plan = cufft.Plan1d(length, cufft.CUFFT_C2C, batch)
            except cufft.CuFFTError as error:
                raise Skipped(f"cuFFT cannot plan {batch:,} transforms of length {length:,} ({error})") from None
        if keep:
            self._fft_plans.append(plan)
        else:
            for address in blocks:
                self.free("malloc", address)
        return work_bytes

    def peer(self, gpu: Target) -> Device:
        reason = self._ours[gpu.spec].why_shared(nvml.usage(gpu.spec))
        if reason and reason != sharing.DISPLAY and not self.allow_fill:
            raise Skipped(f"{reason}; set allow_fill to true to make a context there anyway")
        return CudaDevice(gpu, self._ours, self.allow_fill)

    def _select(self) -> None:
        """A peer may have made another GPU the current one."""
        if runtime.getDevice() != self._gpu.ordinal:
            runtime.setDevice(self._gpu.ordinal)

    def _calls(self, name: str) -> Calls:
        self._select()
        if name not in self._opened:
            self.require(name)
            os.environ.update(ALLOCATORS[name].environment)
            self._opened[name] = ALLOCATORS[name].open()
        return self._opened[name]

    @contextmanager
    def _taking(self, size: int) -> Iterator[None]:
        """Guards a call that takes device memory other than by allocating."""
        self._select()
        self.require_room(size)
        if size > 0 and size > self.free_memory():
            raise OutOfMemory(size)
        try:
            yield
        except (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError) as error:
            if error.status == ERROR_OUT_OF_MEMORY:
                raise OutOfMemory(size) from None
            raise
