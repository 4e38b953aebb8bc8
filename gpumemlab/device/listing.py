"""The devices that this machine offers."""

from __future__ import annotations

from ..model.profile import BUILT_IN, Profile
from ..plots.answer import Answer, Row, Table
from ..plots.text import counted
from . import nvml
from .devices import DeviceInfo, visible_gpus

NO_GPU = "No NVIDIA GPU was found, so auto is sim:h100."


class DeviceList(Answer):
    json_keys = "gpus", "simulated"

    def __init__(self) -> None:
        self.gpus = [_gpu_row(gpu) for gpu in visible_gpus()]
        self.simulated = [_profile_row(name, Profile.load(path)) for name, path in BUILT_IN.items()]

    def verdict(self) -> list[str]:
        return [f"This machine has {counted(len(self.gpus), 'GPU')}." if self.gpus else NO_GPU]

    def tables(self) -> list[Table]:
        return [Table(self.gpus), Table(self.simulated, title="Simulated GPUs")]


def _gpu_row(gpu: DeviceInfo) -> Row:
    return {
        "device": f"cuda:{gpu.ordinal}",
        "name": gpu.name,
        "nvml_index": gpu.nvml_index,
        "uuid": gpu.uuid,
        "driver": gpu.driver,
        "free_bytes": nvml.usage(gpu.spec).free_bytes,
    }


def _profile_row(name: str, profile: Profile) -> Row:
    return {
        "device": f"sim:{name}",
        "name": profile.name,
        "figures": profile.origin,
        "total_bytes": profile.total_bytes,
        "allocators": ", ".join(profile.allocators),
    }
