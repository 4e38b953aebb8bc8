"""What an experiment may do to a GPU."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ..model.errors import Skipped
from .targets import Target

Limit = Literal["heap", "stack"]
HEAP_FROZEN = "the heap limit cannot change after a kernel has called malloc: set it first"
SHARED_FRACTION = 4  # of a GPU that must not be filled, a measurement takes at most a quarter of what is free


@dataclass(frozen=True)
class Startup:
    """Where memory stood when the context was made. None: cannot be told."""

    total_bytes: int
    free_bytes: int
    driver_reserve_bytes: int | None
    context_bytes: int | None
    other_bytes: int | None


class Device(ABC):
    """One context on one GPU. Addresses are integers, and every size is in bytes."""

    startup: Startup
    versions: dict[str, str]
    busy: str | None = None  # why this GPU's memory is not ours alone
    allow_fill = False
    progress: Callable[[float, str], None] = staticmethod(lambda share, text: None)

    @abstractmethod
    def require(self, allocator: str) -> None:
        """Raise Skipped unless the allocator is there."""

    @abstractmethod
    def allocate(self, allocator: str, size: int) -> int:
        """Raises OutOfMemory on a refusal."""

    @abstractmethod
    def free(self, allocator: str, address: int) -> None: ...

    @abstractmethod
    def trim(self, allocator: str) -> None:
        """Make a pool give back what it has cached."""

    @abstractmethod
    def free_memory(self, allocator: str = "malloc") -> int:
        """What is free of the memory that the allocator draws on: the host's or the GPU's."""

    @abstractmethod
    def limit(self, name: Limit) -> int: ...

    @abstractmethod
    def set_limit(self, name: Limit, size: int) -> None:
        """The heap's is frozen by the first `heap_allocate`."""

    @abstractmethod
    def launch(self, kernel: Literal["plain", "heap"]) -> None:
        """Run an empty kernel, from a module without or with a call to malloc."""

    @abstractmethod
    def heap_allocate(self, count: int, size: int, in_order: bool = False) -> list[int]:
        """Call malloc in a kernel up to `count` times, until the heap is full; returns the blocks it gave."""

    @abstractmethod
    def heap_free(self, addresses: list[int]) -> None: ...

    @abstractmethod
    def plan_fft(self, length: int, batch: int, keep: bool = False) -> int:
        """The work area of a complex64 FFT plan; with `keep` it stays allocated."""

    @abstractmethod
    def peer(self, gpu: Target) -> Device:
        """Another GPU of the same machine."""

    def alone(self) -> bool:
        """Whether nothing else can move free memory just now."""
        return not self.busy

    def require_fill(self) -> None:
        if not self.allow_fill and not self.alone():
            raise Skipped(f"this step would fill the GPU, and {self.busy}; set allow_fill to true to run it anyway")

    def require_room(self, size: int) -> None:
        """Raise Skipped if taking this much more would crowd a GPU that must not be filled."""
        start = self.startup.free_bytes
        if self.busy and self.free_memory() - size < start - start // SHARED_FRACTION:
            self.require_fill()


def free_at_start(device: Device) -> int:
    """What a new process finds free."""
    return device.startup.free_bytes
