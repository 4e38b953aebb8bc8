"""Readings of free memory that another process cannot falsify."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, TypeVar

from ...model.errors import Disturbed, OutOfMemory
from ...model.trace import Trace
from ..base import Device
from ..session import Session

T = TypeVar("T")
ATTEMPTS, REPEATS = 6, 3
MOVED = "disturbed: free memory kept moving during the measurement, so another process is probably using the GPU"


class Holding:
    """Blocks that are all freed at the end, where free memory must be back at its start.

    Without `checked` it need not be: for steps that look for just such a loss.
    """

    def __init__(self, device: Device, allocator: str = "malloc", checked: bool = True) -> None:
        self.device, self.allocator, self._checked = device, allocator, checked
        self._blocks: dict[int, None] = {}  # a set of addresses that keeps their order
        self.start = device.free_memory(allocator)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        self.clear()
        if self._checked and not error and self.used:
            raise Disturbed(MOVED)

    @property
    def used(self) -> int:
        return self.start - self.device.free_memory(self.allocator)

    def take(self, size: int) -> int:
        address = self.device.allocate(self.allocator, size)
        self._blocks[address] = None
        return address

    def try_take(self, size: int) -> int | None:
        try:
            return self.take(size)
        except OutOfMemory:
            return None

    def refuses(self, size: int) -> bool:
        address = self.try_take(size)
        if address is not None:
            self.give(address)
        return address is None

    def give(self, address: int) -> None:
        del self._blocks[address]
        self.device.free(self.allocator, address)

    def clear(self) -> None:
        while self._blocks:
            self.device.free(self.allocator, self._blocks.popitem()[0])
        self.device.trim(self.allocator)

    def play(self, trace: Trace) -> tuple[list[int], list[int]]:
        """Each block's address, and the memory in use after each event."""
        addresses, used = [], []
        for allocates, block in trace.events():
            if allocates:
                addresses.append(self.take(trace.sizes[block]))
            else:
                self.give(addresses[block])
            used.append(self.used)
        return addresses, used


def steady(gpu: Device | Session, measure: Callable[[], T], key: Callable[[T], Any] = lambda value: value) -> T:
    """An undisturbed answer. Beside another process it must come three times in a row."""
    answers: list[Any] = []
    for _ in range(ATTEMPTS):
        try:
            value = measure()
        except Disturbed:
            answers.clear()
            continue
        answers.append(key(value))
        repeated = answers[-REPEATS:].count(answers[-1]) == REPEATS
        if gpu.alone() or repeated:
            return value
    raise Disturbed(MOVED)
