"""`plan`, on a GPU as it is now or on one that is only a profile."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ...device.allocators import ALLOCATORS
from ...device.devices import DeviceInfo, resolve
from ...device.handle import GPU
from ...device.profiles import overhead, profile
from ...device.workers import Session
from ...model.errors import InputError, Skipped
from ...model.profile import Profile, fft_key
from ...model.reading import paused_collector
from ...model.sizes import format_size, parse_size
from ...results.profiles import keep_profile
from .answer import Plan
from .memory import Memory
from .plan_file import Demand, Request, Source
from .pricing import Pricing

FIRST_FFT_N = 16
Workspace = Callable[[int, int], int]  # an FFT's, in bytes, for a length and a batch


@paused_collector()
def plan(source: Source | Demand, device: object = "auto", gpu_memory: int | str | None = None, **options: Any) -> Plan:
    """The largest n that fits.

    `source` is a plan file, its content as a dict, or a function from n to sizes (a list, or a dict by name).
    With `gpu_memory` it is for an idle GPU of that total, which follows the rules of `device`, or else of an H100.
    `options` are a plan file's other keys: reserve, heap, stack, allocator, multiple_of and fft.
    """
    demand = source if isinstance(source, Demand) else Demand(source, options)
    gpu = resolve("sim:h100" if device == "auto" and gpu_memory is not None else device)
    allocator = ALLOCATORS[demand.spec.allocator]
    if allocator.host:
        raise InputError(f"allocator: {allocator.name} is host memory, and a plan sizes device memory")
    if not allocator.may_fill and not gpu.simulated:
        raise InputError(f"allocator: {allocator.name} memory is never sized to fill a real GPU, which it can hang")
    rules = profile(gpu, allocator.name, heap=bool(demand.spec.heap))
    workspace = partial(_fft_workspace, gpu, rules)
    overhead_bytes = 0
    if gpu_memory is not None:
        taken = overhead(rules)  # the plan's reserve is for the libraries
        more = taken.available(gpu_memory) - sum(rules.regions())
        sizes = {"free_bytes": rules.free_bytes + more, "total_bytes": rules.total_bytes + more}
        rules = rules.model_copy(update=sizes)
        gpu = replace(gpu, name=f"a GPU of {format_size(parse_size(gpu_memory))}", profile=rules, note=taken.note)
        overhead_bytes = taken.total_bytes
    try:
        pricing, n = solve(demand, Memory(gpu, rules, demand.spec), workspace)
        return Plan(pricing, n, n or demand.spec.multiple_of, overhead_bytes)
    except Skipped as reason:
        raise InputError(f"cannot predict: {reason}") from None


def solve(demand: Demand, memory: Memory, workspace: Workspace) -> tuple[Pricing, int | None]:
    """The plan's costs, and its largest n. An FFT's workspace is measured at one n, and scaled to the others."""

    def measured_at(measured_n: int) -> Pricing:
        def requests(n: int) -> list[Request]:
            listed = demand.at(n)
            for fft in demand.spec.fft:
                batch = fft.batch_at(measured_n)
                listed.append(Request(fft.name, workspace(fft.length, batch) * fft.batch_at(n) // batch))
            return listed

        return Pricing(memory, requests)

    pricing = measured_at(FIRST_FFT_N)
    n = pricing.largest_n() if demand.grows else None
    if n and demand.spec.ffts_grow:
        n = measured_at(n).largest_n()
        step = demand.spec.multiple_of
        while not (pricing := measured_at(n)).fits(n) and n:
            n = n * 99 // 100 // step * step
    return pricing, n


def _fft_workspace(gpu: DeviceInfo, rules: Profile, length: int, batch: int) -> int:
    """From the profile. One that it lacks is measured in a worker, and stored."""
    key = fft_key(length, batch)
    if key not in rules.fft_work_bytes:
        with Session(gpu) as session:
            rules.fft_work_bytes[key] = session.run(GPU.plan_fft, length, batch)
        keep_profile(rules)
    return rules.fft_work_bytes[key]
