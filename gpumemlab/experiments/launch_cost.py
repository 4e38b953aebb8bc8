"""The memory that is gone before the first array, and what a program's options would add to that."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from ..device.base import Device
from ..device.session import Session
from ..device.steps.filling import measure_regions
from ..device.steps.heap import first_use
from ..device.steps.holding import steady
from ..device.steps.launch import context_fields, measure_launch
from ..device.steps.rules import find_rules
from ..model.profile import fft_key
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import KiB, MiB, exact_size, format_size
from ..plots.colours import BLUE, GREEN, GREY, ORANGE, PINK
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars
from .common.parameters import Amount, Amounts, Common, Distinct, Parameters
from .definition import Experiment, Measurement, Overlay, Plot, Row, Runs
from .overlay import size_bars, span
from .result import Result, run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

NEIGHBOURS, UNEXPLAINED = "other processes", "unexplained"
UNAVOIDABLE = ["driver reserve", "context", "first kernel", "withheld", UNEXPLAINED]


class LaunchParameters(Parameters):
    stack: PositiveSize = Field(default=8 * KiB, le=512 * KiB, description="the stack limit, per thread")
    heap: PositiveSize = Field(default=8 * MiB, description="the device heap's limit")
    fft_lengths: Annotated[list[Annotated[Count, Field(ge=1, lt=2**31)]], Listed, Distinct] = Field(
        default=[1_048_576, 1_000_003], max_length=20, description="one complex64 plan for each"
    )
    fft_batch: Count = Field(default=16, ge=1, lt=2**31, description="transforms per plan")


def launch_cost(
    device: object = "auto",
    *,
    stack: Amount = "8 KiB",
    heap: Amount = "8 MiB",
    fft_lengths: Amounts = (1_048_576, 1_000_003),
    fft_batch: Amount = 16,
    **common: Unpack[Common],
) -> Result:
    """What is gone before the first array?

    Measures what every process pays, and then what these options would add: a `stack` limit, a device `heap`, and a
    cuFFT plan of `fft_batch` transforms for each of `fft_lengths`.
    """
    return run(EXPERIMENT, device, stack=stack, heap=heap, fft_lengths=fft_lengths, fft_batch=fft_batch, **common)


# The measurement


def _unavoidable(device: Device, found: Measurement) -> None:
    """From the whole card down to what a process that has run one kernel can allocate."""
    startup = device.startup
    card = startup.total_bytes + (startup.driver_reserve_bytes or 0)
    parts = {
        "driver reserve": startup.driver_reserve_bytes,
        NEIGHBOURS: startup.other_bytes or None,
        "context": startup.context_bytes,
    }
    found.profile = context_fields(device)
    found.findings = {"context_bytes": startup.context_bytes, "every_process_bytes": None, "stack_threads": None}
    if startup.context_bytes is None:
        found.skipped["context"] = "there is no figure for free memory before the context"
        found.unanswered = "the context's cost cannot be told on this device"
    with found.step("first kernel"):
        launch = measure_launch(device)
        found.profile["launch"] = launch
        parts["first kernel"] = launch.first_kernel_bytes
        found.findings["stack_threads"] = launch.stack_threads
        if startup.context_bytes is not None:
            found.findings["every_process_bytes"] = startup.context_bytes + launch.first_kernel_bytes

    end, left = "free", device.free_memory()
    with found.step("withheld"):
        device.require_fill()
        _, fields = measure_regions(device, find_rules(device, "malloc"))
        parts["withheld"] = fields["withheld_bytes"]
        end, left = "allocatable", left - fields["withheld_bytes"]
    known = {part: size for part, size in parts.items() if size is not None}
    known[UNEXPLAINED] = card - sum(known.values()) - left
    for part, size in [*known.items(), (end, left)]:
        found.add("waterfall", part=part, size_bytes=size)
    found.findings |= {"card_bytes": card, f"{end}_bytes": left}


def _options(device: Device, parameters: LaunchParameters, found: Measurement) -> None:
    with found.step("heap"):
        device.set_limit("heap", parameters.heap)
        module, heap = first_use(device)
        found.add("options", part="kernel that calls malloc", size_bytes=module)
        found.add("options", part=f"heap of {format_size(device.limit('heap'))}", size_bytes=heap)
    with found.step("stack"):
        before = device.free_memory()
        device.set_limit("stack", parameters.stack)
        part = f"stack of {exact_size(parameters.stack)} a thread"
        found.add("options", part=part, size_bytes=before - device.free_memory())

    before, work_areas = device.free_memory(), {}
    for length in parameters.fft_lengths:
        device.progress(0.5, f"planning an FFT of length {length:,}")
        part = f"FFT of {parameters.fft_batch:,} × {length:,}"
        with found.step(part):
            work = device.plan_fft(length, parameters.fft_batch, keep=True)
            work_areas[fft_key(length, parameters.fft_batch)] = work
            found.add("options", part=part, size_bytes=work)
    if work_areas:
        found.profile["fft_work_bytes"] = work_areas
        beyond = before - device.free_memory() - sum(work_areas.values())
        found.add("options", part="FFT plans, beyond work areas", size_bytes=beyond)
    costs = [row["size_bytes"] for row in found.rows("options")]
    found.findings["options_bytes"] = sum(costs) if costs else None


def _measure(device: Device, parameters: LaunchParameters) -> Measurement:
    found = Measurement()
    _unavoidable(device, found)
    _options(device, parameters, found)
    return found


def _own_costs(found: Measurement) -> list[Row]:
    """What must repeat beside another process."""
    return [row for row in found.rows("waterfall") if row["part"] in UNAVOIDABLE] + found.rows("options")


def _options_total(size: int) -> str:
    """A stack limit under the default gives memory back."""
    return f"The options tried here would {'save' if size < 0 else 'add'} {format_size(abs(size))}"


def measure(session: Session, parameters: LaunchParameters) -> Measurement:
    found = steady(session, lambda: session.fresh(_measure, parameters), key=_own_costs)
    findings = found.findings
    *costs, end = found.rows("waterfall")
    card, left = findings["card_bytes"], end["size_bytes"]
    parts = ", ".join(f"{row['part']} {format_size(row['size_bytes'])}" for row in costs if row["size_bytes"])
    found.summary.append(
        f"Of the card's {format_size(card)}, {format_size(left)} is {end['part']}, and {format_size(card - left)} is "
        f"gone before the first array: {parts or 'nothing'}."
    )
    if findings["every_process_bytes"] is not None:
        each = format_size(findings["every_process_bytes"])
        found.summary.append(f"Every process pays {each} for its context and its first kernel.")
    if found.rows("options"):
        largest = max(found.rows("options"), key=lambda row: row["size_bytes"])
        found.summary.append(
            f"{_options_total(findings['options_bytes'])}, in a process that used them all. "
            f"The dearest is the {largest['part']}, {format_size(largest['size_bytes'])}."
        )
    if findings["stack_threads"]:
        found.summary.append(
            f"The stack limit is reserved for {findings['stack_threads']:,} threads whatever the grid: "
            f"{format_size(findings['stack_threads'] * KiB)} for each KiB."
        )
    found.advice = [
        "Use one process per GPU where you can, and raise the stack limit only as far as your kernels need.",
        "Pad an FFT to a length made of small primes; a large prime factor multiplies its work area.",
    ]
    return found


# The plots


def waterfall(table: DataFrame, ax: Axes) -> Axes:
    """The axis starts just under what is left, or no step could be seen."""
    card, left = table.size_bytes.sum(), table.size_bytes.iloc[-1]
    steps, gone = table.iloc[:-1], card - left
    sizes = [card, *steps.size_bytes, left]
    starts = [0, *(card - steps.size_bytes.cumsum()), 0]
    colours = [BLUE, *(GREY if part == UNEXPLAINED else ORANGE for part in steps.part), GREEN]
    bars = ax.barh(range(len(sizes)), sizes, 0.7, starts, color=colours, edgecolor=colours, linewidth=0.6)
    ax.bar_label(bars, list(map(format_size, sizes)), padding=4, fontsize=9)
    ax.set_yticks(range(len(sizes)), ["the card", *table.part])
    low = max(0, left - gone // 4)
    ax.set(xlim=(low, card + 0.16 * max(1, card - low)), ylim=(len(sizes) - 0.5, -0.5))
    byte_axis(ax, "x")
    meaning = "memory left (the axis does not start at 0)" if low else "memory left"
    return finish(ax, f"{format_size(gone)} is gone before the first array", meaning, grid="x")


def options(table: DataFrame, ax: Axes) -> Axes:
    grouped_bars(ax, {"cost": dict(zip(table.part, table.size_bytes, strict=True))}, [PINK])
    byte_axis(ax, "x")
    title = _options_total(table.size_bytes.sum())
    return finish(ax, title, "paid only by a process that uses it", grid="x", legend=False)


def unavoidable_parts(runs: Runs, ax: Axes) -> Axes:
    series = {}
    for label, table in runs.items():
        rows = table[table.part.isin([*UNAVOIDABLE, NEIGHBOURS])]
        series[label] = {"in all": rows.size_bytes.sum(), **dict(zip(rows.part, rows.size_bytes, strict=True))}
    totals = span([parts["in all"] for parts in series.values()])
    return size_bars(ax, series, f"{totals} is gone before the first array", "memory")


EXPERIMENT = Experiment(
    "launch-cost",
    "What is gone before the first array?",
    LaunchParameters,
    measure,
    plots={
        "waterfall": Plot(waterfall, ["waterfall"], lambda table: bars_height(1 + 2 * len(table))),
        "options": Plot(options, ["options"], lambda table: bars_height(len(table))),
    },
    overlay=Overlay(unavoidable_parts, "waterfall"),
)
