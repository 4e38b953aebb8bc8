"""Where a GPU's memory is now."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from ...device import driver, nvml
from ...device.sharing import own_pid
from ...device.targets import Target
from ...model.profile import Profile
from ...model.sizes import format_size
from ...plots import markup
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from ...results.profiles import stored_profile
from .pools import pools_on, working_gpu


@dataclass(repr=False)
class Ledger(Answer):
    gpu: str
    simulated: bool
    total_bytes: int | None  # None: the driver gives no figures
    parts: dict[str, int]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def balanced(cls, gpu: Target, total: int, free: int, known: dict[str, int], notes: list[str]) -> Ledger:
        """What is neither free nor known is the unexplained rest."""
        rest = total - free - sum(known.values())
        return cls(gpu.name, gpu.simulated, total, known | {"unexplained": rest, "free": free}, notes)

    def sentences(self) -> list[str]:
        if self.total_bytes is None:
            return self.notes
        origin = "simulated" if self.simulated else "measured"
        used = {name: size for name, size in self.parts.items() if name != "free"}
        largest = max(used, key=lambda name: used[name])
        return [
            f"{self.gpu} ({origin}): {format_size(self.parts['free'])} of {format_size(self.total_bytes)} is free.",
            f"The largest part of the rest is “{largest}”, with {format_size(used[largest])}.",
            *self.notes,
        ]

    def figure(self) -> Html:
        return markup.bar(self.parts) if self.parts else Html()

    def listings(self) -> list[list[Row]]:
        total = self.total_bytes or 1
        return [[{"part": name, "size_bytes": size, "share": size / total} for name, size in self.parts.items()]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def ledger(device: object = "auto") -> Ledger:
    """Where the GPU's memory is now, in parts that add up to its total. It creates no CUDA context."""
    gpu = working_gpu(device)
    if gpu.profile:
        return _simulated(gpu, gpu.profile)
    usage = nvml.usage(gpu.spec)
    if context := driver.own_context(gpu.ordinal, heap_made=True):
        return _with_context(gpu, usage, context)
    return _without_context(gpu, usage)


def _simulated(gpu: Target, profile: Profile) -> Ledger:
    reserve = profile.driver_reserve_bytes or 0
    known = {"driver reserve": reserve, "this context": profile.context_bytes or 0}
    notes = [gpu.note] if gpu.note else []
    return Ledger.balanced(gpu, profile.total_bytes + reserve, profile.free_bytes, known, notes)


def _driver_reserve(usage: nvml.Usage) -> dict[str, int]:
    return {} if usage.reserved_bytes is None else {"driver reserve": usage.reserved_bytes}


def _without_context(gpu: Target, usage: nvml.Usage) -> Ledger:
    if not usage.total_bytes or usage.free_bytes is None:
        note = f"The driver gives no memory figures for {gpu.name}, and this process has no context to ask."
        return Ledger(gpu.name, gpu.simulated, None, {}, [note])
    known = _driver_reserve(usage) | {"other processes": usage.used_bytes or 0}
    notes = ["This process has no CUDA context, and none was made."]
    return Ledger.balanced(gpu, usage.total_bytes, usage.free_bytes, known, notes)


def _with_context(gpu: Target, usage: nvml.Usage, context: dict[str, int]) -> Ledger:
    known, notes = _driver_reserve(usage), []
    others = dict(usage.processes or {})
    pid = own_pid(gpu, usage)
    own_bytes = None if pid is None else others.pop(pid)
    if own_bytes is None or None in others.values():
        notes.append("The driver does not say what each process holds, so other processes are in the unexplained rest.")
    else:
        known["other processes"] = sum(size or 0 for size in others.values())

    profile = stored_profile(gpu.uuid, gpu.driver)
    own_parts = _own_parts(gpu, context, profile)
    if profile and profile.context_bytes and profile.launch:
        known["this context"] = profile.context_bytes - profile.launch.default_stack_bytes * context["threads"]
    elif own_bytes is not None:
        known["this context"] = own_bytes - sum(own_parts.values())
        notes.append(
            "This context includes allocations outside the pools; `gpumemlab run` on an idle GPU separates them."
        )
    total = context["total"] + (usage.reserved_bytes or 0)
    return Ledger.balanced(gpu, total, context["free"], known | own_parts, notes)


def _own_parts(gpu: Target, context: dict[str, int], profile: Profile | None) -> dict[str, int]:
    parts = {"stack": context["stack"] * context["threads"], "heap": context["heap"]}
    if context["heap"] and profile and profile.heap:
        parts["support for malloc in kernels"] = profile.heap.module_bytes
    with pools_on(gpu.ordinal) as pools:
        for pool in pools:
            parts |= pool.parts()
    return parts
