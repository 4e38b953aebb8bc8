"""What a prediction starts from: a GPU's profile, and how much of its total memory a program can have."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

from ..model.errors import InputError, OutOfMemory, Skipped
from ..model.profile import BUILT_IN, Profile
from ..model.rules import Rules
from ..model.sizes import MiB, format_size, parse_size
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

HEAP_THREADS = 8  # any launch that overflows the default heap would do
HEAP_BLOCK_BYTES = 3_686_400
# Outside the pool of a PyTorch training job on an H100: 130 MiB that libraries allocate, 94 of kernels, 16 of streams.
PYTORCH_LIBRARY_BYTES = 240 * MiB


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


def overhead(profile: Profile, pytorch: bool = False, measured_bytes: int | None = None) -> Overhead:
    """Return what comes off the total that nvidia-smi shows for the profile's GPU. Its reserve defaults to an H100's.

    `measured_bytes` is what a traced process took beside its allocations. It replaces the context and the libraries.
    """
    reserve = profile.driver_reserve_bytes or Profile.load(BUILT_IN["h100"]).driver_reserve_bytes or 0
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
