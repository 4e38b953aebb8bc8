"""The profile that a prediction uses."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from typing import Any

from ..model.errors import InputError, OutOfMemory, Skipped
from ..model.profile import Profile
from ..model.rules import Rules
from ..results.profiles import keep_profile, stored_profile
from .allocators import allocator_name
from .devices import DeviceInfo, resolve
from .handle import GPU
from .probes.heap import measure_heap
from .probes.largest import measure_regions
from .probes.launch import context_fields, measure_launch
from .probes.rules import measure_rules
from .saving import measured_profile
from .sharing import retry_if_disturbed, why_shared
from .workers import Session, open_session

HEAP_THREADS, HEAP_BLOCK_BYTES = 8, 3_686_400  # any launch that overflows the default heap would do


def profile(device: object = "auto", allocator: str = "malloc", heap: bool = False) -> Profile:
    """Return a simulated or a stored profile. What that lacks is measured first, and stored."""
    gpu = resolve(device)
    allocator = allocator_name(allocator)
    try:
        found = gpu.profile or _stored_or_measured(gpu, allocator, heap)
        found.rules(allocator)
        if heap:
            found.heap_rules()
    except Skipped as reason:
        raise InputError(f"cannot predict: {reason}") from None
    return found


def _stored_or_measured(gpu: DeviceInfo, allocator: str, heap: bool) -> Profile:
    stored = stored_profile(gpu.uuid, gpu.driver)
    lacks_heap = heap and not (stored and stored.heap)
    if stored and stored.launch and allocator in stored.allocators and not lacks_heap:
        was_filled = stored.withheld_bytes is not None
        if was_filled or why_shared(gpu):  # a GPU that was too busy to be filled is measured again once it is not
            return stored
    handle = open_session(gpu)
    with nullcontext(handle) if handle else Session(gpu, allocators=[allocator]) as session:
        session.restart_clock()
        fill = not handle  # beside a handle the largest block is smaller, so it waits for the next time
        fields = session.run(_measure, allocator, fill)
        if lacks_heap:
            fields["heap"] = measure_heap(session, HEAP_THREADS, HEAP_BLOCK_BYTES).rules
        return keep_profile(measured_profile(session, fields))


def _measure(gpu: GPU, allocator: str, fill: bool) -> dict[str, Any]:
    """Measure just the parts of a profile that a prediction needs."""
    known: dict[str, Rules] = {}
    malloc = measure_rules(gpu, "malloc", known)
    measure_rules(gpu, allocator, known)
    fields: dict[str, Any] = {"allocators": known}
    with suppress(Skipped, OutOfMemory):
        if fill:
            fields |= measure_regions(gpu, malloc.page_bytes)[1]
    with suppress(Skipped, OutOfMemory):
        fields["launch"] = retry_if_disturbed(gpu, measure_launch, gpu)
    return fields | context_fields(gpu)
