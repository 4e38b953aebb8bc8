"""What a request really costs, by size and by allocator.

A block's cost is its share of the fall in free memory, when many blocks of its size are allocated.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.allocators import Allocator, process_groups
from ..device.handle import GPU
from ..device.probes.rules import measure_rules
from ..device.sharing import DISTURBED, retry_if_disturbed
from ..device.workers import Session
from ..model.errors import Disturbed
from ..model.rules import Rules
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import exact_size, format_size
from ..plots.colours import BLUE, GREY, ORANGE, SERIES, colours_for
from ..plots.marks import HEIGHT, MARKERS, bars_height, byte_axis, finish, grouped_bars
from ..plots.text import Row
from .definition import Experiment, Measurement, Overlay, Parameters, Plot, Runs
from .methods import Allocators
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# 1 B to 64 MiB in steps of √2, and the 400 B of a small struct.
SIZES = sorted({math.ceil(2 ** (step / 2)) for step in range(53)} | {400})
WASTEFUL = 0.25  # of a block's cost
CLOSE_UP_POINTS = 8  # with fewer sizes near a page, a close-up shows nothing
CODE = """\
#include <cuda_runtime.h>

// Many small blocks as offsets into one allocation, so that each costs its size rounded up to `alignment`.
// 16 B suits every built-in type. Use 256 B, as cudaMalloc does, for blocks that go to cuBLAS or cuDNN.
class FlatBuffer {
public:
    explicit FlatBuffer(size_t bytes) : capacity(cudaMalloc(&base, bytes) == cudaSuccess ? bytes : 0) {}
    FlatBuffer(const FlatBuffer&) = delete;
    FlatBuffer& operator=(const FlatBuffer&) = delete;
    ~FlatBuffer() { cudaFree(base); }  // frees every block at once

