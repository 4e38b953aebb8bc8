"""Which runs were on the same GPU, and what to call it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..model.profile import Profile
from ..results.files import short_digest
from ..results.results import Record, grouped


@dataclass(eq=False)
class Gpu:
    """One GPU under one driver, or one simulated profile."""

    model: str
    uuid: str | None
    driver: str | None
    profile: Profile | None
    records: list[Record]  # newest first; none where only a profile's file is known
    detail: str = ""  # what tells it from others of its model

    @property
    def name(self) -> str:
        return f"{self.model} [{self.detail}]" if self.detail else self.model

    @property
    def key(self) -> str:
        """The name of its folder in a site."""
        return short_digest(_identity(self.records[0]))

    @property
    def origin(self) -> str:
        return self.records[0].origin


def group_by_gpu(records: Iterable[Record]) -> list[Gpu]:
    """List the GPUs of these runs: measured ones first, then by name."""
    newest_first = sorted(records, key=lambda record: (record.started, record.id), reverse=True)
    gpus = []
    for own in grouped(newest_first, _identity).values():
        about = own[0].provenance
        parts = [record.profile for record in own if record.profile and record.has_findings]
        gpus.append(Gpu(about.gpu, about.uuid, about.driver, Profile.merged(parts) if parts else None, own))
    for namesakes in grouped(gpus, lambda gpu: (gpu.model, gpu.origin)).values():
        _tell_apart(namesakes)
    return sorted(gpus, key=lambda gpu: (gpu.origin, gpu.name))


def _identity(record: Record) -> tuple[str, str, str | None]:
    return record.device, record.provenance.gpu, record.provenance.driver


def _tell_apart(namesakes: list[Gpu]) -> None:
    """Give GPUs of one name the details in which they differ."""
    devices = [gpu.uuid[: len("GPU-01234567")] if gpu.uuid else gpu.records[0].device for gpu in namesakes]
    drivers = [f"driver {gpu.driver}" for gpu in namesakes]
    telling = [details for details in (devices, drivers) if len(set(details)) > 1]
    for number, gpu in enumerate(namesakes):
        gpu.detail = ", ".join(details[number] for details in telling)


def joint_name(gpus: Iterable[Gpu]) -> str:
    """Name GPUs that share a line or a row: `H100 × 19 and H200`."""
    models = grouped(gpus, lambda gpu: gpu.model)
    return " and ".join(own[0].name if len(own) == 1 else f"{model} × {len(own)}" for model, own in models.items())
