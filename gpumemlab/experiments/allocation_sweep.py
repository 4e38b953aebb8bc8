"""What a request really costs, by size and by allocator.

A block's cost is its share of the fall in free memory, when many blocks of its size are allocated.
"""

from __future__ import annotations

import math
from itertools import repeat
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.allocators import Allocator, process_groups
from ..device.handle import GPU
from ..device.probes.rules import cost_of, measure_rules
from ..device.sharing import DISTURBED, retry_if_disturbed
from ..device.workers import Session
from ..model.errors import Disturbed
from ..model.rules import Rules
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import exact_size
from ..plots.colours import GREY, colours_for
from ..plots.marks import byte_axis, finish
from ..plots.text import Row
from ..results.results import grouped
from .definition import Experiment, Measurement, Parameters, Plot, with_progress
from .methods import Allocators
from .result import public_function
from .rows import bar_plot, worded

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# 1 B to 64 MiB in steps of √2, and the 400 B of a small struct.
SIZES = sorted({math.ceil(2 ** (step / 2)) for step in range(53)} | {400})
WASTED_PAGE_SHARE = 1 / 8  # a block that wastes more is worth resizing
CLOSE_UP_POINTS = 8  # with fewer sizes near a page, a close-up shows nothing
MANY_AND_FLAT = (
    "With {allocator}, {count} blocks of {size_bytes:exact} cost {many_bytes}, "
    "and one flat allocation costs {flat_bytes}"
)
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
    """Count the blocks between two drops in free memory. Each costs its share of the first of those drops."""
    # After `most_counted` blocks, their spacing gives the rest of the count. Less is known of an allocator without a
    # model, so it gets a longer count, and a later pair of drops: a pool that starts empty first grows in tiny steps.
    most_counted, drops_to_pass = (128, 0) if allocator.has_model else (8192, 3)
    with gpu.scope(allocator) as scope:
        last = scope.allocate(size)
        reserved = step = scope.used_memory()
        if step <= 0:
            raise Disturbed(DISTURBED)
        count = 1
        spacing = step
        crosses_pages = rules.straddles
        while block := scope.try_allocate(size):
            spacing = max(size, abs(block.address - last.address))
            drop = scope.used_memory() - reserved
            if drop and not drops_to_pass:
                # A block lies across the end of a page if a share of the drop cannot hold it, or if it began early.
                share = step / count
                crosses_pages = share < size or spacing < share
                break
            if drop:
                drops_to_pass -= 1
                reserved += drop
                step = drop
                count = 0
            last = block
            count += 1
            if count == most_counted:
                count = max(1, step // spacing)
                break
    cost = spacing if crosses_pages else round(step / count)
    wasted_share = round(1 - size / cost, 6)
    return {"cost_bytes": cost, "step_bytes": step, "blocks_per_step": count, "wasted_share": wasted_share}


def many_and_flat(gpu: GPU, allocator: type[Allocator], size: int, count: int) -> Row:
    """Allocate the same bytes as many blocks, and as one."""
    flat = cost_of(gpu, allocator, size * count)
    many = cost_of(gpu, allocator, *repeat(size, count))
    return {"size_bytes": size, "count": count, "many_bytes": many, "flat_bytes": flat}


def _default_sizes(rules: Rules) -> list[int]:
    """Return SIZES, and both sides of each edge where the cost is likely to jump."""
    granularity = rules.granule_bytes
    page = rules.page_bytes
    edges = [granularity, 2 * granularity, page // 4, page // 2, page, 2 * page, 3 * page]
    edges = [edge for edge in edges if 0 < edge < SIZES[-1]]
    return SIZES + edges + [edge + 1 for edge in edges]


def _sweep(gpu: GPU, allocator: type[Allocator], parameters: SweepParameters, found: Measurement) -> None:
    name = allocator.name
    small = parameters.small_size
    rules = measure_rules(gpu, allocator, found.profile["allocators"])
    findings = {"granule_bytes": rules.granule_bytes, "page_bytes": rules.page_bytes, "small_cost_bytes": None}
    found.findings[name] = findings
    sizes = set(parameters.sizes or _default_sizes(rules))
    for size in sorted(sizes | {small}):
        with found.step(f"{name} at {exact_size(size)}"):
            row = retry_if_disturbed(gpu, price, gpu, allocator, rules, size)
            if size == small:
                findings["small_cost_bytes"] = row["cost_bytes"]
            if size in sizes:
                found.add("sweep", allocator=name, size_bytes=size, **row)
    with found.step(f"{name}, many against flat"):
        row = retry_if_disturbed(gpu, many_and_flat, gpu, allocator, small, parameters.small_count)
        found.add("flat", allocator=name, **row)

    pages = "has a granularity of {granule_bytes:exact}, and takes pages of {page_bytes:exact}"
    if rules.medium_page_bytes:
        pages += " and {medium_page_bytes:exact}"
    if allocator.host:
        pages += " of host memory"
    found.say(f"{name} {worded(pages, dict(rules))}")


def _sweep_all(gpu: GPU, group: list[type[Allocator]], parameters: SweepParameters, found: Measurement) -> Measurement:
    for allocator in with_progress(gpu, group, "sweeping the allocators"):
        with found.step(allocator.name):
            _sweep(gpu, allocator, parameters, found)
    return found


def measure(session: Session, parameters: SweepParameters) -> Measurement:
    """What does a request really cost?

    This measures `sizes` (by default 1 B to 64 MiB) with `allocators`: names or your own subclasses of
    `gpumemlab.Allocator` (by default all that are safe). It also compares `small_count` blocks of `small_size` with
    one flat allocation.
    """
    found = Measurement()
    for group in process_groups(session.allocators):
        found = session.run(_sweep_all, group, parameters, found)
    found.require_findings()

    answer = found.titles["waste"] = _small_request(found.findings, exact_size(parameters.small_size))
    found.summary.insert(0, f"{answer}.")
    if sweep := found.rows("sweep"):
        # By bytes and by share together, as the share alone would always pick a request of 1 B.
        worst = max(sweep, key=lambda row: (row["cost_bytes"] - row["size_bytes"]) * row["wasted_share"])
        found.say(worded("A request of {size_bytes:exact} costs {cost_bytes} with {allocator}", worst), "staircase")
        if worst["cost_bytes"] - worst["size_bytes"] > WASTED_PAGE_SHARE * worst["step_bytes"]:
            found.advice.append("Size a large block at or under a whole number of pages, or a whole fraction of one.")
    else:
        found.unanswered = "none of the sizes could be measured"
    if flats := found.rows("flat"):
        # The ratio is rounded, so that the first allocator stands for those that are about as bad.
        worst = max(flats, key=lambda row: round(row["many_bytes"] / max(1, row["flat_bytes"])))
        found.say(worded(MANY_AND_FLAT, worst), "flat")
        if any(row["many_bytes"] > row["flat_bytes"] for row in flats):
            found.advice.append("Allocate one flat buffer and hand out offsets into it, instead of many small blocks.")
            found.code = CODE
    return found


def _small_request(findings: dict[str, Row], size: str) -> str:
    by_cost = grouped(findings, lambda allocator: findings[allocator]["small_cost_bytes"])
    costs = "; ".join(f"{exact_size(cost)} with {', '.join(names)}" for cost, names in by_cost.items() if cost)
    return f"Each of many {size} requests costs {costs}" if costs else f"Cannot tell what a request of {size} costs"


def _draw_lines(sweep: DataFrame, column: str, ax: Axes, ring_growth: int = 0) -> None:
    """Draw a line for each allocator and run. The first is on top, so the others show where they differ.

    With `ring_growth`, and always for several runs, the markers of lines that coincide are rings around one another.
    """
    lines = sweep.allocator
    if sweep.origin.nunique() > 1:
        lines = lines + ":\n" + sweep.origin
        ring_growth = 2
    for index, (line, colour) in enumerate(colours_for(lines).items()):
        rows = sweep[lines == line]
        size = 2 + ring_growth * (index % 6)
        ax.plot(
            rows.size_bytes,
            rows[column],
            "o-",
            fillstyle="none",
            markersize=size,
            color=colour,
            label=line,
            zorder=100 - index,
        )


def staircase(sweep: DataFrame, title: str, ax: Axes) -> Axes:
    """Draw cost against size, with a close-up of the first few pages under the diagonal, where no cost can lie."""
    _draw_lines(sweep, "cost_bytes", ax)
    sizes = sweep.size_bytes
    page = sweep.step_bytes.iloc[0]
    ends = [sizes.min() / 2, 2 * sizes.max()]
    ax.plot(ends, ends, ":", color=GREY, label="no waste")
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    near_a_page = sizes[sizes.between(page / 2, 4 * page)]
    if near_a_page.nunique() >= CLOSE_UP_POINTS:
        ax.set_xlim(ax.get_ylim())  # the diagonal then runs from corner to corner
        close_up = ax.inset_axes((0.64, 0.08, 0.35, 0.36), xlim=(0, 3.2 * page), ylim=(0, 4.2 * page))
        _draw_lines(sweep, "cost_bytes", close_up)
        byte_axis(close_up, "x", ticks=4)
        byte_axis(close_up, "y", ticks=5)
        close_up.tick_params(labelsize=7.5)
    return finish(ax, title, "requested size", "cost of each block", "both")


def waste(sweep: DataFrame, title: str, ax: Axes) -> Axes:
    _draw_lines(sweep, "wasted_share", ax, ring_growth=2)
    byte_axis(ax, "x", log=True)
    ax.set_ylim(-0.05, 1.05)
    ax.yaxis.set_major_formatter("{x:.0%}")
    return finish(ax, title, "requested size", "wasted share of the cost", "both")


STAIRCASE = Plot("staircase", "sweep", staircase)
FLAT = bar_plot("flat", "flat", "cost", "{allocator}", flat_bytes="one flat block", many_bytes="many blocks")
EXPERIMENT = Experiment(
    "allocation-sweep",
    SweepParameters,
    measure,
    plots=[STAIRCASE, Plot("waste", "sweep", waste), FLAT],
    overlay=STAIRCASE,
    processes=0,
)
allocation_sweep = public_function(EXPERIMENT)
