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
from ..plots.colours import ORANGE
from ..plots.marks import byte_axis, finish
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot
from .result import public_function
from .rows import bar_plot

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
    startup = gpu.startup
    context = startup.context_bytes
    total = startup.total_bytes + (startup.driver_reserve_bytes or 0)
    parts = {
        "driver reserve": startup.driver_reserve_bytes,
        "other processes": startup.other_bytes or None,
        "context": context,
    }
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

    end = "free"
    left = gpu.free_memory()
    with found.step("withheld"):
        gpu.require_fill()
        _, fields = measure_regions(gpu, find_rules(gpu, "malloc").page_bytes)
        parts["withheld"] = fields["withheld_bytes"]
        end = "allocatable"
        left -= fields["withheld_bytes"]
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

    before = gpu.free_memory()
    batch = parameters.fft_batch
    workspaces = {}
    for length in dict.fromkeys(parameters.fft_lengths):
        part = f"FFT of {batch:,} × {length:,}"
        with found.step(part):
            workspace = workspaces[fft_key(length, batch)] = gpu.plan_fft(length, batch, keep=True)
            found.add("options", part=part, size_bytes=workspace)
            if workspace > 2 * length * batch * COMPLEX64_BYTES:
                found.advice.append(f"Pad the {part} to a length made of small primes, which needs less workspace.")
    if workspaces:
        found.profile["fft_work_bytes"] = workspaces
        beyond = before - gpu.free_memory() - sum(workspaces.values())
        found.add("options", part="FFT plans beyond their workspaces", size_bytes=beyond)
    costs = [row["size_bytes"] for row in found.rows("options")]
    found.findings["options_bytes"] = sum(costs) if costs else None


def _measure(gpu: GPU, parameters: LaunchParameters) -> Measurement:
    found = Measurement(profile=context_fields(gpu))
    _unavoidable(gpu, found)
    _options(gpu, parameters, found)
    return found


def _own_costs(found: Measurement) -> list[Row]:
    """Return the figures that must repeat when another process shares the GPU."""
    return [row for row in found.rows("waterfall") if row["part"] in UNAVOIDABLE] + found.rows("options")


def measure(session: Session, parameters: LaunchParameters) -> Measurement:
    """What is gone before the first array?

    This measures what every process uses, and then what these options would add: a `stack` limit, a device `heap`, and
    a cuFFT plan of `fft_batch` transforms for each of `fft_lengths`.
    """
    found = retry_if_disturbed(session, session.run, _measure, parameters, key=_own_costs)
    end = found.rows("waterfall")[-1]
    total = found.findings["card_bytes"]
    left = end["size_bytes"]
    gone = f"{format_size(total - left)} of {format_size(total)} is gone before the first array"
    found.say(f"{gone}, and {format_size(left)} is {end['part']}", "waterfall")
    if each := found.findings["every_process_bytes"]:
        found.advice.append(f"Use one process for each GPU where you can: each further one takes {format_size(each)}.")
    added = found.findings["options_bytes"]  # a stack limit under the default gives memory back
    if added is not None:
        found.say(f"The options tried here would {'save' if added < 0 else 'add'} {format_size(abs(added))}", "options")
    return found


def waterfall(table: DataFrame, title: str, ax: Axes) -> Axes:
    """Draw the parts that are gone, each starting where the last one ended. The last row is what is left."""
    sizes = table.set_index("part").size_bytes.iloc[:-1]
    bars = ax.barh(sizes.index, sizes, 0.7, left=sizes.cumsum() - sizes, color=ORANGE)
    ax.bar_label(bars, sizes.map(format_size), padding=4, fontsize=9)
    ax.set_xlim(0, 1.2 * max(1, sizes.sum()))
    ax.invert_yaxis()
    byte_axis(ax, "x")
    return finish(ax, title, "memory gone so far", grid="x")


OPTIONS = bar_plot("options", "options", "taken only in a process that uses it", "{part}", size_bytes="")
EXPERIMENT = Experiment(
    "launch-cost", LaunchParameters, measure, [Plot("waterfall", "waterfall", waterfall), OPTIONS], overlay=OPTIONS
)
launch_cost = public_function(EXPERIMENT)
