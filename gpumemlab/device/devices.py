"""From a device's name to the GPU or profile that it means."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from ..model.errors import InputError, unknown
from ..model.profile import BUILT_IN, Profile
from . import driver, nvml
from .allocators import ALLOCATORS
from .pools import working_ordinal

SIMULATED = [f"sim:{name}" for name in BUILT_IN]
NO_GPU = "No NVIDIA GPU was found, so this is the simulator (sim:h100)."


@dataclass(frozen=True)
class DeviceInfo:
    """A GPU of this machine, or a simulated one."""

    spec: str  # means the same device in any process of this machine
    name: str
    ordinal: int = 0
    uuid: str | None = None
    nvml_index: int | None = None
    driver: str | None = None
    profile: Profile | None = None  # only for the simulator
    note: str = ""

    @property
    def simulated(self) -> bool:
        return self.profile is not None

    @property
    def origin(self) -> Literal["simulated", "measured"]:
        return "simulated" if self.profile else "measured"

    def notes(self) -> list[str]:
        """Return a list with which an answer's notes can start."""
        return [self.note] if self.note else []

    def allocators(self) -> list[str]:
        """Return those that it offers, as far as can be told without a context."""
        if self.profile:
            return [name for name in ALLOCATORS if name in self.profile.allocators]
        return [name for name, allocator in ALLOCATORS.items() if find_spec(allocator.module)]

    def safe_allocators(self) -> list[str]:
        """Return those that are measured when none is named."""
        return [name for name in self.allocators() if self.simulated or not ALLOCATORS[name].only_when_named]

    def siblings(self) -> list[DeviceInfo]:
        """Return every GPU of the same machine, this one included."""
        if not self.profile:
            return visible_gpus()
        return [DeviceInfo(self.spec, self.name, n, profile=self.profile) for n in range(self.profile.devices)]


def visible_gpus() -> list[DeviceInfo]:
    return _gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _gpus(visible: str | None) -> list[DeviceInfo]:
    known = nvml.identities()
    version = nvml.driver_version()
    if not known and not driver.cuda:
        return []
    if len(known) == 1 and visible in (None, "0") and not known[0].split:
        listed = [(known[0].uuid, known[0].name)]  # no order to get wrong, so CUDA need not be asked
    else:
        cuda_version, listed = _ask_cuda(has_gpus=bool(known))
        version = version or f"CUDA {cuda_version}"
    indices = {each.uuid: index for index, each in enumerate(known)}
    has_slices = any(each.split for each in known)
    gpus = []
    for ordinal, (uuid, name) in enumerate(listed):
        # CUDA gives a MIG slice's UUID like a GPU's, but NVML and CUDA_VISIBLE_DEVICES tell them apart.
        if uuid not in indices and (has_slices or "MIG" in name.split()):
            uuid = uuid.replace("GPU-", "MIG-")
        gpus.append(DeviceInfo(uuid, name, ordinal, uuid, indices.get(uuid), version))
    return gpus


def _ask_cuda(has_gpus: bool) -> tuple[int, list[tuple[str, str]]]:
    """Return CUDA's version, and the UUID and name of each GPU in CUDA's order."""
    script = subprocess.run([sys.executable, "-IS", driver.__file__], capture_output=True, timeout=60)
    status, version, listed = json.loads(script.stdout or '["a crash", null, []]')
    only_a_toolkit = status == driver.STUB_LIBRARY and not has_gpus
    if status not in (driver.SUCCESS, driver.NO_DEVICE) and not only_a_toolkit:
        raise InputError(
            f"the NVIDIA driver is installed but CUDA does not start (cuInit gave {status}): "
            "check nvidia-smi, or name a simulated device such as sim:h100"
        )
    return version, listed


def resolve(device: object = "auto") -> DeviceInfo:
    """Return the device for `auto`, `cuda:N`, a UUID, `sim:NAME` or `sim:PATH`."""
    if isinstance(device, DeviceInfo):
        return device
    text = str(device).strip()
    kind, _, name = text.partition(":")
    if kind.lower() == "sim":
        return _simulated(name)
    gpus = visible_gpus()
    if len(gpus) > 1 and text.lower() == "auto":
        return gpus[working_ordinal() or 0]
    return pick_gpu(text, gpus)


def pick_gpu(text: str, gpus: list[DeviceInfo]) -> DeviceInfo:
    name = text.lower()
    if name == "auto":
        return gpus[0] if gpus else _simulated("h100", NO_GPU)
    if name.startswith("cuda"):
        numbered = "cuda:0" if name == "cuda" else name
        matches = [gpu for gpu in gpus if numbered == f"cuda:{gpu.ordinal}"]
    elif name.startswith(("gpu-", "mig-")):  # libraries give a MIG slice either prefix
        start = name.partition("-")[2]
        matches = [gpu for gpu in gpus if gpu.spec.lower().partition("-")[2].startswith(start)]
    else:
        raise unknown("device", text, ["auto", "cuda:0", *SIMULATED])
    if len(matches) != 1:
        seen = ", ".join(f"cuda:{gpu.ordinal} ({gpu.uuid})" for gpu in gpus) or "no NVIDIA GPU; try sim:h100"
        raise InputError(f"device {text!r} does not name one GPU; there is {seen}")
    return matches[0]


def _simulated(name: str, note: str = "") -> DeviceInfo:
    path = Path(name).expanduser()
    if name.lower() in BUILT_IN:
        name = name.lower()
        path = BUILT_IN[name]
    elif name and os.path.exists(path):
        path = (path / "profile.json" if path.is_dir() else path).resolve()
        name = str(path)
    elif path.suffix or len(path.parts) > 1:
        raise InputError(f"device 'sim:{name}': there is no profile at {path}")
    else:
        raise unknown("device", f"sim:{name}", SIMULATED)
    profile = Profile.load(path)
    return DeviceInfo(f"sim:{name}", profile.name, profile=profile, note=note)


def cupy_error(problem: str) -> InputError:
    build = "cupy-cuda12x" if nvml.cuda_version() // 1000 == 12 else "cupy-cuda13x"
    return InputError(f'there is an NVIDIA GPU, but CuPy {problem}: run pip install "{build}[ctk]", or name sim:h100')


def require_cupy(device: DeviceInfo) -> None:
    if not device.simulated and not find_spec("cupy"):
        raise cupy_error("is not installed")
