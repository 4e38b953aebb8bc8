"""The device heap's rules, from the addresses that malloc gives in a kernel."""

from __future__ import annotations

from bisect import bisect_left
from itertools import groupby, pairwise
from typing import Any

from ...model.errors import Skipped
from ...model.heap import HeapRules
from ..base import Device

RUN_BLOCKS = 200  # enough to cross several chunks


def limits(device: Device) -> dict[str, int]:
    """The driver's default, least and step. Only before the first malloc, which freezes the limit."""
    default = device.limit("heap")
    device.set_limit("heap", 1)
    minimum = device.limit("heap")
    device.set_limit("heap", minimum + 1)
    step = device.limit("heap") - minimum
    device.set_limit("heap", default)
    return {"default_bytes": default, "minimum_bytes": minimum, "step_bytes": step}


def first_use(device: Device) -> tuple[int, int]:
    """What loading a module that calls malloc costs, and then what its first malloc costs."""
    start = device.free_memory()
    device.launch("heap")
    loaded = device.free_memory()
    device.heap_free(device.heap_allocate(1, 1, in_order=True))
    return start - loaded, loaded - device.free_memory()


def capacity(device: Device, size: int, most: int) -> int:
    blocks = device.heap_allocate(most, size)
    device.heap_free(blocks)
    return len(blocks)


def _strides(device: Device, count: int, size: int) -> list[int]:
    blocks = device.heap_allocate(count, size, in_order=True)
    device.heap_free(blocks)
    return [after - before for before, after in pairwise(sorted(blocks))] or [0]


def fit_rules(device: Device, fields: dict[str, Any], capacities: dict[int, int]) -> HeapRules:
    """Rules for the heap as it is set now, with their worst miss on the measured capacities."""
    strides = _strides(device, RUN_BLOCKS, 1)
    slot = min(strides)
    slots = 1 + max(len(list(run)) for stride, run in groupby(strides) if stride == slot)
    chunk = min(_strides(device, 4, slot * slots + 1))

    def needs_two_slots(size: int) -> bool:
        return min(_strides(device, 4, size)) > slot

    payload = bisect_left(range(1, slot + 1), True, key=needs_two_slots)
    if not slot or not 2 <= slots < RUN_BLOCKS or chunk < slot * slots:
        raise Skipped("this heap is not made of chunks of equal slots, so the profile cannot describe it")
    rules = HeapRules(
        **fields,
        slot_bytes=slot,
        slots_per_chunk=slots,
        chunk_header_bytes=chunk - slot * slots,
        block_header_bytes=slot - payload,
    )
    limit, smallest = device.limit("heap"), min(capacities)
    missing = rules.capacity(limit, smallest) - capacities[smallest]
    if rules.stride(smallest) == slot and 0 < missing < slots:  # the heap keeps these for itself
        rules = rules.model_copy(update={"reserved_slots": missing})
    misses = [abs(rules.capacity(limit, size) - blocks) / max(blocks, 1) for size, blocks in capacities.items()]
    return rules.model_copy(update={"max_error": round(max(misses), 6)})
