"""Other processes on a GPU: whether there are any, and readings that they cannot falsify."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..model.errors import Disturbed, Skipped
from ..model.sizes import MiB, format_size
from . import driver, nvml
from .devices import DeviceInfo

T = TypeVar("T")
ATTEMPTS, REPEATS = 6, 3
DISTURBED = "disturbed: free memory kept moving during the measurement, so another process is probably using the GPU"
DISPLAY = "it drives a display"
INTEGRATED = "it shares the host's memory"
UNOWNED_BYTES = 64 * MiB  # more than this in use, with no owner listed, is a process in another container


@dataclass(frozen=True)
class OwnProcesses:
    """A caller and its workers."""

    pids: frozenset[int]
    contexts: int  # how many of them have a context on the GPU

    @classmethod
    def this_process(cls, gpu: DeviceInfo) -> OwnProcesses:
        return cls(frozenset([os.getpid()]), int(gpu.ordinal in driver.active_ordinals()))

    def with_worker(self, pid: int) -> OwnProcesses:
        return OwnProcesses(self.pids | {pid}, self.contexts + 1)

    def among(self, usage: nvml.Usage) -> set[int]:
        """Return the listed processes that are surely ours.

        In a container the driver may list them under the host's ids, so then only their number can tell.
        """
        listed = set(usage.processes or ())
        return listed if len(listed) <= self.contexts else listed & self.pids

    def strangers(self, usage: nvml.Usage) -> set[int]:
        return set(usage.processes or ()) - self.among(usage)

    def why_shared(self, usage: nvml.Usage) -> str | None:
        if usage.display:
            return DISPLAY
        if usage.processes is None or usage.used_bytes is None:
            return "whether another process uses it cannot be told"
        if self.strangers(usage):
            return "another process uses it (see nvidia-smi)"  # no process id, as reasons get published
        if None in usage.processes.values():  # Windows does not say what each holds
            return None
        unowned = usage.used_bytes - sum(size or 0 for size in usage.processes.values())
        if unowned > UNOWNED_BYTES:
            return f"another process seems to use it ({format_size(unowned)} has no listed owner)"
        return None


def own_pid(gpu: DeviceInfo, usage: nvml.Usage) -> int | None:
    """Return the id under which `usage` lists this process; None where it does not, or where that cannot be told."""
    return next(iter(OwnProcesses.this_process(gpu).among(usage)), None)


def why_shared(gpu: DeviceInfo) -> str | None:
    """Return why filling the GPU from this process could harm someone, or None."""
    if driver.attribute(gpu.ordinal, driver.INTEGRATED):
        return INTEGRATED
    return OwnProcesses.this_process(gpu).why_shared(nvml.usage(gpu.spec))


def require_alone(gpu: DeviceInfo) -> None:
    if reason := why_shared(gpu):
        raise Skipped(f"this would fill the GPU, and {reason}; pass allow_fill=True to do it anyway")


def retry_if_disturbed(gpu: Any, measure: Callable[[], T], key: Callable[[T], Any] = lambda value: value) -> T:
    """Return an undisturbed answer. Unless the handle or session is alone, it must come three times in a row."""
    answers: list[Any] = []
    for _ in range(ATTEMPTS):
        try:
            value = measure()
        except Disturbed:
            answers.clear()
            continue
        answers.append(key(value))
        repeated = answers[-REPEATS:].count(answers[-1]) == REPEATS
        if gpu.alone() or repeated:
            return value
    raise Disturbed(DISTURBED)
