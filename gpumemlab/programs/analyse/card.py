"""The GPU that a trace is priced on: its rules for the trace's allocators, and what had to be assumed."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...device.allocators import ALLOCATORS
from ...device.profiles import profile
from ...device.targets import Target, resolve
from ...model.profile import Profile
from ...model.pytorch import with_pytorch
from ...model.rules import Rules
from ...model.sizes import format_size

# For what a profile lacks, and for a snapshot, whose rules are PyTorch's own on any GPU.
REFERENCE = "sim:h100"


@dataclass
class PricedOn:
    profile: Profile
    allocators: dict[str, Rules]
    named: bool = False  # False where no GPU matters
    simulated: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def context_bytes(self) -> int:
        """What a card needs beyond a trace's own memory: the driver's, the context's, and what cannot be had."""
        return self.profile.total_bytes - sum(self.profile.regions())


def follows_settings(name: str) -> bool:
    """Whether PYTORCH_CUDA_ALLOC_CONF governs an allocator. A trace may name one that we do not know."""
    return name in ALLOCATORS and ALLOCATORS[name].pool == "torch"


def any_gpu() -> PricedOn:
    reference = profile(REFERENCE)
    return PricedOn(reference, with_pytorch(reference.allocators))


def on_device(device: object, names: list[str], required: str | None) -> PricedOn:
    """`required` is an allocator that the user named: its rules are measured or are an error, never assumed."""
    target = resolve("auto" if device is None else device)
    found = _profile(target, names, required)
    reference = any_gpu()
    made = PricedOn(found, dict(found.allocators), True, target.simulated, [target.note] if target.note else [])
    for name in dict.fromkeys(["malloc", *names]):
        if name in found.allocators:
            continue
        rules = made.allocators[name] = reference.allocators.get(name) or made.allocators["malloc"]
        if name in names:
            like = f"is usual for {name}" if name in reference.allocators else "malloc has"
            made.notes.append(
                f"The profile of {found.name} has no figures for {name}, so this assumes what {like}: "
                f"sizes rounded to {format_size(rules.granule_bytes)}, in pages of {format_size(rules.page_bytes)}."
            )
    made.allocators = with_pytorch(made.allocators)
    return made


def _profile(target: Target, names: list[str], required: str | None) -> Profile:
    if required and not follows_settings(required):
        return profile(target, required)
    if target.profile:
        return target.profile
    found = profile(target)
    for name in names:
        if name not in found.allocators and name in target.safe_allocators():
            found = profile(target, name)
    return found
