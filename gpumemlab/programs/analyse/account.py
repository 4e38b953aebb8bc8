"""The account that `trace` measured, in words: a process's peak on one GPU, split by cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...model.sizes import MiB, format_size
from ...model.trace import AccountRow
from ...plots.answer import Row

# Each cause's name in the table, and its fix.
CAUSES = {
    "pool": ("the memory pool", ""),  # the rest of the answer is about this
    "allocations": ("allocations", ""),
    "waste": (
        "their waste",
        "Allocations are rounded up to pages, and a memory pool keeps what is freed: use fewer and larger blocks, or "
        "call cudaMemPoolTrimTo. The notebook allocation-sweep shows the cost of each size.",
    ),
    "context": (
        "the CUDA context",
        "Each process has a context of its own, so run one process on each GPU. "
        "The notebook largest-block shows what a context leaves free.",
    ),
    "stacks": (
        "kernel stacks",
        "The driver reserves the largest kernel's stack for every thread that the GPU can run, whatever the grid: "
        "move large local arrays to global memory, or lower cudaLimitStackSize after the kernel. "
        "The notebook device-heap shows the cost.",
    ),
    "heap": (
        "the device heap",
        "The first kernel that calls malloc takes the whole of cudaLimitMallocHeapSize: lower that limit. "
        "The notebook device-heap finds the smallest that works.",
    ),
    "modules": (
        "modules and globals",
        "A module's code and all its __device__ variables are loaded when it is first used: allocate large "
        "tables with cudaMalloc, and keep CUDA_MODULE_LOADING at LAZY.",
    ),
    "arrays": ("CUDA arrays", "Free each CUDA array with cudaFreeArray when its textures are done with."),
    "graphs": (
        "CUDA graphs",
        "What a graph allocates stays reserved after it has run: destroy the graph and call cudaDeviceGraphMemTrim.",
    ),
    "streams": ("streams and events", "Each stream and event takes GPU memory: reuse a few."),
    "unexplained": ("unexplained", ""),
}
WORTH_A_FIX_BYTES, WORTH_A_FIX_SHARE = 16 * MiB, 0.1


class Account:
    """Rows of the cause `driver` are outside the process, and those of the cause `note` hold a sentence."""

    def __init__(self, stored: Sequence[AccountRow]) -> None:
        self._parts = sorted((row for row in stored if row.cause in CAUSES), key=lambda row: -row.size)
        self.notes = [row.where for row in stored if row.cause == "note"]
        self.driver_bytes = sum(row.size for row in stored if row.cause == "driver")
        sizes: Counter[str] = Counter()
        for row in self._parts:
            sizes[row.cause] += row.size
        self.by_cause = dict(sizes.most_common())
        self._total = sizes.total()
        self.peak_bytes = self._total or None
        # What the process took beside the allocations that a replay of its trace covers.
        replayed = sizes["waste"] + (sizes["pool"] or sizes["allocations"])
        self.outside_bytes = self._total - replayed if self._total else None

    @property
    def headline(self) -> str:
        if not self._total:
            return " ".join(["Cannot tell the process's peak, as its memory could not be measured.", *self.notes])
        cause, size = next(iter(self.by_cause.items()))
        peak = f"The process's measured peak is {format_size(self._total)}"
        return " ".join([f"{peak}, with {format_size(size)} for {CAUSES[cause][0]}.", *self.notes])

    @property
    def rows(self) -> list[Row]:
        return [
            {"cause": CAUSES[cause][0], "size_bytes": size, "share": size / self._total, "where": self._where(cause)}
            for cause, size in self.by_cause.items()
        ]

    @property
    def advice(self) -> list[str]:
        worth_a_fix = max(WORTH_A_FIX_BYTES, WORTH_A_FIX_SHARE * self._total)
        return [CAUSES[cause][1] for cause, size in self.by_cause.items() if size >= worth_a_fix and CAUSES[cause][1]]

    def _where(self, cause: str) -> str:
        largest, *others = (row for row in self._parts if row.cause == cause)
        return f"{format_size(largest.size)} of it from {largest.where}" if others else largest.where
