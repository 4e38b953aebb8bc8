"""The handle's steps, as its worker runs them."""

from __future__ import annotations

from ..model.rules import Rules
from ..model.sizes import MiB
from .base import Device, Limit
from .steps.filling import take_largest
from .steps.holding import Holding, steady
from .steps.rules import measure_rules
from .targets import Target

USUAL_RULES = Rules(granule_bytes=512, page_bytes=2 * MiB)  # only where a search looks first; any rules end exact
_peers: dict[int, Device] = {}  # the other GPUs that this worker has opened


def total_bytes(device: Device) -> int:
    return device.startup.total_bytes


def allocate(device: Device, allocator: str, size: int) -> int:
    return device.allocate(allocator, size)


def free(device: Device, blocks: list[tuple[str, int]], heap_blocks: list[int]) -> None:
    for allocator, address in blocks:
        device.free(allocator, address)
    if heap_blocks:
        device.heap_free(heap_blocks)


def free_memory(device: Device, allocator: str) -> int:
    device.require(allocator)
    return device.free_memory(allocator)


def free_memory_on(device: Device, gpu: Target, allocator: str) -> int:
    if gpu.ordinal not in _peers:
        _peers[gpu.ordinal] = device.peer(gpu)
    return free_memory(_peers[gpu.ordinal], allocator)


def trim(device: Device, allocators: set[str]) -> None:
    for allocator in allocators:
        device.trim(allocator)


def require_fill(device: Device) -> None:
    device.require_fill()


def limit(device: Device, name: Limit) -> int:
    return device.limit(name)


def set_limit(device: Device, name: Limit, size: int) -> int:
    device.set_limit(name, size)
    return device.limit(name)


def launch(device: Device) -> None:
    device.launch("plain")


def malloc(device: Device, threads: int, size: int) -> list[int]:
    return device.heap_allocate(threads, size)


def largest_block(device: Device, allocator: str) -> int:
    def measure() -> int:
        with Holding(device, allocator) as held:
            return take_largest(held, USUAL_RULES).size

    device.require_fill()
    return steady(device, measure)


def rules(device: Device, allocator: str) -> Rules:
    return measure_rules(device, allocator, {})
