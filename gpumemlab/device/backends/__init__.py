"""What the handle needs from whatever lies beneath it: CUDA, or the simulator."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from ...model.errors import Skipped
from ..allocators import Allocator
from ..devices import DeviceInfo

SHARED_FRACTION = 4  # of a GPU that must not be filled, a measurement takes at most a quarter of what is free


@dataclass(frozen=True)
class Startup:
    """Where memory stood when the context was made. None means that it cannot be told."""

    total_bytes: int
    free_bytes: int
    driver_reserve_bytes: int | None
    context_bytes: int | None
    other_bytes: int | None


class Backend(ABC):
    """One context on one GPU. Its arguments are already checked, and every size is in bytes."""

    startup: Startup
    heap_exists = False  # a kernel has called malloc, which freezes the heap's limit
    busy: str | None = None  # why this GPU must not be filled

    def __init__(self, device: DeviceInfo, allow_fill: bool = False) -> None:
        self.device = device
        self.allow_fill = allow_fill
        self.versions: dict[str, str] = {}
        self.allocators: dict[type[Allocator], Any] = {}  # those with a model: a process has one of each
        self.peers: dict[int, Backend] = {}
        self.ask_caller: Callable[..., Any] = lambda service, *arguments: None  # see `Session.services`

    @abstractmethod
    def require(self, allocator: type[Allocator]) -> None:
        """Raise Skipped unless the allocator can be used. One with a model is then in `allocators`."""

    @abstractmethod
    def free_memory(self, host: bool = False) -> int: ...

    @abstractmethod
    def stream(self, number: int) -> AbstractContextManager[Any]:
        """Return a stream, which is the current one within a `with` block."""

    @abstractmethod
    def limit(self, name: str) -> int: ...

    @abstractmethod
    def set_limit(self, name: str, size: int) -> None: ...

    @abstractmethod
    def launch(self, calls_malloc: bool) -> None: ...

    @abstractmethod
    def heap_allocate(self, count: int, size: int, in_order: bool) -> list[int]:
        """Call malloc in a kernel up to `count` times, until the heap is full, and return the addresses."""

    @abstractmethod
    def heap_free(self, addresses: list[int]) -> None: ...

    @abstractmethod
    def plan_fft(self, length: int, batch: int, keep: bool) -> int: ...

    @abstractmethod
    def open_peer(self, device: DeviceInfo) -> Backend: ...

    def peer(self, device: DeviceInfo) -> Backend:
        """Return the context on any GPU of the machine. A process makes one on each."""
        self.peers[self.device.ordinal] = self
        if device.ordinal not in self.peers:
            self.ask_caller("lock", device)
            peer = self.peers[device.ordinal] = self.open_peer(device)
            peer.peers = self.peers
            peer.ask_caller = self.ask_caller
        return self.peers[device.ordinal]

    def select(self) -> None:  # noqa: B027
        """Make this GPU the current one."""

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all of this context's work."""

    def alone(self) -> bool:
        """Whether nothing else can move free memory just now."""
        return not self.busy

    def require_fill(self) -> None:
        if not self.allow_fill and not self.alone():
            raise Skipped(f"this step would fill the GPU, and {self.busy}; set allow_fill to true to run it anyway")

    def before_taking(self, size: int) -> None:  # noqa: B027
        """Raise Skipped or OutOfMemory if taking this much more could harm someone."""