    // Returns nullptr when the buffer is full.
    void* allocate(size_t bytes, size_t alignment = 16) {
        const size_t offset = (used + alignment - 1) / alignment * alignment;
        if (offset > capacity || bytes > capacity - offset) return nullptr;
        used = offset + bytes;
        return static_cast<char*>(base) + offset;
    }

private:
    void* base = nullptr;
    size_t capacity, used = 0;
};"""


class SweepParameters(Parameters):
    sizes: Annotated[list[PositiveSize], Listed] = Field(
        default=[], max_length=10_000, description="empty: 53 sizes from 1 B to 64 MiB, and each allocator's edges"
    )
    allocators: Allocators = []
    small_size: PositiveSize = Field(default=400, description="the block that is compared with one flat allocation")
    small_count: Count = Field(default=10_000, ge=1, le=1_000_000, description="how many of those blocks")


def price(gpu: GPU, allocator: type[Allocator], rules: Rules, size: int) -> Row:
    """Count the blocks between two drops in free memory. Each costs its share of the first drop."""
    # After this many, the spacing of the blocks gives the rest of the count. An allocator with a model is also checked
    # against it on a random trace, so it needs fewer.
    most_counted = 128 if allocator.has_model else 8192
    with gpu.scope(allocator) as scope:
        last = scope.allocate(size)
        step = scope.used_memory()
        if step <= 0:
            raise Disturbed(DISTURBED)
        count, spacing, crosses_pages = 1, step, rules.straddles
        while block := scope.try_allocate(size):
            spacing = max(size, abs(block.address - last.address))
            if scope.used_memory() != step:
                crosses_pages = spacing < step / count  # this block began in the end of the last page
                break
            last = block
            count += 1
            if count == most_counted:
                count = step // spacing
                break
    cost = spacing if crosses_pages else round(step / count)
    wasted_share = round(1 - size / cost, 6)
    return {"cost_bytes": cost, "step_bytes": step, "blocks_per_step": count, "wasted_share": wasted_share}


def many_and_flat(gpu: GPU, allocator: type[Allocator], size: int, count: int) -> Row:
    """Allocate the same bytes as many blocks, and as one."""
    with gpu.scope(allocator) as scope:
        scope.allocate(size * count)
        flat = scope.used_memory()
    with gpu.scope(allocator) as scope:
        for _ in range(count):
            scope.allocate(size)
        return {"size_bytes": size, "count": count, "many_bytes": scope.used_memory(), "flat_bytes": flat}


def _default_sizes(rules: Rules) -> list[int]:
    """Return SIZES, and both sides of each edge where the cost is likely to jump."""
    granularity, page = rules.granule_bytes, rules.page_bytes
    edges = [granularity, 2 * granularity, page // 4, page // 2, page, 2 * page, 3 * page]
    return SIZES + [edge + beyond for edge in edges for beyond in (0, 1) if edge < SIZES[-1]]


def _sweep(gpu: GPU, allocator: type[Allocator], parameters: SweepParameters, found: Measurement) -> None:
    name, small = allocator.name, parameters.small_size
    rules = measure_rules(gpu, allocator, found.profile["allocators"])
    found.findings[name] = {"granule_bytes": rules.granule_bytes, "page_bytes": rules.page_bytes}
    sizes = parameters.sizes or _default_sizes(rules)
    costs = {}
    for size in sorted({*sizes, small}):
        with found.step(f"{name} at {exact_size(size)}"):
            row = retry_if_disturbed(gpu, partial(price, gpu, allocator, rules, size))
            costs[size] = row["cost_bytes"]
            if size in sizes:
                found.add("sweep", allocator=name, size_bytes=size, **row)
    found.findings[name]["small_cost_bytes"] = costs.get(small)
    with found.step(f"{name}, many against flat"):
        row = retry_if_disturbed(gpu, partial(many_and_flat, gpu, allocator, small, parameters.small_count))
        found.add("flat", allocator=name, **row)

    memory = "host memory" if allocator.host else "memory"
    sentence = f"{name} has a granularity of {exact_size(rules.granule_bytes)}"
    sentence += f" and takes {memory} in {exact_size(rules.page_bytes)} pages"
    if rules.medium_page_bytes:
        sentence += f" ({exact_size(rules.medium_page_bytes)} for a block just over {exact_size(rules.shared_max)})"
    found.summary.append(f"{sentence}.")


def _sweep_all(gpu: GPU, group: list[type[Allocator]], parameters: SweepParameters, found: Measurement) -> Measurement:
    for done, allocator in enumerate(group):
        gpu.progress(done / len(group), f"sweeping {allocator.name}")
        with found.step(allocator.name):
            _sweep(gpu, allocator, parameters, found)
    return found


def measure(session: Session, parameters: SweepParameters) -> Measurement:
    found = Measurement(profile={"allocators": {}})
    for group in process_groups(parameters.allocators):
        found = session.run(_sweep_all, group, parameters, found)
    found.require_findings()

    sweep, flats = found.rows("sweep"), found.rows("flat")
    if not sweep:
        found.unanswered = "none of the sizes could be measured"
    found.summary.insert(0, _small_request(found.findings, parameters.small_size))
    if sweep:
        found.summary.append(f"{_most_wasteful(sweep)}.")
    if flats:
        found.summary.append(f"{_many_against_flat(flats)}.")
    if any(row["wasted_share"] >= WASTEFUL and 4 * row["size_bytes"] > row["step_bytes"] for row in sweep):
        found.advice.append("Keep a large block at or just under a whole number of pages, a half or a third of one.")
    if any(row["many_bytes"] > row["flat_bytes"] for row in flats):
        found.advice.append("Allocate one flat buffer and hand out offsets into it, instead of many small blocks.")
        found.code = CODE
    return found


def _small_request(findings: dict[str, Row], size: int) -> str:
    by_cost: dict[int, list[str]] = {}
    for allocator, figures in findings.items():
        if figures["small_cost_bytes"]:
            by_cost.setdefault(figures["small_cost_bytes"], []).append(allocator)
    if not by_cost:
        return f"Cannot tell what a request of {exact_size(size)} costs."
    costs = "; ".join(f"{exact_size(cost)} with {', '.join(allocators)}" for cost, allocators in by_cost.items())
    return f"Each of many {exact_size(size)} requests costs {costs}."


def _most_wasteful(rows: list[Row]) -> str:
    # By bytes and by share together, as the share alone would always pick a request of 1 B.
    worst = max(rows, key=lambda row: (row["cost_bytes"] - row["size_bytes"]) * row["wasted_share"])
    cost = format_size(worst["cost_bytes"])
    return f"A request of {exact_size(worst['size_bytes'])} costs {cost} with {worst['allocator']}"


def _many_against_flat(rows: list[Row]) -> str:
    worst = max(rows, key=lambda row: row["many_bytes"] / max(1, row["flat_bytes"]))
    return (
        f"With {worst['allocator']}, {worst['count']:,} blocks of {exact_size(worst['size_bytes'])} cost "
        f"{format_size(worst['many_bytes'])}, and one flat allocation costs {format_size(worst['flat_bytes'])}"
    )


def staircase(sweep: DataFrame, ax: Axes) -> Axes:
    """Draw cost against size, with a close-up of the first few pages under the diagonal, where no cost can lie."""
    _draw_steps(sweep, ax, log=True, ticks=7)
    page = sweep.step_bytes.iloc[0]
    if sweep.size_bytes[sweep.size_bytes.between(page / 2, 4 * page)].nunique() >= CLOSE_UP_POINTS:
        ax.set_xlim(ax.get_ylim())  # the diagonal then runs from corner to corner
        close_up = ax.inset_axes((0.64, 0.08, 0.35, 0.36), xlim=(0, 3.2 * page), ylim=(0, 4.2 * page))
        _draw_steps(sweep, close_up, log=False, ticks=5)
        close_up.tick_params(labelsize=7.5)
        close_up.set_title("close-up, linear", fontsize=9)
    return finish(ax, _most_wasteful(sweep.to_dict("records")), "requested size", "cost of each block", "both")


def _draw_steps(sweep: DataFrame, ax: Axes, log: bool, ticks: int) -> None:
    """The first allocator lies on top, so the others show where they differ from it."""
    ends = [sweep.size_bytes.min() / 2, 2 * sweep.size_bytes.max()]
    ax.plot(ends, ends, ":", color=GREY, label="no waste")
    for index, (allocator, colour) in enumerate(colours_for(sweep.allocator).items()):
        rows = sweep[sweep.allocator == allocator]
        ax.plot(rows.size_bytes, rows.cost_bytes, ".-", color=colour, label=allocator, ms=4, zorder=100 - index)
    byte_axis(ax, "x", log, ticks)
    byte_axis(ax, "y", log, ticks)


def waste(sweep: DataFrame, ax: Axes) -> Axes:
    """Draw a band for each allocator, as their lines would hide one another."""
    full = 0.7  # the height of 100%, where bands are 1 apart
    ticks: dict[float, str] = {}
    for band, (allocator, colour) in enumerate(reversed(colours_for(sweep.allocator).items())):
        rows = sweep[sweep.allocator == allocator]
        tops = band + full * rows.wasted_share
        ax.fill_between(rows.size_bytes, band, tops, color=colour, alpha=0.3, linewidth=0)
        ax.plot(rows.size_bytes, tops, ".-", color=colour, linewidth=1, markersize=4)
        ax.text(1.01, band + full / 2, allocator, transform=ax.get_yaxis_transform(), va="center", fontsize=9)
        ticks |= {band: "0%", band + full / 2: "50%", band + full: "100%"}
    ax.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    byte_axis(ax, "x", log=True)
    wasteful = sweep.size_bytes[sweep.wasted_share >= WASTEFUL]
    subject = f"Requests up to {format_size(wasteful.max())} can waste" if len(wasteful) else "No request wastes"
    return finish(ax, f"{subject} a quarter of the cost or more", "requested size", "wasted share", "both")


def flat(table: DataFrame, ax: Axes) -> Axes:
    rows = table.set_index("allocator")
    grouped_bars(ax, {"many blocks": dict(rows.many_bytes), "one flat block": dict(rows.flat_bytes)}, [ORANGE, BLUE])
    byte_axis(ax, "x")
    return finish(ax, _many_against_flat(table.to_dict("records")), "cost", grid="x")


def staircases(runs: Runs, ax: Axes) -> Axes:
    """Draw several runs. Within one, allocators with the same costs share a line."""
    styles = zip(cycle(SERIES), cycle(MARKERS[:-1]))
    for label, sweep in runs.items():
        lines: dict[tuple[tuple[int, ...], ...], list[str]] = {}
        for allocator, rows in sweep.groupby("allocator", sort=False):
            lines.setdefault((tuple(rows.size_bytes), tuple(rows.cost_bytes)), []).append(allocator)
        for points, allocators in lines.items():
            colour, marker = next(styles)
            name = f"{', '.join(allocators)}: {label}"
            ax.plot(*points, label=name, color=colour, marker=marker, markersize=4, fillstyle="none", linewidth=1)
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    title = _most_wasteful([row for sweep in runs.values() for row in sweep.to_dict("records")])
    return finish(ax, f"{title}, at worst", "requested size", "cost of each block", "both")


EXPERIMENT = Experiment(
    "allocation-sweep",
    "What does a request really cost?",
    SweepParameters,
    measure,
    plots={
        "staircase": Plot(staircase, ["sweep"], lambda sweep: HEIGHT + 0.5),
        "waste": Plot(waste, ["sweep"], lambda sweep: 1.8 + 0.6 * sweep.allocator.nunique()),
        "flat": Plot(flat, ["flat"], lambda table: bars_height(2 * len(table))),
    },
    overlay=Overlay(staircases, "sweep"),
    processes=0,
)
allocation_sweep = public_function(EXPERIMENT)
