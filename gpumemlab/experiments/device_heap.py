"""malloc inside kernels: how much of the heap is usable, what it costs, and the minimum limit for a launch."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from ..device.handle import MAX_THREADS
from ..device.probes.heap import PROCESSES, measure_heap
from ..device.workers import Session
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import KiB, MiB, exact_size, format_size
from ..plots.text import counted
from .definition import Experiment, Measurement, Parameters
from .result import public_function
from .rows import bar_plot

CODE = """\
#include <cuda_runtime.h>

// Call it before the first kernel that calls malloc.
cudaError_t set_heap_limit() {
    return cudaDeviceSetLimit(cudaLimitMallocHeapSize, LIMIT_BYTES);
}"""


class HeapParameters(Parameters):
    threads: Count = Field(default=8, ge=1, le=MAX_THREADS, description="how many threads each allocate one block")
    block_size: PositiveSize = Field(default=3_686_400, description="what each thread asks malloc for")
    block_sizes: Annotated[list[PositiveSize], Listed] = Field(
        default=[16, 128, 400, KiB, 2 * KiB, 4 * KiB, 16 * KiB, 32 * KiB, 64 * KiB, 256 * KiB, MiB],
        min_length=1,
        max_length=200,
        description="the sizes with which the default heap is filled",
    )


def measure(session: Session, parameters: HeapParameters) -> Measurement:
    """How large must the heap be for malloc in a kernel?

    This finds the minimum limit at which `threads` threads each get `block_size`, as `gpu.least_heap` does. It also
    measures how much of the default heap is usable with each of `block_sizes`.
    """
    threads = parameters.threads
    size = parameters.block_size
    survey = measure_heap(session, threads, size, parameters.block_sizes)
    default = survey.default
    minimum = survey.least
    found = Measurement(skipped=survey.skipped, profile={"heap": survey.rules})
    found.findings = {"failed_at_default": default.failed, "least_heap_bytes": minimum.limit if minimum else None}
    for block, count in survey.capacities.items():
        share = round(count * block / default.limit, 6)
        found.add("capacity", heap_bytes=default.limit, block_bytes=block, blocks=count, usable_share=share)
    for trial in survey.trials:
        found.add("limits", heap_bytes=trial.limit, failed_threads=trial.failed, cost_bytes=trial.cost)

    launch = f"{counted(threads, 'thread')} to malloc {exact_size(size)} each"
    at_default = f"at the default of {exact_size(default.limit)}, {counted(default.failed, 'allocation')} failed"
    if minimum:
        limit = minimum.limit
        found.say(f"For {launch}, the heap limit must be {limit:,} B ({format_size(limit)}); {at_default}", "limits")
        found.advice = [
            "Set the limit before the first kernel that calls malloc, and check every pointer for null."
            if default.failed
            else "The default limit is enough. Set a lower one only to save memory.",
            f"With cupy.cuda's runtime, call runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, {limit}).",
        ]
        found.code = CODE.replace("LIMIT_BYTES", str(limit))
    else:
        found.say(f"Cannot tell the heap limit for {launch}; {at_default}", "limits")
        found.unanswered = "no limit that was tried works"
    shares = [row["usable_share"] for row in found.rows("capacity")]
    found.say(f"By block size, {min(shares):.0%} to {max(shares):.0%} of the default heap is usable", "usable-share")
    return found


# Bars and not a line: the capacity is a staircase, so nothing may be read between two sizes.
USABLE_SHARE = bar_plot("usable-share", "capacity", "usable share", "blocks of {block_bytes:exact}", usable_share="")
LIMITS = bar_plot("limits", "limits", "threads whose malloc failed", "limit of {heap_bytes:exact}", failed_threads="")
EXPERIMENT = Experiment("device-heap", HeapParameters, measure, [USABLE_SHARE, LIMITS], LIMITS, processes=PROCESSES)
device_heap = public_function(EXPERIMENT)
