"""The one rule from a GPU's total memory, as nvidia-smi shows it, to what a program's allocations can have."""

from __future__ import annotations

from dataclasses import dataclass

from ..model.errors import InputError
from ..model.profile import BUILT_IN, Profile
from ..model.sizes import MiB, format_size, parse_size

# Outside the pool of a PyTorch training job on an H100: 130 MiB that libraries allocate, 94 of kernels, 16 of streams.
PYTORCH_LIBRARY_BYTES = 240 * MiB


@dataclass(frozen=True)
class Overhead:
    """What a GPU's total memory must hold beside a program's own allocations."""

    total_bytes: int
    gpu_bytes: int  # the total of the GPU whose figures these are
    note: str  # a sentence with the parts, and where their figures come from

    def available(self, gpu_memory: int | str | None) -> int:
        """What is left for allocations on a GPU of this total, or else on that one. It is 0 if nothing is."""
        total = self.gpu_bytes if gpu_memory is None else parse_size(gpu_memory)
        if total < MiB:
            raise InputError(f"a GPU memory of {total:,} B is too small to be meant: give its unit, as in 24GiB")
        return max(0, total - self.total_bytes)


def overhead(profile: Profile | None = None, pytorch: bool = False, measured_bytes: int | None = None) -> Overhead:
    """The overhead on the profile's GPU, or on an H100 where none is named.

    `measured_bytes` is what a traced process took beside its allocations. It replaces the context and the libraries.
    """
    h100 = Profile.load(BUILT_IN["h100"])
    profile = profile or h100
    reserve = profile.driver_reserve_bytes or h100.driver_reserve_bytes or 0
    parts = {"the driver's reserve": reserve}
    if measured_bytes is None:
        parts["the CUDA context"] = profile.total_bytes - sum(profile.regions())
        if pytorch:
            parts["PyTorch's libraries (an estimate)"] = PYTORCH_LIBRARY_BYTES
    else:
        parts["the context and libraries (measured in this program)"] = measured_bytes
    total = sum(parts.values())
    listed = ", ".join(f"{format_size(size)} for {name}" for name, size in parts.items())
    note = f"The overhead is {format_size(total)}, going by {profile.name}: {listed}."
    return Overhead(total, profile.total_bytes + reserve, note)


def require_one_budget(gpu_memory: object, capacity: object) -> None:
    if gpu_memory is not None and capacity is not None:
        raise InputError("give either gpu_memory, the GPU's total, or capacity, the memory for the pool alone")
