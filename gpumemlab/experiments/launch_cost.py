"""The memory that is gone before the first array, and what a stack limit, a heap and cuFFT plans would add to that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.handle import GPU
from ..device.probes.heap import first_use
from ..device.probes.largest import measure_regions
from ..device.probes.launch import context_fields, measure_launch
from ..device.probes.rules import find_rules
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.profile import fft_key
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import KiB, MiB, exact_size, format_size
from ..plots.colours import BLUE, GREEN, GREY, ORANGE, PINK
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot
from .overlay import bars_overlay
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

UNAVOIDABLE = ["driver reserve", "context", "first kernel", "withheld", "unexplained"]
COMPLEX64_BYTES = 8


class LaunchParameters(Parameters):
    stack: PositiveSize = Field(default=8 * KiB, le=512 * KiB, description="the stack limit of each thread")
    heap: PositiveSize = Field(default=8 * MiB, description="the limit of the device heap")
    fft_lengths: Annotated[list[Annotated[Count, Field(ge=1, lt=2**31)]], Listed] = Field(
        default=[1_048_576, 1_000_003], max_length=20, description="one complex64 plan for each"
    )
    fft_batch: Count = Field(default=16, ge=1, lt=2**31, description="transforms in each plan")


def _unavoidable(gpu: GPU, found: Measurement) -> None:
    """Go from the GPU's total down to what a process that has run one kernel can allocate."""
    startup, context = gpu.startup, gpu.startup.context_bytes
    total = startup.total_bytes + (startup.driver_reserve_bytes or 0)
    parts = {
        "driver reserve": startup.driver_reserve_bytes,
        "other processes": startup.other_bytes or None,
        "context": context,
    }
    found.profile = context_fields(gpu)
    found.findings = {"context_bytes": context, "every_process_bytes": None, "stack_threads": None}
    if context is None:
        found.skipped["context"] = "free memory cannot be read before the context exists"
        found.unanswered = "cannot tell what the context costs on this GPU"
    with found.step("first kernel"):
        launch = found.profile["launch"] = measure_launch(gpu)
        parts["first kernel"] = launch.first_kernel_bytes
        found.findings["stack_threads"] = launch.stack_threads
        if context is not None:
            found.findings["every_process_bytes"] = context + launch.first_kernel_bytes

    end, left = "free", gpu.free_memory()
    with found.step("withheld"):
        gpu.require_fill()
        _, fields = measure_regions(gpu, find_rules(gpu, "malloc").page_bytes)
        parts["withheld"] = fields["withheld_bytes"]
        end, left = "allocatable", left - fields["withheld_bytes"]
    known = {part: size for part, size in parts.items() if size is not None}
    known |= {"unexplained": total - sum(known.values()) - left, end: left}
    for part, size in known.items():
        found.add("waterfall", part=part, size_bytes=size)
    found.findings |= {"card_bytes": total, f"{end}_bytes": left}


def _options(gpu: GPU, parameters: LaunchParameters, found: Measurement) -> None:
    with found.step("heap"):
        limit = gpu.set_limit("heap", parameters.heap)
        module, heap = first_use(gpu)
        found.add("options", part="kernel that calls malloc", size_bytes=module)
        found.add("options", part=f"heap of {format_size(limit)}", size_bytes=heap)
    with found.step("stack"):
        stack = gpu.run(GPU.set_limit, "stack", parameters.stack).used_bytes
        found.add("options", part=f"stack of {exact_size(parameters.stack)} a thread", size_bytes=stack)
        if stack > 0:
            found.advice.append("Raise the stack limit only as far as your kernels need.")

    before, batch, workspaces = gpu.free_memory(), parameters.fft_batch, {}
    for length in dict.fromkeys(parameters.fft_lengths):
        part = f"FFT of {batch:,} × {length:,}"
        gpu.progress(0.5, f"planning the {part}")
        with found.step(part):
            workspace = workspaces[fft_key(length, batch)] = gpu.plan_fft(length, batch, keep=True)
            found.add("options", part=part, size_bytes=workspace)
            if workspace > 2 * length * batch * COMPLEX64_BYTES:
                found.advice.append(f"Pad the {part} to a length made of small primes, which needs less workspace.")
    if workspaces:
        found.profile["fft_work_bytes"] = workspaces
        beyond = before - gpu.free_memory() - sum(workspaces.values())
        found.add("options", part="FFT plans, beyond workspaces", size_bytes=beyond)
    costs = [row["size_bytes"] for row in found.rows("options")]
    found.findings["options_bytes"] = sum(costs) if costs else None


