"""Runs grouped by GPU, and the table that sets the GPUs side by side."""

from __future__ import annotations

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..experiments import NAMES
from ..model.profile import Profile
from ..store.compare import setting
from ..store.results import Record, flatten


@dataclass
class Gpu:
    """One card under one driver, or one simulated profile."""

    key: str
    records: list[Record] = field(default_factory=list)  # newest first
    name: str = ""

    @property
    def simulated(self) -> bool:
        return self.records[0].simulated

    @property
    def profile(self) -> Profile | None:
        parts = [record.profile for record in self.records if record.profile]
        return Profile.merged(parts[:50]) if parts else None

    def latest(self) -> list[Record]:
        """The newest run of each experiment."""
        return sorted({record.experiment: record for record in reversed(self.records)}.values(), key=_story_order)


def _story_order(record: Record) -> tuple[int, str]:
    return NAMES.index(record.experiment) if record.experiment in NAMES else len(NAMES), record.experiment


def gpu_key(record: Record) -> str:
    about = record.provenance
    return hashlib.sha256(repr((record.device, about.gpu, about.driver)).encode()).hexdigest()[:10]


def group_by_gpu(records: list[Record]) -> list[Gpu]:
    """Real ones first. Two of one name are told apart by what differs."""
    found: dict[str, Gpu] = {}
    for record in sorted(records, key=lambda record: record.started, reverse=True):
        found.setdefault(key := gpu_key(record), Gpu(key)).records.append(record)
    names = Counter((gpu.records[0].provenance.gpu, gpu.simulated) for gpu in found.values())
    for gpu in found.values():
        first = gpu.records[0]
        detail = first.device if gpu.simulated else f"{first.device[:12]}, driver {first.provenance.driver}"
        gpu.name = first.provenance.gpu + f" [{detail}]" * (names[first.provenance.gpu, gpu.simulated] > 1)
    return sorted(found.values(), key=lambda gpu: (gpu.simulated, gpu.name))


def comparable(gpus: list[Gpu]) -> dict[str, list[Record | None]]:
    """By experiment, each GPU's newest run with the parameters that most of the GPUs were run with."""
    runs: dict[str, dict[str, dict[str, Record]]] = {}
    for gpu in gpus:
        for record in sorted(gpu.records, key=lambda record: record.status != "ok"):
            runs.setdefault(record.experiment, {}).setdefault(setting(record), {}).setdefault(gpu.key, record)
    chosen = [max(by_setting.values(), key=len) for by_setting in runs.values()]
    chosen.sort(key=lambda by_gpu: _story_order(next(iter(by_gpu.values()))))
    return {next(iter(by_gpu.values())).experiment: [by_gpu.get(gpu.key) for gpu in gpus] for by_gpu in chosen}


def finding_rows(records: list[Record | None]) -> list[tuple[str, list[tuple[Any, bool]]]]:
    """Each finding's value on each GPU, and whether it is odd: unlike most of them, or unlike the only other."""
    findings = [flatten(record.findings) if record else {} for record in records]
    rows = []
    for name in dict.fromkeys(name for own in findings for name in own):
        values = [own.get(name) for own in findings]
        if known := [repr(value) for value in values if value is not None]:
            usual, count = Counter(known).most_common(1)[0]
            pair = len(known) == 2 and count == 1
            odd = (v is not None and (pair or (2 * count > len(known) and repr(v) != usual)) for v in values)
            rows.append((name, list(zip(values, odd, strict=True))))
    return rows
