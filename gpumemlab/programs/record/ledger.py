"""Bills each measured change in a process's GPU memory to its cause, and keeps the account at the peak."""

from __future__ import annotations

import re
from collections import Counter
from functools import cache
from itertools import chain

from ...model.trace import AccountRow, Trace

# By the driver call after which the change was measured. recorder.c names two moments inside calls in lower case.
CAUSES = {
    "context": r"context|cuCtx(Create|Destroy)|cuDevicePrimaryCtx|cuGreenCtx",
    "arrays": r"cu(Mipmapped)?Array",
    "graphs": r"cu(Device)?Graph(?!ics)|cuStream\w+Capture",
    "streams": r"cuStream(Create|Destroy)|cuEvent(Create|Destroy)",
    "modules": r"module|cuModule|cuLibrary|cuKernel|cuFunc|cuLaunch",
    "stacks": r"cuCtxSetLimit",
    "waste": r"cuMem(Alloc(?!Host)|Free(?!Host)|Create|Release|Map|Unmap|SetAccess|Pool)",
}
REQUESTED = "allocations", "pool"
DEFAULT_STACK_BYTES = 1024

Part = tuple[str, str]  # a cause, and the line or kernel


@cache
def cause_of(call: str) -> str:
    return next((cause for cause, pattern in CAUSES.items() if re.match(pattern, call)), "unexplained")


class Ledger:
    """The trace and the account of one process on one GPU. The account always adds up to the measured memory.

    All that an allocation takes is first billed as waste, and the bytes that it asked for are then moved out of that.
    """

    def __init__(self) -> None:
        self.trace = Trace()
        self.failure = ""  # a sentence on the last out-of-memory error that the trace will not show
        self._parts: Counter[Part] = Counter()
        self._used = self._requested = 0
        self._peak = 0, 0  # of those two
        self._at_peak: dict[Part, int] = {}
        self._last_freed: Part = ("waste", "")
        self._arrays: dict[str, Part] = {}  # by handle
        self._last_change = "", self._last_freed, 0  # its call, part and size
        self._stack_limit = DEFAULT_STACK_BYTES

    def allocate(self, cause: str, where: str, size: int) -> None:
        self._requested += size
        self._move(size, ("waste", where), (cause, where))

    def free(self, cause: str, where: str, size: int) -> None:
        self.allocate(cause, where, -size)
        self._last_freed = ("waste", where)

    def measured(self, change: int, call: str, array: str, where: str) -> None:
        cause = cause_of(call)
        part = (cause, f"{call} at {where}" if cause == "unexplained" else where)
        self._used += change
        self._last_change = call, part, change
        if call == "context":
            self._stack_limit = DEFAULT_STACK_BYTES
        if change > 0:
            self._arrays[array] = part
            self._parts[part] += change
            self._note_peak()
        elif cause in ("waste", "unexplained"):  # a pool gives memory back at any synchronization
            self._give_back(-change, self._last_freed)
        else:
            self._give_back(-change, self._arrays.get(array, part) if cause == "arrays" else part)

    def limits(self, stack_limit: int, threads: int, heap_limit: int) -> None:
        """The context's limits tell how much of the last change was the kernels' stacks, and how much the heap."""
        call, part, change = self._last_change
        _, where = part
        stacks = max(0, min((stack_limit - self._stack_limit) * threads, change))
        self._stack_limit = stack_limit
        self._move(stacks, part, ("stacks", where))
        # A launch's module is measured by itself as it loads, so a rest of about the heap's size is the heap.
        if call.startswith("cuLaunch") and heap_limit <= change - stacks < 2 * heap_limit:
            self._move(change - stacks, part, ("heap", where))

    def rows(self) -> list[AccountRow]:
        """The account at the peak, unless the measurements do not even cover what was allocated."""
        used, requested = self._peak
        if not used or used < requested:
            return [AccountRow("unmeasured", 0)]
        rows = []
        waste = {}  # by line
        for (cause, where), size in self._at_peak.items():
            if cause == "waste":
                waste[where] = size
            elif size:
                rows.append(AccountRow(cause, size, where))
        # Lines share pages, so only the sum is exact. It is negative if a page was billed to another call.
        total = sum(waste.values())
        if total > 0:
            rows.append(AccountRow("waste", total, max(waste, key=waste.__getitem__)))
        elif total:
            rows.append(AccountRow("unexplained", total))
        return rows

    def _move(self, size: int, source: Part, target: Part) -> None:
        self._parts[source] -= size
        self._parts[target] += size
        self._note_peak()

    def _note_peak(self) -> None:
        if (self._used, self._requested) >= self._peak:
            self._peak = self._used, self._requested
            self._at_peak = dict(self._parts)

    def _give_back(self, size: int, likeliest: Part) -> None:
        """Takes it from that part, then from the newest of the same cause, then from any that is not allocated."""
        self._parts.setdefault(likeliest, 0)
        same_cause = (part for part in reversed(self._parts) if part[0] == likeliest[0])
        others = (part for part in reversed(self._parts) if part[0] not in REQUESTED)
        for part in chain([likeliest], same_cause, others):
            taken = max(0, min(size, self._parts[part]))
            self._parts[part] -= taken
            size -= taken
            if not size:
                return
        self._parts[likeliest] -= size
