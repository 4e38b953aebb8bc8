"""CuPy's and PyTorch's pools in the caller's own process. Nothing here imports a library or makes a context."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from ...device import driver
from ...device.targets import Target, resolve


class LibraryPool(ABC):
    """One library's pool on one GPU. It may be used only inside `pools_on`."""

    name: str
    library: str  # as in the table of allocators

    @abstractmethod
    def live_bytes(self) -> int: ...

    @abstractmethod
    def held_bytes(self) -> int:
        """Live and cached."""

    @abstractmethod
    def limit_bytes(self) -> int | None:
        """The most that it may hold, where the user has set that."""

    @abstractmethod
    def trim(self) -> None:
        """Give back the segments that hold no live block."""

    @abstractmethod
    def gaps(self) -> list[int]:
        """The sizes of the idle blocks that a new buffer can count on."""

    @abstractmethod
    def layout(self) -> Hashable:
        """Equal at two moments if the pool would serve the same requests alike."""

    @abstractmethod
    def clear_plans(self) -> None:
        """Drop the library's cached FFT plans."""

    def parts(self) -> dict[str, int]:
        """What it holds, for the ledger."""
        live = self.live_bytes()
        return {f"{self.name} live": live, f"{self.name} cached": self.held_bytes() - live}


class CupyPool(LibraryPool):
    name, library = "CuPy", "cupy"

    def __init__(self, cupy: Any) -> None:
        self._pool = cupy.get_default_memory_pool()
        self._plans = cupy.fft.config.get_plan_cache()

    def live_bytes(self) -> int:
        return self._pool.used_bytes()

    def held_bytes(self) -> int:
        return self._pool.used_bytes() + self._pool.free_bytes()

    def limit_bytes(self) -> int | None:
        return self._pool.get_limit() or None

    def trim(self) -> None:
        self._pool.free_all_blocks()

    def gaps(self) -> list[int]:
        """CuPy tells only their number and sum, which proves one block of at least the mean size."""
        count = self._pool.n_free_blocks()
        return [self._pool.free_bytes() // count] if count else []

    def layout(self) -> Hashable:
        return self._pool.used_bytes(), self._pool.free_bytes(), self._pool.n_free_blocks()

    def clear_plans(self) -> None:
        if self._plans.get_curr_size():  # clearing collects garbage, which is slow
            self._plans.clear()

    def parts(self) -> dict[str, int]:
        """Cached plans keep their work areas in the pool. Those that CuPy 14.3 makes through nvmath keep none."""
        parts = super().parts()
        parts["cuFFT plans"] = min(self._plans.get_curr_memsize(), parts["CuPy live"])
        parts["CuPy live"] -= parts["cuFFT plans"]
        return parts


class TorchPool(LibraryPool):
    name, library = "PyTorch", "torch"

    def __init__(self, torch: Any, ordinal: int) -> None:
        self._torch, self._ordinal = torch, ordinal

    def live_bytes(self) -> int:
        return self._torch.cuda.memory_allocated(self._ordinal)

    def held_bytes(self) -> int:
        return self._torch.cuda.memory_reserved(self._ordinal)

    def limit_bytes(self) -> int | None:
        try:
            fraction = self._torch.cuda.get_per_process_memory_fraction(self._ordinal)
        except AttributeError:  # PyTorch before 2.6 does not tell
            return None
        total = self._torch.cuda.get_device_properties(self._ordinal).total_memory
        return int(fraction * total) if fraction < 1 else None

    def trim(self) -> None:
        self._torch.cuda.empty_cache()

    def segments(self) -> list[dict[str, Any]]:
        if self._torch.cuda.get_allocator_backend() != "native":  # cudaMallocAsync has none to list
            return []
        return [segment for segment in self._torch.cuda.memory_snapshot() if segment["device"] == self._ordinal]

    def gaps(self) -> list[int]:
        """A block serves only its own stream, and those of small segments are too small to matter."""
        stream = self._torch.cuda.current_stream(self._ordinal).cuda_stream
        return [
            block["size"]
            for segment in self.segments()
            if segment["stream"] == stream and segment["segment_type"] == "large" and not is_private(segment)
            for block in segment["blocks"]
            if block["state"] == "inactive"
        ]

    def layout(self) -> Hashable:
        shapes = [tuple((block["size"], block["state"]) for block in segment["blocks"]) for segment in self.segments()]
        return self.live_bytes(), tuple(sorted(shapes))

    def clear_plans(self) -> None:
        self._torch.backends.cuda.cufft_plan_cache[self._ordinal].clear()


def is_private(segment: dict[str, Any]) -> bool:
    """Whether a PyTorch segment belongs to a CUDA graph or a MemPool."""
    return any(segment.get("segment_pool_id", ()))


def started_torch() -> Any:
    """PyTorch, if this process uses it on a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


@contextmanager
def pools_on(ordinal: int) -> Iterator[list[LibraryPool]]:
    """The pools on a GPU where this process has a context.

    That context is entered through the driver: leaving CuPy's `with Device(1)` would make one on GPU 0.
    """
    with driver.entered(ordinal):
        pools: list[LibraryPool] = []
        if cupy := sys.modules.get("cupy"):
            pools.append(CupyPool(cupy))
        if torch := started_torch():
            pools.append(TorchPool(torch, ordinal))
        yield pools


def pool_bytes(ordinal: int) -> int:
    with pools_on(ordinal) as pools:
        return sum(pool.held_bytes() for pool in pools)


def working_ordinal() -> int | None:
    """The GPU on which the pools hold most, or else the current one; None where there is no context."""
    current = driver.current_ordinal()
    return max(driver.active_ordinals(), key=lambda ordinal: (pool_bytes(ordinal), ordinal == current), default=None)


def working_gpu(device: object) -> Target:
    """As `resolve`, but `auto` is where this process does its work."""
    ordinal = working_ordinal() if device == "auto" else None
    return resolve(device if ordinal is None else f"cuda:{ordinal}")
