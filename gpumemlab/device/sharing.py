"""Whether a GPU is ours alone, and which of its listed processes is this one."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ..model.errors import Skipped
from ..model.sizes import MiB, format_size
from . import driver, nvml
from .targets import Target

DISPLAY = "it drives a display"
INTEGRATED = "it shares the host's memory"
UNOWNED_BYTES = 64 * MiB  # more than this in use, with no owner listed, is a process in another container


@dataclass(frozen=True)
class Ours:
    """The processes that are no neighbours: a caller and its workers."""

    pids: frozenset[int]
    contexts: int  # how many of them have a context on the GPU

    @classmethod
    def this_process(cls, gpu: Target) -> Ours:
        return cls(frozenset([os.getpid()]), int(gpu.ordinal in driver.active_ordinals()))

    def with_worker(self, pid: int) -> Ours:
        return Ours(self.pids | {pid}, self.contexts + 1)

    def among(self, usage: nvml.Usage) -> set[int]:
        """The listed processes that are surely ours.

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


def own_pid(gpu: Target, usage: nvml.Usage) -> int | None:
    """The id under which `usage` lists this process; None where it does not, or where that cannot be told."""
    return next(iter(Ours.this_process(gpu).among(usage)), None)


def why_shared(gpu: Target) -> str | None:
    """Why filling the GPU from this process could harm someone."""
    if driver.integrated(gpu.ordinal):
        return INTEGRATED
    return Ours.this_process(gpu).why_shared(nvml.usage(gpu.spec))


def require_alone(gpu: Target) -> None:
    if reason := why_shared(gpu):
        raise Skipped(f"this would fill the GPU, and {reason}; pass allow_fill=True to do it anyway")
