"""What a request really costs, by size and by allocator.

A block's cost is its share of the fall in free memory, when many blocks of its size are allocated.
"""

from __future__ import annotations

import math
from functools import partial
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
from ..plots.marks import byte_axis, finish, grouped_bars
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot
from .methods import Allocators
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# 1 B to 64 MiB in steps of √2, and the 400 B of a small struct.
SIZES = sorted({math.ceil(2 ** (step / 2)) for step in range(53)} | {400})
WASTED_PAGE_SHARE = 1 / 8  # a block that wastes more is worth resizing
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
    """Count the blocks between two drops in free memory. Each costs its share of the first of those drops."""
    # After `most_counted` blocks, their spacing gives the rest of the count. Less is known of an allocator without a
    # model, so it gets a longer count, and a later pair of drops: a pool that starts empty first grows in tiny steps.
    most_counted, drops_to_pass = (128, 0) if allocator.has_model else (8192, 3)
    with gpu.scope(allocator) as scope:
        last = scope.allocate(size)
        reserved = step = scope.used_memory()
        if step <= 0:
            raise Disturbed(DISTURBED)
        count, spacing, crosses_pages = 1, step, rules.straddles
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
                step, count = drop, 0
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
    edges = [edge for edge in edges if 0 < edge < SIZES[-1]]
    return SIZES + edges + [edge + 1 for edge in edges]


def _sweep(gpu: GPU, allocator: type[Allocator], parameters: SweepParameters, found: Measurement) -> None:
    name, small = allocator.name, parameters.small_size
    rules = measure_rules(gpu, allocator, found.profile["allocators"])
    found.findings[name] = {"granule_bytes": rules.granule_bytes, "page_bytes": rules.page_bytes}
    sizes = set(parameters.sizes or _default_sizes(rules))
    costs = {}
    for size in sorted(sizes | {small}):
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
    granularity, page = exact_size(rules.granule_bytes), exact_size(rules.page_bytes)
    if rules.medium_page_bytes:
        page += f" and {exact_size(rules.medium_page_bytes)}"
    found.say(f"{name} has a granularity of {granularity}, and takes {memory} in pages of {page}")


def _sweep_all(gpu: GPU, group: list[type[Allocator]], parameters: SweepParameters, found: Measurement) -> Measurement:
    for done, allocator in enumerate(group):
        gpu.progress(done / len(group), f"sweeping {allocator.name}")
        with found.step(allocator.name):
            _sweep(gpu, allocator, parameters, found)
    return found


def measure(session: Session, parameters: SweepParameters) -> Measurement:
    """What does a request really cost?

    This measures `sizes` (by default 1 B to 64 MiB) with `allocators`: names or your own subclasses of
    `gpumemlab.Allocator` (by default all that are safe). It also compares `small_count` blocks of `small_size` with
    one flat allocation.
    """
    found = Measurement(profile={"allocators": {}})
    for group in process_groups(parameters.allocators):
        found = session.run(_sweep_all, group, parameters, found)
    found.require_findings()

    answer = _small_request(found.findings, parameters.small_size)
    found.summary.insert(0, f"{answer}.")
    if sweep := found.rows("sweep"):
        # By bytes and by share together, as the share alone would always pick a request of 1 B.
        worst = max(sweep, key=lambda row: (row["cost_bytes"] - row["size_bytes"]) * row["wasted_share"])
        size, cost = exact_size(worst["size_bytes"]), format_size(worst["cost_bytes"])
        found.say(f"A request of {size} costs {cost} with {worst['allocator']}", "staircase")
        found.titles["waste"] = answer
        if worst["cost_bytes"] - worst["size_bytes"] > WASTED_PAGE_SHARE * worst["step_bytes"]:
            found.advice.append("Size a large block at or under a whole number of pages, or a whole fraction of one.")
    else:
        found.unanswered = "none of the sizes could be measured"
    if flats := found.rows("flat"):
        # The ratio is rounded, so that the first allocator stands for those that are about as bad.
        worst = max(flats, key=lambda row: round(row["many_bytes"] / max(1, row["flat_bytes"])))
        found.say(
            f"With {worst['allocator']}, {worst['count']:,} blocks of {exact_size(worst['size_bytes'])} cost "
            f"{format_size(worst['many_bytes'])}, and one flat allocation costs {format_size(worst['flat_bytes'])}",
            "flat",
        )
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
        return f"Cannot tell what a request of {exact_size(size)} costs"
    costs = "; ".join(f"{exact_size(cost)} with {', '.join(allocators)}" for cost, allocators in by_cost.items())
    return f"Each of many {exact_size(size)} requests costs {costs}"


