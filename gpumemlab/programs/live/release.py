"""A notebook's GPU memory back, without a restart."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from ...device import driver
from ...device.sharing import why_shared
from ...device.targets import Target, visible_gpus
from ...model.sizes import format_size
from ...plots.answer import Answer, Row
from .holders import find_holders
from .pools import CupyPool, LibraryPool, TorchPool, pool_bytes, pools_on


@dataclass(repr=False)
class Released(Answer):
    steps: dict[str, int]  # the bytes that each gave back to the driver
    holders: dict[str, int]  # the variables that hold the rest

    @property
    def released_bytes(self) -> int:
        return sum(self.steps.values())

    def sentences(self) -> list[str]:
        if not self.steps:
            return ["This process has no CUDA context, so it holds no GPU memory."]
        lines = [f"Released {format_size(self.released_bytes)}."]
        if self.holders:
            held = format_size(sum(self.holders.values()))
            lines.append(f"Variables still hold {held}: delete those that you can spare, and release again.")
        return lines

    def listings(self) -> list[list[Row]]:
        return [
            [{"from": name, "released_bytes": size} for name, size in self.steps.items()],
            [{"still held by": name, "size_bytes": size} for name, size in self.holders.items()],
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"released_bytes": self.released_bytes} | asdict(self)


def release(variables: Mapping[str, Any] | None = None) -> Released:
    """Give back what pools, garbage, the last traceback and FFT plans hold, and name the variables that hold the rest.

    It acts on every GPU where this process has a context. No variable is deleted. `variables` are the caller's by
    default.
    """
    ordinals = driver.active_ordinals()
    if not ordinals:
        return Released({}, {})
    gauges = [_gauge(gpu) for gpu in visible_gpus() if gpu.ordinal in ordinals]
    steps = {}
    for name, step in STEPS.items():
        before = sum(used_bytes() for used_bytes in gauges)
        step()
        steps[name] = before - sum(used_bytes() for used_bytes in gauges)
    if variables is None:
        caller = sys._getframe(1)
        variables = {**caller.f_globals, **caller.f_locals}
    return Released(steps, find_holders(variables))


def _gauge(gpu: Target) -> Callable[[], int]:
    """Only the driver sees what lies outside the pools, such as cuFFT's tables; but it sees other processes too."""
    return partial(pool_bytes if why_shared(gpu) else _used_bytes, gpu.ordinal)


def _used_bytes(ordinal: int) -> int:
    context = driver.own_context(ordinal)
    return context["total"] - context["free"] if context else 0


def _every_pool() -> Iterator[LibraryPool]:
    for ordinal in driver.active_ordinals():
        with pools_on(ordinal) as pools:
            yield from pools


def _trim(kind: type = LibraryPool) -> None:
    for pool in _every_pool():
        if isinstance(pool, kind):
            pool.trim()


def _collect_garbage() -> None:
    gc.collect()
    _trim()


def forget_tracebacks() -> None:
    """The last error's frames keep all their arrays alive."""
    for name in "last_exc", "last_type", "last_value", "last_traceback":
        vars(sys).pop(name, None)
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    if shell:
        shell.InteractiveTB.tb = shell.last_execution_result = None
    _collect_garbage()


def _clear_plans() -> None:
    for pool in _every_pool():
        pool.clear_plans()
    _trim()


STEPS: dict[str, Callable[[], None]] = {
    "CuPy pool": partial(_trim, CupyPool),
    "PyTorch pool": partial(_trim, TorchPool),
    "garbage": _collect_garbage,
    "stored tracebacks": forget_tracebacks,
    "FFT plans": _clear_plans,
}
