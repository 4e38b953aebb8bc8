"""Where a GPU's memory is now."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...device import driver, nvml
from ...device.devices import DeviceInfo, resolve
from ...device.pools import CupyPool, each_pool
from ...device.sharing import own_pid
from ...model.profile import Profile
from ...model.sizes import format_size
from ...plots import markup
from ...plots.answer import DataAnswer, Table
from ...results.profiles import stored_profile


@dataclass(repr=False)
class Ledger(DataAnswer):
    gpu: str
    simulated: bool
    total_bytes: int | None  # None: the driver gives no figures
    parts: dict[str, int]
    notes: list[str]

    def verdict(self) -> list[str]:
        if self.total_bytes is None:
            return [f"Cannot tell: the driver gives no memory figures for {self.gpu}."]
        origin = "simulated" if self.simulated else "measured"
        return [f"{self.gpu} ({origin}): {format_size(self.parts['free'])} of {format_size(self.total_bytes)} is free."]

    def figure(self) -> markup.Html:
        return markup.bar(self.parts)

    def tables(self) -> list[Table]:
        total = self.total_bytes or 1
        return [Table([{"part": name, "size_bytes": size, "share": size / total} for name, size in self.parts.items()])]


def ledger(device: object = "auto") -> Ledger:
    """Where the GPU's memory is now, in parts that add up to its total. It creates no CUDA context."""
    gpu = resolve(device)
    notes = gpu.notes()
    if profile := gpu.profile:
        reserve = profile.driver_reserve_bytes or 0
        free = profile.free_bytes
        total = profile.total_bytes + reserve
        parts = {"this context": profile.context_bytes or 0}
    else:
        usage = nvml.usage(gpu.spec)
        reserve = usage.reserved_bytes or 0
        if context := driver.own_context(gpu.ordinal, heap_made=True):
            total = context["total"] + reserve
            free = context["free"]
            parts = _processes(gpu, usage, context, notes)
        else:
            notes.append("This process has no CUDA context, and none was made.")
            if not usage.total_bytes or usage.free_bytes is None:
                return Ledger(gpu.name, gpu.simulated, None, {}, notes)
            total = usage.total_bytes
            free = usage.free_bytes
            parts = {"other processes": usage.used_bytes or 0}
    if reserve:
        parts = {"driver reserve": reserve} | parts
    parts |= {"unexplained": total - free - sum(parts.values()), "free": free}
    return Ledger(gpu.name, gpu.simulated, total, parts, notes)


def _processes(gpu: DeviceInfo, usage: nvml.Usage, context: dict[str, int], notes: list[str]) -> dict[str, int]:
    """What other processes use, and the parts of this one. It adds to `notes` what the driver would not tell."""
    parts = {}
    others: dict[Any, Any] = dict(usage.processes or {})
    own_bytes = others.pop(own_pid(gpu, usage), None)
    if own_bytes is None or None in others.values():
        notes.append("The driver does not say what each process uses, so other processes are in the unexplained part.")
    else:
        parts["other processes"] = sum(others.values())

    profile = stored_profile(gpu.uuid, gpu.driver)
    own_parts = _own_parts(gpu, context, profile)
    if profile and profile.context_bytes and profile.launch:
        parts["this context"] = profile.context_bytes - profile.launch.default_stack_bytes * context["threads"]
    elif own_bytes is not None:
        parts["this context"] = own_bytes - sum(own_parts.values())
        notes.append("The context includes allocations outside the pools. `gpumemlab run` on an idle GPU splits them.")
    return parts | own_parts


def _own_parts(gpu: DeviceInfo, context: dict[str, int], profile: Profile | None) -> dict[str, int]:
    parts = {"stack": context["stack"] * context["threads"], "heap": context["heap"]}
    if context["heap"] and profile and profile.heap:
        parts["support for malloc in kernels"] = profile.heap.module_bytes
    for pool in each_pool(gpu.ordinal):
        allocated = parts[f"{pool.name} live"] = pool.allocated_bytes()
        parts[f"{pool.name} cached"] = pool.reserved_bytes() - allocated
        if isinstance(pool, CupyPool):  # its cached plans keep their workspaces in the pool
            parts["cuFFT plans"] = min(pool.fft_plans.get_curr_memsize(), allocated)
            parts["CuPy live"] -= parts["cuFFT plans"]
    return parts
