"""malloc inside kernels: what the heap holds, what it costs, and the least limit for a launch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from ..device.session import Session
from ..device.steps.heap_limit import MAX_THREADS, PROCESSES, HeapSurvey, Trial, measure_heap
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import KiB, MiB, ceil_div, exact_size, format_size
from ..plots.colours import BLUE, ORANGE
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars, share_axis
from .common.parameters import Amount, Amounts, Common, Parameters
from .definition import Experiment, Measurement, Overlay, Plot, Runs
from .overlay import size_bars, span
from .result import Result, run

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
    threads: Count = Field(
        default=8, ge=1, le=MAX_THREADS, description="how many blocks are held at once, one a thread"
    )
    block_size: PositiveSize = Field(default=3_686_400, description="what each thread asks malloc for")
    block_sizes: Annotated[list[PositiveSize], Listed] = Field(
        default=[16, 128, 400, KiB, 2 * KiB, 4 * KiB, 16 * KiB, 32 * KiB, 64 * KiB, 256 * KiB, MiB],
        min_length=1,
        max_length=200,
        description="the sizes with which the default heap is filled",
    )


def device_heap(
    device: object = "auto",
    *,
    threads: Amount = 8,
    block_size: Amount = 3_686_400,
    block_sizes: Amounts = "16, 128, 400, 1 KiB, 2 KiB, 4 KiB, 16 KiB, 32 KiB, 64 KiB, 256 KiB, 1 MiB",
    **common: Unpack[Common],
) -> Result:
    """How large must the heap be for malloc in a kernel?

    Finds the least limit at which `threads` threads each get `block_size`, and how much of the default heap each of
    `block_sizes` can use.
    """
    return run(EXPERIMENT, device, threads=threads, block_size=block_size, block_sizes=block_sizes, **common)


# The measurement


def measure(session: Session, parameters: HeapParameters) -> Measurement:
    threads, size = parameters.threads, parameters.block_size
    survey = measure_heap(session, threads, size, parameters.block_sizes)
    default, least = survey.default, survey.least
    found = Measurement(skipped=survey.skipped)
    found.findings = {"failed_at_default": default.failed, "least_heap_bytes": least.limit if least else None}
    if survey.rules:
        found.profile["heap"] = survey.rules
    for block, count in survey.capacities.items():
        share = round(count * block / default.limit, 6)
        found.add("capacity", heap_bytes=default.limit, block_bytes=block, blocks=count, usable_share=share)
    for trial in survey.trials:
        found.add("limits", heap_bytes=trial.limit, failed_threads=trial.failed, cost_bytes=trial.cost)

    found.summary.append(
        f"At the default limit of {exact_size(default.limit)}, {default.failed:,} of {threads:,} threads fail to get "
        f"{exact_size(size)}."
    )
    found.advice = [
        "Set the limit before the first kernel that calls malloc, and check every pointer for null.",
        "Thrust called inside a kernel takes its scratch space from this heap. Replace nested sorts with one "
        "cub::DeviceSegmentedSort, whose scratch space you allocate yourself.",
    ]
    if least:
        found.summary.append(_least_sentence(survey, least))
        found.advice.append(
            f"With cupy.cuda's runtime, call runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, {least.limit})."
        )
        found.code = CODE.replace("LIMIT_BYTES", str(least.limit))
    else:
        found.unanswered = "the least limit could not be found"
    shares = span([row["usable_share"] for row in found.rows("capacity")], "{:.0%}".format)
    found.summary.append(f"By block size, {shares} of the default heap is usable.")
    return found


def _least_sentence(survey: HeapSurvey, least: Trial) -> str:
    at_minimum = least.limit <= survey.minimum_bytes
    proof = "it is the driver's minimum" if at_minimum else f"{exact_size(survey.step_bytes)} less fails"
    text = f"The least limit that serves them all is {least.limit:,} B: it passes, and {proof}."
    if least.cost is not None:
        text += f" It costs {format_size(least.cost)} of device memory."
    return text


# The plots


def usable_share(capacity: DataFrame, ax: Axes) -> Axes:
    """Bars, not a line: capacity is a staircase, and nothing may be read between two sizes."""
    places = range(len(capacity))
    bars = ax.bar(places, capacity.usable_share, color=BLUE)
    stride = ceil_div(len(capacity), MOST_LABELS)
    if stride == 1:
        ax.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=9)
    ax.set_xticks(places[::stride], list(map(format_size, capacity.block_bytes[::stride])), rotation=30, ha="right")
    share_axis(ax)
    lowest = capacity.loc[capacity.usable_share.idxmin()]
    heap = format_size(lowest.heap_bytes)
    title = f"Blocks of {format_size(lowest.block_bytes)} can use {lowest.usable_share:.0%} of the {heap} heap"
    return finish(ax, title, "block size", "usable share")


def limits(trials: DataFrame, ax: Axes) -> Axes:
    names = []
    for trial in trials.itertuples():
        outcome = f"{trial.failed_threads:,} failed" if trial.failed_threads else "all pass"
        names.append(f"{trial.heap_bytes:,} B\n{outcome}")
    series = {"limit": dict(zip(names, trials.heap_bytes, strict=True))}
    if trials.cost_bytes.notna().all():
        series["cost in device memory"] = dict(zip(names, trials.cost_bytes, strict=True))
    grouped_bars(ax, series, [BLUE, ORANGE])
    byte_axis(ax, "x", ticks=5)
    passed = trials.heap_bytes[trials.failed_threads == 0]
    title = f"The least limit that passes is {passed.min():,} B" if len(passed) else "No limit that was tried passes"
    return finish(ax, title, grid="x")


def least_limits(runs: Runs, ax: Axes) -> Axes:
    passes, fails = "least limit that passes", "largest limit that fails"
    series = {}
    for label, trials in runs.items():
        failed = trials.failed_threads > 0
        edges = {}
        if not failed.all():
            edges[passes] = trials.heap_bytes[~failed].min()
        if failed.any():
            edges[fails] = trials.heap_bytes[failed].max()
        series[label] = edges
    least = [edges[passes] for edges in series.values() if passes in edges]
    title = f"The least limit that passes is {span(least)}" if least else "No limit that was tried passes"
    return size_bars(ax, series, title, "heap limit")


EXPERIMENT = Experiment(
    "device-heap",
    "How large must the heap be for malloc in a kernel?",
    HeapParameters,
    measure,
    plots={
        "usable-share": Plot(usable_share, ["capacity"]),
        "limits": Plot(limits, ["limits"], lambda trials: bars_height(2 * len(trials))),
    },
    overlay=Overlay(least_limits, "limits"),
    processes=PROCESSES,
)
