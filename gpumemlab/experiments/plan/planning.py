"""`plan`, on a GPU as it is now or on one that is only a profile."""

from __future__ import annotations

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from ...device.allocators import ALLOCATORS
from ...device.base import Device
from ...device.profiles import profile
from ...device.session import Session
from ...device.targets import Target
from ...model.errors import InputError, Skipped
from ...model.profile import Profile, fft_key
from ...model.yaml_files import read_yaml
from ...programs.live.pools import working_gpu
from ...results.profiles import keep_profile
from .answer import Plan
from .demand import Demand, FunctionDemand, Sizes
from .plan_file import PlanFile
from .pricing import FftWork, Pricing
from .room import find_room

Source = str | Path | Mapping[str, Any] | Sizes


def plan(source: Source | Demand, device: object = "auto", **options: Any) -> Plan:
    """The largest n that fits.

    `source` is a plan file, its content as a dict, or a function from n to sizes (a list, or a dict by name).
    `options` are a plan file's other keys: reserve, heap, stack, allocator, multiple_of and fft.
    """
    demand = source if isinstance(source, Demand) else read_demand(source, options)
    gpu, allocator = working_gpu(device), demand.spec.allocator
    if ALLOCATORS[allocator].host:
        raise InputError(f"allocator: {allocator} is host memory, and a plan sizes device memory")
    if not ALLOCATORS[allocator].may_fill and not gpu.simulated:
        raise InputError(f"allocator: {allocator} memory is never sized to fill a real GPU, which it can hang")
    rules = profile(gpu, allocator, heap=bool(demand.spec.heap))
    try:
        return Plan(gpu, Pricing(demand, find_room(gpu, rules, allocator), _fft_work(gpu, rules)))
    except Skipped as reason:
        raise InputError(f"cannot predict: {reason}") from None


def read_demand(source: Source, options: Mapping[str, Any]) -> Demand:
    given = PlanFile.parse(options)
    if callable(source):
        demand: Demand = FunctionDemand(given, source)
    else:
        changes = {key: getattr(given, key) for key in given.model_fields_set}
        demand = Demand(_read_spec(source).model_copy(update=changes))
    demand.check()
    return demand


def _read_spec(source: str | Path | Mapping[str, Any]) -> PlanFile:
    if isinstance(source, Mapping):
        return PlanFile.parse(source)
    if not isinstance(source, str | PathLike):
        raise InputError(f"a plan is a file's path, its content as a dict, or a function of n, not {source!r:.60}")
    return PlanFile.parse(read_yaml(Path(source).expanduser()), str(source))


def _fft_work(gpu: Target, rules: Profile) -> FftWork:
    """Work areas from the profile. One that it lacks is measured in a worker, and stored."""
    areas = dict(rules.fft_work_bytes)

    def work_area(length: int, batch: int) -> int:
        key = fft_key(length, batch)
        if key not in areas:
            with Session(gpu) as session:
                areas[key] = session.fresh(_plan_fft, length, batch)
            keep_profile(rules.model_copy(update={"fft_work_bytes": areas}))
        return areas[key]

    return work_area


def _plan_fft(device: Device, length: int, batch: int) -> int:
    return device.plan_fft(length, batch)