def _draw_steps(sweep: DataFrame, ax: Axes) -> None:
    """Allocators of one run with the same costs share a line. The first is on top, so others show where they differ."""
    alike: dict[tuple[object, ...], list[DataFrame]] = {}
    for (run, _), rows in sweep.groupby(["origin", "allocator"], sort=False):
        line = (run, *rows.size_bytes, *rows.cost_bytes)
        alike.setdefault(line, []).append(rows)
    colours = colours_for(sweep.allocator)
    for index, tables in enumerate(alike.values()):
        rows = tables[0]
        names = [table.allocator.iloc[0] for table in tables]
        label, colour, marker_size = ",\n".join(names), colours[names[0]], 2
        if sweep.origin.nunique() > 1:  # where runs coincide, their markers are rings around one another
            label = f"{', '.join(names)}:\n{rows.origin.iloc[0]}"
            colour, marker_size = SERIES[index % len(SERIES)], 3 + 2 * (index % 5)
        style = {"color": colour, "markersize": marker_size, "fillstyle": "none", "linewidth": 1.2}
        ax.plot(rows.size_bytes, rows.cost_bytes, "o-", label=label, zorder=100 - index, **style)


def staircase(sweep: DataFrame, title: str, ax: Axes) -> Axes:
    """Draw cost against size, with a close-up of the first few pages under the diagonal, where no cost can lie."""
    _draw_steps(sweep, ax)
    ends = [sweep.size_bytes.min() / 2, 2 * sweep.size_bytes.max()]
    ax.plot(ends, ends, ":", color=GREY, label="no waste")
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    page = sweep.step_bytes.iloc[0]
    near_a_page = sweep[sweep.size_bytes.between(page / 2, 4 * page)]
    if near_a_page.size_bytes.nunique() >= CLOSE_UP_POINTS:
        ax.set_xlim(ax.get_ylim())  # the diagonal then runs from corner to corner
        close_up = ax.inset_axes((0.64, 0.08, 0.35, 0.36), xlim=(0, 3.2 * page), ylim=(0, 4.2 * page))
        _draw_steps(sweep, close_up)
        byte_axis(close_up, "x", ticks=4)
        byte_axis(close_up, "y", ticks=5)
        close_up.tick_params(labelsize=7.5)
        close_up.set_title("close-up, linear", fontsize=9)
    return finish(ax, title, "requested size", "cost of each block", "both")


def waste(sweep: DataFrame, title: str, ax: Axes) -> Axes:
    """Draw a band for each allocator, as their lines would hide one another."""
    full = 0.7  # the height of 100%, where bands are 1 apart
    colours = colours_for(sweep.allocator)
    ticks: dict[float, str] = {}
    for band, (allocator, colour) in enumerate(reversed(colours.items())):
        rows = sweep[sweep.allocator == allocator]
        tops = band + full * rows.wasted_share
        ax.fill_between(rows.size_bytes, band, tops, color=colour, alpha=0.3, linewidth=0)
        ax.plot(rows.size_bytes, tops, ".-", color=colour, linewidth=1, markersize=4)
        ax.text(1.01, band + full / 2, allocator, transform=ax.get_yaxis_transform(), va="center", fontsize=9)
        ticks |= {band: "0%", band + full / 2: "50%", band + full: "100%"}
    ax.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    byte_axis(ax, "x", log=True)
    ax.figure.set_figheight(2.2 + 0.6 * len(colours))
    return finish(ax, title, "requested size", "wasted share of the cost", "both")


def flat(table: DataFrame, title: str, ax: Axes) -> Axes:
    rows = table.set_index("allocator")
    grouped_bars(ax, {"many blocks": dict(rows.many_bytes), "one flat block": dict(rows.flat_bytes)}, [ORANGE, BLUE])
    byte_axis(ax, "x")
    return finish(ax, title, "cost", grid="x")


STAIRCASE = Plot("staircase", "sweep", staircase)
EXPERIMENT = Experiment(
    "allocation-sweep",
    SweepParameters,
    measure,
    plots=[STAIRCASE, Plot("waste", "sweep", waste), Plot("flat", "flat", flat)],
    overlay=STAIRCASE,
    processes=0,
)
allocation_sweep = public_function(EXPERIMENT)
