"""One GPU's trace under an allocator, settings and a budget: what it reserves, and the minimum in which it runs."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from functools import cached_property

import numpy

from ...device.allocators import allocator_name
from ...device.devices import resolve
from ...device.profiles import overhead, profile
from ...model.errors import InputError
from ...model.layout import Array, Layout, layout_of
from ...model.pytorch import Settings, with_pytorch
from ...model.replay import HOST_ALLOCATOR, Replay, minimum_memory, replay
from ...model.sizes import parse_size
from ..cause import is_impossible
from .account import Account
from .sources import Source
from .waste import Waste

# For what a profile lacks, and for a snapshot, whose rules are PyTorch's own on any GPU.
REFERENCE = "sim:h100"
VIRTUAL = "virtual"  # cuMemCreate, whose sizes are whole pages on any GPU


class Prediction:
    """Each figure is worked out when it is first asked for: the peak and its lines need no search."""

    def __init__(
        self,
        source: Source,
        allocator: str | None = None,
        device: object = None,
        settings: str | None = None,
        capacity: int | str | None = None,
        gpu_memory: int | str | None = None,
    ) -> None:
        if gpu_memory is not None and capacity is not None:
            raise InputError("give either gpu_memory, the GPU's total, or capacity, the memory for the pool alone")
        self.source = source
        self.snapshot = snapshot = source.snapshot
        self.failures = source.trace.failures
        self.has_capacity = capacity is not None
        self.has_budget = self.has_capacity or gpu_memory is not None or device is not None

        demands = [failure for failure in self.failures if not is_impossible(failure.size)]
        self.trace = replace(source.trace, failures=demands)
        self.unnamed = "torch" if snapshot else "malloc"  # the allocator of the blocks that name none
        if allocator:
            self.unnamed = allocator_name(allocator)
            self.trace.allocators = [""] * len(self.trace.sizes)
            self.trace.failures = [replace(failure, allocator="") for failure in demands]
        names = self.trace.allocators + [failure.allocator for failure in self.trace.failures]
        counts = Counter(name or self.unnamed for name in names)
        self.allocators = [name for name, _ in counts.most_common()] or [self.unnamed]  # the busiest first
        self.allocator = self.allocators[0]

        self.is_pytorch = any(name.startswith("torch") for name in self.allocators)
        if settings and not self.is_pytorch:
            raise InputError(
                f"settings are PyTorch's, and {source.name} uses {self.allocator}: name the allocator torch"
            )
        recorded_settings = snapshot.settings if snapshot and self.unnamed == "torch" else None
        own_settings = recorded_settings or Settings()
        self.pytorch_settings = own_settings if settings is None else own_settings.changed_to(settings)
        self.as_recorded = self.pytorch_settings == recorded_settings and not self.has_budget
        self.origin = "recorded" if self.as_recorded else "predicted"

        device = device or self.trace.device
        self.needs_device = bool(device) or not (snapshot and self.is_pytorch)
        self._take_rules((device or "auto") if self.needs_device else REFERENCE, is_named=bool(allocator))
        self.measured = Account(source.trace.account)
        self.overhead = overhead(self.profile, bool(snapshot) or self.is_pytorch, self.measured.outside_bytes)

        self.regions: list[int] = []  # the memory that the trace may have, where that is limited
        if capacity is not None:
            self.regions = [parse_size(capacity)]
        elif gpu_memory is not None:
            self.regions = [self.overhead.available(gpu_memory)]
        elif self.needs_device and self.allocators != [HOST_ALLOCATOR]:
            regions = self.profile.regions()
            self.regions = regions if len(regions) > 1 else [self.overhead.available(None)]
        self.gpu_memory = None if gpu_memory is None else parse_size(gpu_memory)
        self.overhead_bytes = 0 if self.has_capacity else self.overhead.total_bytes
        self.room_bytes = sum(self.regions) if self.regions else None
        self.context_bytes = self.profile.total_bytes - sum(self.profile.regions())

    def _take_rules(self, device: object, is_named: bool) -> None:
        """The rules of an allocator that the user named are measured or are an error, never assumed."""
        target = resolve(device)
        self.profile = profile(target, self.unnamed if is_named and not self.is_pytorch else "malloc")
        for name in self.allocators:
            if not target.simulated and name in target.safe_allocators():
                self.profile = profile(target, name)
        self.gpu = self.profile.name if self.needs_device else "a PyTorch snapshot"
        self.simulated = self.needs_device and target.simulated
        self.assumptions = target.notes()

        self.allocator_rules = with_pytorch(profile(REFERENCE).allocators) | self.profile.allocators
        for name in self.allocators:
            self.allocator_rules.setdefault(name, self.allocator_rules["malloc"])
            if name not in (*self.profile.allocators, VIRTUAL) and self.needs_device:
                self.assumptions.append(
                    f"The profile of {self.gpu} has no figures for {name}, "
                    "so the replay takes an H100's, or failing that those of malloc."
                )
        self.rules_of = with_pytorch(self.allocator_rules, self.pytorch_settings)
        self.rules = self.rules_of[self.allocator]

    @cached_property
    def played(self) -> Replay:
        if self.snapshot and self.as_recorded:
            return self.snapshot.recorded
        return replay(self.trace, self.rules_of, self.unnamed, self.regions)

    @cached_property
    def used(self) -> Array:
        """What the allocator has reserved after each event."""
        return numpy.asarray(self.played.used)

    @cached_property
    def least_bytes(self) -> int:
        """The minimum memory in which the trace runs, with the allocations that failed when it was recorded."""
        if any(self.rules_of[name].caches for name in self.allocators):
            return minimum_memory(self.trace, self.rules_of, self.unnamed)
        return self.played.peak_bytes  # nothing is given back under pressure

    @property
    def peak_bytes(self) -> int:
        return int(self.used.max(initial=0))

    @property
    def requested(self) -> Array:
        return self.source.requested

    @property
    def requested_peak_bytes(self) -> int:
        return self.source.peak_bytes

    @property
    def peak_event(self) -> int:
        """A cache stays at its peak for long, and the fullest such moment explains it best."""
        requested_at_peak = numpy.where(self.used == self.peak_bytes, self.requested, -1)
        return int(requested_at_peak.argmax()) if self.trace else 0

    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.trace, self.played)

    def waste_after(self, event: int) -> Waste:
        return Waste(self.source, self.played, self.layout, event, self.rules)

    @cached_property
    def waste(self) -> Waste:
        return self.waste_after(self.peak_event)

    @property
    def recorded_peak_bytes(self) -> int | None:
        return self.snapshot.recorded.peak_bytes if self.snapshot else None

    @cached_property
    def replayed_peak_bytes(self) -> int | None:
        """For a snapshot, the replay's peak under the conditions of the recording."""
        return self.snapshot.replayed(self.allocator_rules).peak_bytes if self.snapshot else None

    @property
    def replay_error(self) -> float | None:
        """How far that is from the recorded peak, as a share of it."""
        if not self.recorded_peak_bytes:
            return None
        return (self.replayed_peak_bytes or 0) / self.recorded_peak_bytes - 1
