"""Which runs were on the same GPU."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..device.targets import SIMULATED
from ..model.profile import Profile
from ..results.keys import grouped, short_digest
from ..results.results import Record, flatten

DETAILS = "{short}", "driver {driver}", "{short}, driver {driver}", "{device}, {key}"  # the shortest first


@dataclass(eq=False)
class Gpu:
    """One card under one driver, or one simulated profile."""

    key: str
    records: list[Record]  # newest first
    name: str  # with a detail, where another GPU of its origin has the same

    @property
    def model(self) -> str:
        return self.records[0].provenance.gpu

    @property
    def simulated(self) -> bool:
        return self.records[0].simulated

    @property
    def origin(self) -> str:
        return self.records[0].origin

    @cached_property
    def profile(self) -> Profile | None:
        parts = [record.profile for record in self.records if record.profile and record.has_findings]
        return Profile.merged(parts) if parts else None

    def profile_gaps(self) -> list[str]:
        """What keeps its profile from standing in for it."""
        if not self.profile:
            return []
        parts = {
            "the allocators": self.profile.allocators or None,
            "the largest block": self.profile.withheld_bytes,
            "the device heap": self.profile.heap,
            "launch costs": self.profile.launch,
        }
        return [name for name, figures in parts.items() if figures is None]


def group_by_gpu(records: Iterable[Record]) -> list[Gpu]:
    """Measured ones first, then by name."""
    oldest_first = sorted(records, key=lambda record: (record.started, record.id))
    by_identity = grouped(oldest_first, lambda record: (record.device, record.provenance.gpu, record.provenance.driver))
    gpus = []
    for identity, alike in by_identity.items():
        for number, own in enumerate(_by_profile(alike)):
            key = short_digest((*identity, number) if number else identity)
            gpus.append(Gpu(key, own[::-1], own[0].provenance.gpu))
    _tell_apart(gpus)
    return sorted(gpus, key=lambda gpu: (gpu.simulated, gpu.name))


def _by_profile(records: list[Record]) -> list[list[Record]]:
    """Format 1 knows a simulated profile only by its file's name. Runs whose figures disagree had different files."""
    first = records[0]
    if first.format_version > 1 or not first.simulated or first.device in SIMULATED:
        return [records]
    known: list[dict[str, Any]] = []  # for each file, all that its runs have shown so far
    groups = defaultdict(list)
    for record in records:
        figures = _profile_figures(record)
        number = next((number for number, other in enumerate(known) if _agree(figures, other)), len(known))
        if number == len(known):
            known.append({})
        known[number] |= figures
        groups[number].append(record)
    return list(groups.values())


def _profile_figures(record: Record) -> dict[str, Any]:
    figures = flatten(record.profile.model_dump(exclude_defaults=True)) if record.profile else {}
    return figures | {"basis": record.provenance.basis}


def _agree(a: dict[str, Any], b: dict[str, Any]) -> bool:
    return all(a[name] == b[name] for name in a.keys() & b.keys())


def _tell_apart(gpus: list[Gpu]) -> None:
    """GPUs of one name get the first detail in which they all differ."""
    for namesakes in grouped(gpus, lambda gpu: (gpu.model, gpu.simulated)).values():
        if len(namesakes) == 1:
            continue
        for detail in DETAILS:
            for gpu in namesakes:
                gpu.name = f"{gpu.model} [{detail.format(**_details(gpu))}]"
            if len({gpu.name for gpu in namesakes}) == len(namesakes):
                break


def _details(gpu: Gpu) -> dict[str, str | None]:
    record = gpu.records[0]
    short = record.device if gpu.simulated else record.device[: len("GPU-01234567")]
    return {"short": short, "device": record.device, "driver": record.provenance.driver, "key": gpu.key[:6]}


def joint_name(gpus: list[Gpu]) -> str:
    """For GPUs that share a line or a row."""
    models = grouped(gpus, lambda gpu: gpu.model)
    names = [own[0].name if len(own) == 1 else f"{model} × {len(own)}" for model, own in models.items()]
    if len(names) <= 2:
        return " and ".join(names)
    others = [gpu for gpu in gpus if gpu.model != gpus[0].model]
    return f"{names[0]} and {len(others)} more"
