"""A real GPU, through CuPy. Only worker processes import this."""

from __future__ import annotations

import os
import platform
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from time import monotonic, sleep
from typing import Any

import cupy
import psutil
from cupy.cuda import runtime

from ...model.errors import OutOfMemory, Skipped
from ...model.sizes import MiB
from .. import nvml
from ..allocators import Allocator, is_failed_allocation
from ..devices import DeviceInfo
from ..sharing import DISPLAY, INTEGRATED, UNOWNED_BYTES, OwnProcesses
from . import SHARED_FRACTION, Backend, Startup, heap_kernels

LIMITS = {"stack": runtime.cudaLimitStackSize, "heap": runtime.cudaLimitMallocHeapSize}
MAX_ROUNDING = 32 * MiB  # the largest page that a small request may take
SPILL_MARGIN = 2 * MiB  # a request is rounded up to a page, which must not be the first one in host memory
WATCH_SECONDS = 0.5  # how often a run of allocations looks for a new process on the GPU
# A context that is made just after a process freed much memory is a page or two short for its whole life, although NVML
# already shows an empty GPU. On an H200, half of this pause was enough.
PAUSE_SECONDS = 0.2


class Cuda(Backend):
    _headroom = 0  # what may be taken before free memory is read again, which is slow on a shared GPU

    def __init__(self, device: DeviceInfo, allow_fill: bool, own: OwnProcesses) -> None:
        super().__init__(device, allow_fill)
        self._own = own
        self._streams: dict[int, Any] = defaultdict(lambda: cupy.cuda.Stream(non_blocking=True))
        self._fft_plans: list[Any] = []
        sleep(PAUSE_SECONDS)
        before = nvml.usage(device.spec)
        self._next_watch = monotonic() + WATCH_SECONDS
        self.select()
        free, total = runtime.memGetInfo()
        self._attributes = cupy.cuda.Device(device.ordinal).attributes
        on_windows = platform.system() == "Windows" or "microsoft" in platform.release().lower()
        self._spills = on_windows and not self._attributes.get("TccDriver")  # into host memory, instead of failing
        self.busy = INTEGRATED if self._attributes.get("Integrated") else own.why_shared(device, before)
        own.add(os.getpid(), device)
        context = None if before.free_bytes is None or self._spills else before.free_bytes - free
        others = before.used_bytes
        if context and others and not before.processes and others <= UNOWNED_BYTES:
            context += others  # the driver's own, which is part of a first context's cost
            others = 0
        self.startup = Startup(total, free, before.reserved_bytes, context, others)
        version = runtime.driverGetVersion()
        self.versions = {"cuda": f"{version // 1000}.{version % 1000 // 10}", "cupy": cupy.__version__}

    def select(self) -> None:
        runtime.setDevice(self.device.ordinal)

    def synchronize(self) -> None:
        runtime.deviceSynchronize()

    def require(self, allocator: type[Allocator]) -> None:
        if allocator in self.allocators:
            return
        if allocator.attribute and not self._attributes.get(allocator.attribute):
            raise Skipped(f"this GPU or driver has no {allocator.name} allocator")
        for variable, value in allocator.environment.items():
            if os.environ.setdefault(variable, value) != value:
                raise Skipped(f"{allocator.name} needs a handle of its own, as this one has {os.environ[variable]}")
        try:
            import_module(allocator.module)
        except Exception as error:  # a library that is installed may still lack what it was built for
            raise Skipped(f"{allocator.name} needs {allocator.module}, which cannot be imported ({error})") from None
        if allocator.has_model:
            self.allocators[allocator] = allocator()

    def alone(self) -> bool:
        if not self.busy and self._own.strangers(self.device, nvml.usage(self.device.spec)):
            self.busy = "another process has started to use it"
        self._next_watch = monotonic() + WATCH_SECONDS
        self._headroom = 0
        return not self.busy

    def before_taking(self, size: int) -> None:
        if monotonic() > self._next_watch:
            self.alone()  # which sets `busy` if another process has come
        if self.busy and not self.allow_fill:
            self._headroom -= size + MAX_ROUNDING
            if self._headroom < 0:
                start = self.startup.free_bytes
                used = start - self.free_memory()
                left = start // SHARED_FRACTION - used - size
                self._headroom = left - MAX_ROUNDING
                if left < 0:
                    self.require_fill()
        if self._spills and size + SPILL_MARGIN > self.free_memory():
            raise OutOfMemory(size)

    def free_memory(self, host: bool = False) -> int:
        if host:  # from this process's own figure, as the host's free memory never stands still
            own = psutil.Process().memory_info()
            return psutil.virtual_memory().total - getattr(own, "shared", own.rss)
        return runtime.memGetInfo()[0]

    def stream(self, number: int) -> Any:
        return self._streams[number] if number else cupy.cuda.Stream.null

    def limit(self, name: str) -> int:
        return runtime.deviceGetLimit(LIMITS[name])

    def set_limit(self, name: str, size: int) -> None:
        threads = self._attributes["MultiProcessorCount"] * self._attributes["MaxThreadsPerMultiProcessor"]
        with self._taking(size if name == "heap" else (size - self.limit(name)) * threads):
            runtime.deviceSetLimit(LIMITS[name], size)

    def launch(self, calls_malloc: bool) -> None:
        if calls_malloc:
            heap_kernels.launch("nothing")
        else:
            cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing")((1,), (1,), ())
            self.synchronize()

    def heap_allocate(self, count: int, size: int, in_order: bool) -> list[int]:
        limit = self.limit("heap")
        with self._taking(0 if self.heap_exists else limit):
            return heap_kernels.allocate(count, size, limit, in_order)

    def heap_free(self, addresses: list[int]) -> None:
        heap_kernels.free(addresses)

    def plan_fft(self, length: int, batch: int, keep: bool) -> int:
        sizes = []

        def workspace(size: int) -> Any:
            """Give cuFFT the whole block only for a plan that is kept; the others are never run."""
            sizes.append(size)
            taken = size if keep else min(size, 1)
            with self._taking(taken):
                return cupy.cuda.MemoryPointer(cupy.cuda.Memory(taken), 0)

        # CuPy 14.3 deprecates Plan1d for nvmath, which older ones lack. It still asks the allocator for its workspace.
        with cupy.cuda.using_allocator(workspace), warnings.catch_warnings(action="ignore"):
            try:
                cufft = import_module("cupy.cuda.cufft")
                plan = cufft.Plan1d(length, cufft.CUFFT_C2C, batch)
            except (ImportError, RuntimeError) as error:
                raise Skipped(f"cuFFT cannot plan {batch:,} transforms of length {length:,} ({error})") from None
        if keep:
            self._fft_plans.append(plan)
        return sum(sizes)

    def open_peer(self, device: DeviceInfo) -> Backend:
        reason = self._own.why_shared(device, nvml.usage(device.spec))
        if reason and reason != DISPLAY and not self.allow_fill:
            raise Skipped(f"{reason}; set allow_fill to true to make a context there anyway")
        return Cuda(device, self.allow_fill, self._own)

    @contextmanager
    def _taking(self, size: int) -> Iterator[None]:
        """Guard a call that takes GPU memory other than through an allocator."""
        self.before_taking(size)
        if size > self.free_memory():
            raise OutOfMemory(size)
        try:
            yield
        except Exception as error:
            if is_failed_allocation(error):
                raise OutOfMemory(size) from None
            raise
