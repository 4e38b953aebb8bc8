"""The account that `trace` measured, in words: a process's peak on one GPU, split by cause."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ...model.sizes import MiB, format_size
from ...model.trace import AccountRow
from ...plots.answer import Row


class Cause(NamedTuple):
    name: str
    fix: str  # for the table
    advice: str = ""  # for a large part


CAUSES = {
    "pool": Cause("the memory pool", "see below"),
    "allocations": Cause("allocations", "notebook buffer-sizing"),
    "waste": Cause(
        "waste in allocations",
        "notebook allocation-sweep",
        "Allocations are rounded up to pages, and cudaMallocAsync's pool keeps what is freed: "
        "use fewer and larger blocks, or call cudaMemPoolTrimTo.",
    ),
    "context": Cause("the CUDA context", "one process per GPU"),
    "stacks": Cause(
        "kernel stacks",
        "notebook device-heap",
        "The driver reserves the largest kernel's stack for every thread that the GPU can run, whatever the grid: "
        "move large local arrays to global memory, or lower cudaLimitStackSize after the kernel.",
    ),
    "heap": Cause(
        "the device heap",
        "notebook device-heap",
        "The first kernel that calls malloc takes the whole of cudaLimitMallocHeapSize: lower that limit.",
    ),
    "modules": Cause(
        "modules and globals",
        "smaller __device__ arrays",
        "A module's code and all its __device__ variables are loaded when it is first used: "
        "allocate large tables with cudaMalloc, and leave CUDA_MODULE_LOADING at LAZY.",
    ),
    "arrays": Cause("CUDA arrays", "cudaFreeArray sooner"),
    "graphs": Cause(
        "CUDA graphs",
        "cudaDeviceGraphMemTrim",
        "What a graph allocates stays reserved after it has run, until cudaDeviceGraphMemTrim.",
    ),
    "streams": Cause("streams and events", "reuse a few"),
    "unexplained": Cause("unexplained", ""),
}
LARGE_BYTES = 128 * MiB
LARGE_SHARE = 0.1
NOT_MEASURED = "NVML has no figure for this process alone, as on MIG or WSL, under MPS, or in some containers."


class Account:
    """Beside the parts, the stored rows may have a sentence under `failure` and one under `partial`."""

    def __init__(self, stored: Sequence[AccountRow]) -> None:
        sentences = {row.cause: row.where for row in stored}
        self.failure = sentences.get("failure", "")  # an out-of-memory error that the trace's own rows do not show
        self.partial = sentences.get("partial", "")  # why the recording does not cover the whole run

        self._parts = sorted((row for row in stored if row.cause in CAUSES), key=lambda row: -row.size)
        sizes: Counter[str] = Counter()
        for row in self._parts:
            sizes[row.cause] += row.size
        self.by_cause = dict(sizes.most_common())
        self.peak_bytes = sizes.total()  # 0 where nothing was measured
        # What the process took beside the allocations that a replay of its trace covers.
        replayed = sizes["waste"] + (sizes["pool"] or sizes["allocations"])
        self.outside_bytes = self.peak_bytes - replayed if self.peak_bytes else None

    @property
    def headline(self) -> str:
        if self.peak_bytes:
            cause, size = next(iter(self.by_cause.items()))
            largest = f"{format_size(size)} of it for {CAUSES[cause].name}"
            sentences = [f"The process's measured peak is {format_size(self.peak_bytes)}, {largest}.", self.partial]
        else:
            sentences = ["Cannot tell the process's peak.", self.partial or NOT_MEASURED]
        return " ".join(filter(None, [*sentences, self.failure]))

    @property
    def rows(self) -> list[Row]:
        return [
            {
                "cause": CAUSES[cause].name,
                "size_bytes": size,
                "share": size / self.peak_bytes,
                "fix": CAUSES[cause].fix,
                "where": self._where(cause),
            }
            for cause, size in self.by_cause.items()
        ]

    @property
    def advice(self) -> list[str]:
        large = max(LARGE_BYTES, LARGE_SHARE * self.peak_bytes)
        return [CAUSES[cause].advice for cause, size in self.by_cause.items() if size >= large and CAUSES[cause].advice]

    def _where(self, cause: str) -> str:
        largest, *others = (row for row in self._parts if row.cause == cause)
        return f"{format_size(largest.size)} from {largest.where}" if others else largest.where
