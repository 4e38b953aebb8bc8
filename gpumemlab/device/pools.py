"""CuPy's and PyTorch's pools in the caller's own process. Nothing here imports a library or makes a context."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from ..model.errors import InputError
from ..model.pytorch import VARIABLE, Settings
from . import driver


class CupyPool:
    name = "CuPy"
    library = "cupy"

    def __init__(self, cupy: Any) -> None:
        self._pool = cupy.get_default_memory_pool()
        self._cupy = cupy
        self.trim = self._pool.free_all_blocks

    @property
    def fft_plans(self) -> Any:
        return self._cupy.fft.config.get_plan_cache()

    def allocated_bytes(self) -> int:
        return self._pool.used_bytes()

    def reserved_bytes(self) -> int:
        return self._pool.used_bytes() + self._pool.free_bytes()

    def limit_bytes(self) -> int | None:
        return self._pool.get_limit() or None

    def gaps(self) -> list[int]:
        """The cached blocks. CuPy tells only their number and sum, which proves one block of the mean size."""
        count = self._pool.n_free_blocks()
        return [self._pool.free_bytes() // count] if count else []

    def drop_fft_plans(self) -> None:
        if self.fft_plans.get_curr_size():  # clearing collects garbage, which is slow
            self.fft_plans.clear()


class TorchPool:
    name = "PyTorch"
    library = "torch"

    def __init__(self, torch: Any, ordinal: int) -> None:
        self._cuda = torch.cuda
        self._ordinal = ordinal
        self.drop_fft_plans = torch.backends.cuda.cufft_plan_cache[ordinal].clear
        self.trim = torch.cuda.empty_cache

    def allocated_bytes(self) -> int:
        return self._cuda.memory_allocated(self._ordinal)

    def reserved_bytes(self) -> int:
        return self._cuda.memory_reserved(self._ordinal)

    def limit_bytes(self) -> int | None:
        if not hasattr(self._cuda, "get_per_process_memory_fraction"):  # before PyTorch 2.6
            return None
        fraction = self._cuda.get_per_process_memory_fraction(self._ordinal)
        total = self._cuda.get_device_properties(self._ordinal).total_memory
        return int(fraction * total) if fraction < 1 else None

    def segments(self) -> list[dict[str, Any]]:
        if self._cuda.get_allocator_backend() != "native":  # cudaMallocAsync has none to list
            return []
        return [segment for segment in self._cuda.memory_snapshot() if segment["device"] == self._ordinal]

    def gaps(self) -> list[int]:
        """The cached blocks that a large buffer on the current stream can have."""
        stream = self._cuda.current_stream(self._ordinal).cuda_stream
        return [
            block["size"]
            for segment in self.segments()
            if segment["stream"] == stream and segment["segment_type"] == "large" and not is_private(segment)
            for block in segment["blocks"]
            if block["state"] == "inactive"
        ]


def is_private(segment: dict[str, Any]) -> bool:
    """Whether a PyTorch segment belongs to a CUDA graph or a MemPool."""
    return any(segment.get("segment_pool_id", ()))


def started_torch() -> Any:
    """PyTorch, if this process uses it on a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def each_pool(ordinal: int | None) -> Iterator[CupyPool | TorchPool]:
    """The pools on a GPU; none where this process has no context there.

    That GPU is current only during the loop, so use each pool within it.
    """
    if ordinal in driver.active_ordinals():
        with driver.entered(ordinal):
            if cupy := sys.modules.get("cupy"):
                yield CupyPool(cupy)
            # An allocator that replaces PyTorch's own, such as RMM's, raises an error at every question.
            if (torch := started_torch()) and torch.cuda.get_allocator_backend() != "pluggable":
                yield TorchPool(torch, ordinal)


def trim_pools(ordinal: int | None, library: str | None = None) -> None:
    """Give back the cached segments that hold no array: of one library's pool, or of all."""
    for pool in each_pool(ordinal):
        if library in (None, pool.library):
            pool.trim()


def reserved_bytes(ordinal: int | None) -> int:
    return sum(pool.reserved_bytes() for pool in each_pool(ordinal))


def working_ordinal() -> int | None:
    """The GPU on which the pools hold most, or else the current one; None where there is no context."""
    current = driver.current_ordinal()
    return max(driver.active_ordinals(), key=lambda gpu: (reserved_bytes(gpu), gpu == current), default=None)


def torch_settings() -> Settings:
    """This process's allocator settings. A PyTorch that has started no longer reads the environment, so it is asked."""
    torch = started_torch()
    if not torch:
        variable = VARIABLE if VARIABLE in os.environ else "PYTORCH_ALLOC_CONF"
        try:
            return Settings.parse(os.environ.get(variable, ""))
        except InputError as error:
            raise InputError(f"{variable}: {error}") from None
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        return Settings(backend=backend)
    return Settings.parse(torch.cuda.memory._snapshot().get("allocator_settings", {}).get(VARIABLE, ""))
