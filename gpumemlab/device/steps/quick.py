"""Just the parts of a profile that a prediction needs."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ...model.errors import OutOfMemory, Skipped
from ...model.profile import Profile
from ...model.rules import Rules
from ..allocators import modules_for
from ..base import Device
from ..saving import measured_profile
from ..session import Session, holder_of
from ..targets import Target
from . import heap_limit
from .filling import measure_regions
from .holding import steady
from .launch import context_fields, measure_launch
from .rules import measure_rules

HEAP_THREADS, HEAP_BLOCK_BYTES = 8, 3_686_400  # any launch that overflows the default heap would do


def _measure(device: Device, allocator: str, fill: bool) -> dict[str, Any]:
    known: dict[str, Rules] = {}
    rules = measure_rules(device, "malloc", known)
    measure_rules(device, allocator, known)
    fields: dict[str, Any] = {"allocators": known}
    if fill:
        with suppress(Skipped, OutOfMemory):
            fields |= measure_regions(device, rules)[1]
    with suppress(Skipped, OutOfMemory):
        fields["launch"] = steady(device, lambda: measure_launch(device))
    return fields | context_fields(device)


def _profile(session: Session, allocator: str, heap: bool, fill: bool) -> Profile:
    fields = session.fresh(_measure, allocator, fill)
    if heap:
        fields["heap"] = heap_limit.measure_heap(session, HEAP_THREADS, HEAP_BLOCK_BYTES).rules
    return measured_profile(session, fields)


def quick_profile(target: Target, allocator: str, heap: bool) -> Profile:
    processes = 1 + heap_limit.PROCESSES if heap else 1
    if handle := holder_of(target):  # its blocks would distort the regions, which wait for the next time
        handle.restart_clock()
        handle.prepare(processes)
        return _profile(handle, allocator, heap, fill=False)
    with Session(target, processes=processes, preload=[__name__, *modules_for([allocator])]) as session:
        return _profile(session, allocator, heap, fill=True)