def _measure(gpu: GPU, parameters: LaunchParameters) -> Measurement:
    found = Measurement()
    _unavoidable(gpu, found)
    _options(gpu, parameters, found)
    return found


def _own_costs(found: Measurement) -> list[Row]:
    """Return the figures that must repeat when another process shares the GPU."""
    return [row for row in found.rows("waterfall") if row["part"] in UNAVOIDABLE] + found.rows("options")


def measure(session: Session, parameters: LaunchParameters) -> Measurement:
    found = retry_if_disturbed(session, lambda: session.run(_measure, parameters), key=_own_costs)
    *costs, end = found.rows("waterfall")
    total, left = found.findings["card_bytes"], end["size_bytes"]
    parts = ", ".join(f"{row['part']} {format_size(row['size_bytes'])}" for row in costs if row["size_bytes"])
    found.summary.append(
        f"{format_size(total - left)} of {format_size(total)} is gone before the first array ({parts or 'nothing'}), "
        f"and {format_size(left)} is {end['part']}."
    )
    if each := found.findings["every_process_bytes"]:
        found.summary.append(f"Every process uses {format_size(each)} for its context and its first kernel.")
        found.advice.append(f"Use one process for each GPU where you can: each further one takes {format_size(each)}.")
    if found.rows("options"):
        largest = max(found.rows("options"), key=lambda row: row["size_bytes"])
        found.summary.append(
            f"{_options_total(found.findings['options_bytes'])}, in a process that used them all. "
            f"The largest is the {largest['part']}, at {format_size(largest['size_bytes'])}."
        )
    if threads := found.findings["stack_threads"]:
        found.summary.append(
            f"Whatever the grid, the stack is reserved for {threads:,} threads: {format_size(threads * KiB)} a KiB."
        )
    return found


def _options_total(size: int) -> str:
    # A stack limit under the default gives memory back.
    return f"The options tried here would {'save' if size < 0 else 'add'} {format_size(abs(size))}"


def waterfall(table: DataFrame, ax: Axes) -> Axes:
    """The axis starts just under what is left, or no step could be seen."""
    total, left = table.size_bytes.sum(), table.size_bytes.iloc[-1]
    steps, gone = table.iloc[:-1], total - left
    names, sizes = ["total", *table.part], [total, *table.size_bytes]
    starts = [0, *(total - steps.size_bytes.cumsum()), 0]
    colours = [BLUE, *(GREY if part == "unexplained" else ORANGE for part in steps.part), GREEN]
    bars = ax.barh(names, sizes, 0.7, starts, color=colours, edgecolor=colours, linewidth=0.6)
    ax.bar_label(bars, list(map(format_size, sizes)), padding=4, fontsize=9)
    low = max(0, left - gone // 4)
    ax.set_xlim(low, total + 0.16 * max(1, total - low))
    ax.invert_yaxis()
    byte_axis(ax, "x")
    meaning = "memory left (the axis does not start at 0)" if low else "memory left"
    return finish(ax, f"{format_size(gone)} is gone before the first array", meaning, grid="x")


def options(table: DataFrame, ax: Axes) -> Axes:
    grouped_bars(ax, {"cost": dict(table.set_index("part").size_bytes)}, [PINK])
    byte_axis(ax, "x")
    title = _options_total(table.size_bytes.sum())
    return finish(ax, title, "taken only in a process that uses it", grid="x", legend=False)


def _gone(waterfall: DataFrame) -> dict[str, float]:
    parts = waterfall.set_index("part").size_bytes.filter([*UNAVOIDABLE, "other processes"])
    return {"in all": parts.sum(), **parts}


EXPERIMENT = Experiment(
    "launch-cost",
    "What is gone before the first array?",
    LaunchParameters,
    measure,
    plots={
        "waterfall": Plot(waterfall, ["waterfall"], lambda table: bars_height(1 + 2 * len(table))),
        "options": Plot(options, ["options"], lambda table: bars_height(len(table))),
    },
    overlay=bars_overlay("waterfall", _gone, "{span} is gone before the first array", "memory"),
)
launch_cost = public_function(EXPERIMENT)
