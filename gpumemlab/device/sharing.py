"""Other processes on a GPU: whether there are any, and readings that they cannot falsify."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ..model.errors import Disturbed, Skipped
from ..model.sizes import MiB, format_size
from . import driver, nvml
from .devices import DeviceInfo

T = TypeVar("T")
ATTEMPTS = 6
REPEATS = 3
DISTURBED = "disturbed: free memory kept moving during the measurement, so another process is probably using the GPU"
DISPLAY = "it drives a display"
INTEGRATED = "it shares the host's memory"
UNOWNED_BYTES = 64 * MiB  # more than this in use, with no owner listed, is a process in another container


class OwnProcesses:
    """A caller and its workers."""

    def __init__(self) -> None:
        self.pids = {os.getpid()}
        self.contexts = driver.active_ordinals()  # the GPU of each context that one of them has

    def add(self, pid: int, gpu: DeviceInfo) -> None:
        """Count a worker that has a context on this GPU."""
        self.pids.add(pid)
        self.contexts.append(gpu.ordinal)

    def strangers(self, gpu: DeviceInfo, usage: nvml.Usage) -> set[int]:
        """Return the listed processes that may not be ours.

        In a container the driver may list ours under the host's ids, so then only their number can tell.
        """
        listed = set(usage.processes or ())
        return listed - self.pids if len(listed) > self.contexts.count(gpu.ordinal) else set()

    def why_shared(self, gpu: DeviceInfo, usage: nvml.Usage) -> str | None:
        if usage.display:
            return DISPLAY
        if usage.processes is None or usage.used_bytes is None:
            return "whether another process uses it cannot be told"
        if self.strangers(gpu, usage):
            return "another process uses it (see nvidia-smi)"  # no process id, as reasons get published
        sizes: Any = usage.processes.values()  # Windows does not say what each holds
        unowned = 0 if None in sizes else usage.used_bytes - sum(sizes)
        if unowned > UNOWNED_BYTES:
            return f"another process seems to use it ({format_size(unowned)} has no listed owner)"
        return None


def own_pid(gpu: DeviceInfo, usage: nvml.Usage) -> int | None:
    """Return the id under which `usage` lists this process; None where it does not, or where that cannot be told."""
    ours = set(usage.processes or ()) - OwnProcesses().strangers(gpu, usage)
    return min(ours, default=None)


def why_shared(gpu: DeviceInfo) -> str | None:
    """Return why filling the GPU from this process could harm someone, or None."""
    if driver.attribute(gpu.ordinal, driver.INTEGRATED):
        return INTEGRATED
    return OwnProcesses().why_shared(gpu, nvml.usage(gpu.spec))


def require_alone(gpu: DeviceInfo) -> None:
    if reason := why_shared(gpu):
        raise Skipped(f"this would fill the GPU, and {reason}; pass allow_fill=True to do it anyway")


def retry_if_disturbed(
    gpu: Any, measure: Callable[..., T], *arguments: Any, key: Callable[[T], Any] = lambda value: value
) -> T:
    """Return `measure(*arguments)`, undisturbed.

    Unless the handle or session is alone, the answer's `key` must come three times in a row.
    """
    answers: deque[Any] = deque(maxlen=REPEATS)
    for _ in range(ATTEMPTS):
        try:
            value = measure(*arguments)
        except Disturbed:
            answers.clear()
            continue
        answers.append(key(value))
        repeated = answers.count(answers[-1]) == REPEATS
        if gpu.alone() or repeated:
            return value
    raise Disturbed(DISTURBED)
