"""malloc inside kernels: how much of the heap is usable, what it costs, and the minimum limit for a launch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.handle import MAX_THREADS
from ..device.probes.heap import PROCESSES, measure_heap
from ..device.workers import Session
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import KiB, MiB, ceil_div, exact_size, format_size
from ..plots.colours import BLUE, ORANGE
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars, share_axis
from ..plots.text import counted, percent
from .definition import Experiment, Measurement, Parameters, Plot
from .overlay import bars_overlay, span
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

MOST_LABELS = 18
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
    """The steps are those of `gpu.least_heap`, as each limit must be tried in a process of its own."""
    threads, size = parameters.threads, parameters.block_size
    survey = measure_heap(session, threads, size, parameters.block_sizes)
    default, minimum = survey.default, survey.least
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
        found.summary.append(f"For {launch}, the heap limit must be {format_size(limit)}; {at_default}.")
        proof = (
            "is the driver's minimum"
            if limit <= survey.minimum_bytes
            else f"{exact_size(survey.step_bytes)} less fails"
        )
        found.summary.append(f"A limit of {limit:,} B works, and {proof}.")
        if minimum.cost is not None:
            found.summary.append(f"That heap takes {format_size(minimum.cost)} of GPU memory.")
        found.advice = [
            "Set the limit before the first kernel that calls malloc, and check every pointer for null."
            if default.failed
            else "The default limit is enough. Set a lower one only to save memory.",
            f"With cupy.cuda's runtime, call runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, {limit}).",
        ]
        found.code = CODE.replace("LIMIT_BYTES", str(limit))
    else:
        found.summary.append(f"Cannot tell the heap limit for {launch}; {at_default}.")
        found.unanswered = "no limit that was tried works"
    shares = span([row["usable_share"] for row in found.rows("capacity")], percent)
    found.summary.append(f"Depending on the block size, {shares} of the default heap is usable.")
    return found


def usable_share(capacity: DataFrame, ax: Axes) -> Axes:
    """Draw bars, not a line: the capacity is a staircase, so nothing may be read between two sizes."""
    places = capacity.index
    bars = ax.bar(places, capacity.usable_share, color=BLUE)
    stride = ceil_div(len(capacity), MOST_LABELS)
    if stride == 1:
        ax.bar_label(bars, fmt=percent, padding=2, fontsize=9)
    ax.set_xticks(places[::stride], list(map(format_size, capacity.block_bytes[::stride])), rotation=30, ha="right")
    share_axis(ax)
    lowest = capacity.loc[capacity.usable_share.idxmin()]
    heap = format_size(lowest.heap_bytes)
    title = f"Blocks of {format_size(lowest.block_bytes)} can use {percent(lowest.usable_share)} of the {heap} heap"
    return finish(ax, title, "block size", "usable share")


def limits(trials: DataFrame, ax: Axes) -> Axes:
    names = [f"{trial.heap_bytes:,} B\n{trial.failed_threads:,} failed" for trial in trials.itertuples()]
    trials = trials.set_axis(names)
    series = {"limit": dict(trials.heap_bytes)}
    if trials.cost_bytes.notna().all():
        series["cost in GPU memory"] = dict(trials.cost_bytes)
    grouped_bars(ax, series, [BLUE, ORANGE])
    byte_axis(ax, "x", ticks=5)
    which, limit = _deciding_limit(trials).popitem()
    return finish(ax, f"The {which} is {limit:,} B", grid="x")


def _deciding_limit(trials: DataFrame) -> dict[str, float]:
    working = trials.heap_bytes[trials.failed_threads == 0]
    if working.empty:
        return {"largest limit that failed": trials.heap_bytes.max()}
    return {"minimum heap limit": working.min()}


EXPERIMENT = Experiment(
    "device-heap",
    "How large must the heap be for malloc in a kernel?",
    HeapParameters,
    measure,
    plots={
        "usable-share": Plot(usable_share, ["capacity"]),
        "limits": Plot(limits, ["limits"], lambda trials: bars_height(2 * len(trials))),
    },
    overlay=bars_overlay("limits", _deciding_limit, "The {first} is {span}", "heap limit"),
    processes=PROCESSES,
)
device_heap = public_function(EXPERIMENT)
