"""`cost`: from what the user gave and asked to the question that `Cost` answers."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import Any

from ...device.allocators import ALLOCATORS, allocator_name
from ...model.errors import InputError
from ...model.settings import Settings
from ...model.sizes import parse_size
from ...model.trace import Trace
from .answer import Cost
from .card import any_gpu, follows_settings, on_device
from .refusals import is_impossible
from .sources import open_source


def cost(
    trace: Any,
    allocator: str | None = None,
    device: object = None,
    *,
    settings: str | None = None,
    capacity: object = None,
) -> Cost:
    """The least memory in which a trace runs, what it costs at its peak, and the lines that hold it.

    `trace` is a path (a PyTorch snapshot, a CSV or RMM's log), a snapshot, a recording, a Trace, a DataFrame or a list.
    `allocator` takes the place of those that made it. `settings` is the text of PYTORCH_CUDA_ALLOC_CONF, by default a
    snapshot's own. `capacity` is the memory that the trace may have, after the context.
    """
    named = allocator_name(allocator) if allocator else None
    chosen = None if settings is None else Settings.parse(settings)
    room = None if capacity is None else parse_size(capacity)
    source = open_source(trace)

    events = _without_allocators(source.trace) if named else source.trace
    events = replace(events, refused=[refusal for refusal in events.refused if not is_impossible(refusal)])
    unnamed = named or source.allocator
    names = _allocators_in(events, unnamed)
    if settings and not any(map(follows_settings, names)):
        raise InputError(f"settings are PyTorch's, and this trace uses {names[0]}: name the allocator torch as well")

    asked_about_room = capacity is not None or device is not None
    if device is None:
        device = events.device
    gpu_matters = device is not None or not (source.snapshot and follows_settings(unnamed))
    card = on_device(device, names, named) if gpu_matters else any_gpu()
    if room is not None:
        regions = [room]
    elif card.named and not all(map(_takes_host_memory, names)):
        regions = card.profile.regions()
    else:
        regions = None

    as_recorded = False
    if source.snapshot and unnamed == source.allocator:
        own = source.snapshot.settings
        chosen = own if settings is None else own.changed_to(settings)
        as_recorded = chosen == own and not asked_about_room
    return Cost(source, events, names, unnamed, card, chosen, regions, as_recorded, asked_about_room, room is not None)


def _takes_host_memory(name: str) -> bool:
    return name in ALLOCATORS and ALLOCATORS[name].host


def _without_allocators(trace: Trace) -> Trace:
    refused = [replace(refusal, allocator="") for refusal in trace.refused]
    return replace(trace, allocators=[""] * len(trace.ids), refused=refused)


def _allocators_in(trace: Trace, unnamed: str) -> list[str]:
    """The one with most blocks first."""
    counts = Counter(trace.allocators) + Counter(refusal.allocator for refusal in trace.refused)
    return list(dict.fromkeys(name or unnamed for name, _ in counts.most_common())) or [unnamed]
