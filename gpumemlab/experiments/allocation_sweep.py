"""The true cost of a request, by size and allocator."""

from __future__ import annotations

import math
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from ..device.allocators import ALLOCATORS
from ..device.base import Device
from ..device.session import Session
from ..device.steps.holding import Holding, steady
from ..device.steps.rules import measure_rules
from ..model.errors import Disturbed, OutOfMemory, Skipped
from ..model.rules import Rules
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import exact_size, format_size
from ..plots.colours import BLUE, GREY, ORANGE, SERIES
from ..plots.marks import HEIGHT, MARKERS, bars_height, byte_axis, finish, grouped_bars
from .common.parameters import ALLOCATORS_HELP, Allocators, Amount, Amounts, Common, Names, Parameters
from .common.pricing import price
from .definition import Experiment, Measurement, Overlay, Plot, Row, Runs, allocator_groups
from .result import Result, run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# 1 B to 64 MiB in steps of √2, and the 400 B of a small struct.
SIZES = sorted({math.ceil(2 ** (step / 2)) for step in range(53)} | {400})
CLOSE_UP_POINTS = 8  # with fewer sizes near a page, a close-up shows nothing


class SweepParameters(Parameters):
    sizes: Annotated[list[PositiveSize], Listed] = Field(
        default=[], max_length=10_000, description="empty: 53 sizes from 1 B to 64 MiB, and each allocator's edges"
    )
    allocators: Allocators = Field(default=[], description=ALLOCATORS_HELP)
    small_size: PositiveSize = Field(default=400, description="the block that is compared with one flat allocation")
    small_count: Count = Field(default=10_000, ge=1, le=1_000_000, description="how many of them")


def allocation_sweep(
    device: object = "auto",
    *,
    sizes: Amounts = (),
    allocators: Names = (),
    small_size: Amount = 400,
    small_count: Amount = 10_000,
    **common: Unpack[Common],
) -> Result:
    """What does a request really cost?

    Prices `sizes` (by default 1 B to 64 MiB) with `allocators` (by default all that are safe), and compares
    `small_count` blocks of `small_size` with one flat allocation.
    """
    return run(
        EXPERIMENT, device, sizes=sizes, allocators=allocators, small_size=small_size, small_count=small_count, **common
    )


# The measurement


def _default_sizes(rules: Rules) -> set[int]:
    """SIZES, and both sides of each edge where the cost is likely to jump."""
    granule, page = rules.granule_bytes, rules.page_bytes
    edges = [granule, 2 * granule, page // 4, page // 2, page, 2 * page, 3 * page]
    edges = [edge for edge in edges if 0 < edge < SIZES[-1]]
    return {*SIZES, *edges, *(edge + 1 for edge in edges)}


def _prices(device: Device, allocator: str, rules: Rules, sizes: set[int], found: Measurement) -> dict[int, Row]:
    prices = {}
    for size in sorted(sizes):
        try:
            prices[size] = price(device, allocator, rules, size)
        except Disturbed:
            raise  # `steady` then repeats every size
        except (Skipped, OutOfMemory) as problem:
            found.skip(f"{allocator} at {exact_size(size)}", problem)
    return prices


def _many_and_flat(device: Device, allocator: str, size: int, count: int) -> Row:
    with Holding(device, allocator) as held:
        held.take(size * count)
        flat = held.used
        held.clear()
        for _ in range(count):
            held.take(size)
        return {"size_bytes": size, "count": count, "many_bytes": held.used, "flat_bytes": flat}


def _sweep(device: Device, allocator: str, rules: Rules, parameters: SweepParameters, found: Measurement) -> None:
    findings: Row = {"granule_bytes": rules.granule_bytes, "page_bytes": rules.page_bytes, "small_cost_bytes": None}
    found.findings[allocator] = findings
    small = parameters.small_size
    sizes = set(parameters.sizes) or _default_sizes(rules)
    prices = steady(device, partial(_prices, device, allocator, rules, sizes | {small}, found))
    for size, row in prices.items():
        if size in sizes:
            wasted_share = round(1 - size / row["cost_bytes"], 6)
            found.add("sweep", allocator=allocator, size_bytes=size, **row, wasted_share=wasted_share)
    if small in prices:
        findings["small_cost_bytes"] = prices[small]["cost_bytes"]
    with found.step(f"{allocator}, many against flat"):
        compare = partial(_many_and_flat, device, allocator, small, parameters.small_count)
        found.add("flat", allocator=allocator, **steady(device, compare))


def _measure(device: Device, allocators: list[str], parameters: SweepParameters) -> Measurement:
    found = Measurement()
    known: dict[str, Rules] = {}
    for done, allocator in enumerate(allocators):
        device.progress(done / len(allocators), f"sweeping {allocator}")
        with found.step(allocator):
            _sweep(device, allocator, measure_rules(device, allocator, known), parameters, found)
    found.profile = {"allocators": known}
    return found


def measure(session: Session, parameters: SweepParameters) -> Measurement:
    found = Measurement()
    known: dict[str, Rules] = {}
    for group in allocator_groups(session.target, parameters.allocators):
        part = session.fresh(_measure, group, parameters)
        found.include(part)
        known |= part.profile["allocators"]
    found.profile = {"allocators": known}
    found.require_findings()
    if not found.rows("sweep"):
        found.unanswered = "none of the sizes could be priced"
    found.summary += _small_request(found, parameters.small_size)
    found.summary += [_rules_sentence(found, allocator, known[allocator]) for allocator in found.findings]
    if found.rows("flat"):
        found.summary.append(_flat_sentence(found.rows("flat")) + ".")
    found.advice = [
        "Allocate one flat buffer and hand out offsets into it, instead of many small blocks.",
        "Keep a block at or just under a whole number of pages, or a whole fraction of one.",
    ]
    return found


# The findings in words


def _small_request(found: Measurement, size: int) -> list[str]:
    by_cost: dict[int, list[str]] = {}
    for allocator, findings in found.findings.items():
        if findings["small_cost_bytes"]:
            by_cost.setdefault(findings["small_cost_bytes"], []).append(allocator)
    if not by_cost:
        return []
    costs = "; ".join(f"{exact_size(cost)} with {', '.join(allocators)}" for cost, allocators in by_cost.items())
    return [f"One request of {exact_size(size)}, among many, costs {costs}."]


def _rules_sentence(found: Measurement, allocator: str, rules: Rules) -> str:
    granule, page = exact_size(rules.granule_bytes), exact_size(rules.page_bytes)
    memory = "host memory" if ALLOCATORS[allocator].host else "memory"
    text = f"{allocator} rounds to {granule} and takes {memory} in {page} pages"
    if rules.medium_page_bytes:
        text += f" ({exact_size(rules.medium_page_bytes)} for a block just over {exact_size(rules.shared_max)})"
    rows = found.rows("sweep", allocator=allocator)
    if not rows:
        return f"{text}."
    worst = _most_wasteful(rows)
    return f"{text}; a request of {exact_size(worst['size_bytes'])} costs {format_size(worst['cost_bytes'])}."


def _most_wasteful(rows: list[Row]) -> Row:
    """By bytes and by share together: the share alone would always pick a request of 1 B."""
    return max(rows, key=lambda row: (row["cost_bytes"] - row["size_bytes"]) * row["wasted_share"])


def _flat_sentence(rows: list[Row]) -> str:
    # The ratio is rounded, so that the first allocator stands for those that are about as bad.
    worst = max(rows, key=lambda row: round(row["many_bytes"] / max(1, row["flat_bytes"])))
    return (
        f"With {worst['allocator']}, {worst['count']:,} blocks of {exact_size(worst['size_bytes'])} cost "
        f"{format_size(worst['many_bytes'])}; one flat allocation costs {format_size(worst['flat_bytes'])}"
    )


# The plots


def staircase(sweep: DataFrame, ax: Axes) -> Axes:
    """With a linear close-up of the first few pages under the diagonal, where no cost can lie."""
    _draw_steps(sweep, ax)
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    page = sweep.step_bytes.iloc[0]
    if sweep.size_bytes[sweep.size_bytes.between(page / 2, 4 * page)].nunique() >= CLOSE_UP_POINTS:
        ax.set_xlim(ax.get_ylim())  # the diagonal then runs from corner to corner
        close_up = ax.inset_axes((0.64, 0.08, 0.35, 0.36), xlim=(0, 3.2 * page), ylim=(0, 4.2 * page))
        _draw_steps(sweep, close_up)
        byte_axis(close_up, "x", ticks=4)
        byte_axis(close_up, "y", ticks=5)
        close_up.tick_params(labelsize=7.5)
        close_up.set_title("close up, linear", fontsize=9)
    worst = _most_wasteful(sweep.to_dict("records"))
    title = f"A request of {exact_size(worst['size_bytes'])} costs {format_size(worst['cost_bytes'])}"
    return finish(ax, f"{title} with {worst['allocator']}", "requested size", "cost of each block", "both")


def _draw_steps(sweep: DataFrame, ax: Axes) -> None:
    """The first allocator lies on top, so the others show where they differ."""
    ends = [sweep.size_bytes.min() / 2, 2 * sweep.size_bytes.max()]
    dot = 5 if sweep.size_bytes.nunique() < CLOSE_UP_POINTS else 2.5
    ax.plot(ends, ends, ":", color=GREY, label="no waste")
    for index, (allocator, rows) in enumerate(sweep.groupby("allocator", sort=False)):
        width = 1.8 if index == 0 else 1.1
        style = {
            "color": ALLOCATORS[allocator].colour,
            "linewidth": width,
            "markersize": dot * width,
            "zorder": 20 - index,
        }
        ax.plot(rows.size_bytes, rows.cost_bytes, ".-", label=allocator, **style)


def waste(sweep: DataFrame, ax: Axes) -> Axes:
    """A band for each allocator, as their lines would hide one another."""
    full = 0.7  # the height of 100%, where bands are 1 apart
    groups = list(sweep.groupby("allocator", sort=False))
    ticks: dict[float, str] = {}
    for band, (allocator, rows) in enumerate(reversed(groups)):
        colour = ALLOCATORS[allocator].colour
        tops = band + full * rows.wasted_share
        ax.fill_between(rows.size_bytes, band, tops, color=colour, alpha=0.3, linewidth=0)
        ax.plot(rows.size_bytes, tops, ".-", color=colour, linewidth=1, markersize=4)
        ax.text(1.01, band + full / 2, allocator, transform=ax.get_yaxis_transform(), va="center", fontsize=9)
        ticks |= {band: "0%", band + full / 2: "50%", band + full: "100%"}
    ax.set_yticks(list(ticks), list(ticks.values()), fontsize=8)
    ax.set_ylim(-0.05, len(groups) - 0.2)
    byte_axis(ax, "x", log=True)
    wasteful = sweep.size_bytes[sweep.wasted_share >= 0.25]
    subject = f"Requests up to {format_size(wasteful.max())} can waste" if len(wasteful) else "No request wastes"
    return finish(ax, f"{subject} a quarter or more of their cost", "requested size", "wasted share", "both")


def flat(table: DataFrame, ax: Axes) -> Axes:
    rows = table.set_index("allocator")
    grouped_bars(ax, {"many blocks": dict(rows.many_bytes), "one flat block": dict(rows.flat_bytes)}, [ORANGE, BLUE])
    byte_axis(ax, "x")
    return finish(ax, _flat_sentence(table.to_dict("records")), "cost", grid="x")


def staircases(runs: Runs, ax: Axes) -> Axes:
    """Allocators of one run that cost the same at every size that both have share a line."""
    styles = zip(cycle(SERIES), cycle(MARKERS[:-1]))
    for label, sweep in runs.items():
        costs = sweep.pivot(index="size_bytes", columns="allocator", values="cost_bytes")
        for allocators in _alike(costs[sweep.allocator.unique()]):
            colour, marker = next(styles)
            line = costs[allocators].max(axis="columns").dropna()
            style = {"color": colour, "marker": marker, "markersize": 4, "fillstyle": "none", "linewidth": 1}
            ax.plot(line.index, line, label=f"{', '.join(allocators)}: {label}", **style)
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    worst = _most_wasteful([row for sweep in runs.values() for row in sweep.to_dict("records")])
    title = f"A request of {exact_size(worst['size_bytes'])} can cost {format_size(worst['cost_bytes'])}"
    return finish(ax, title, "requested size", "cost of each block", "both")


def _alike(costs: DataFrame) -> list[list[str]]:
    """The columns, in groups that agree wherever they have a value."""
    groups: list[list[str]] = []
    for allocator in costs:
        for group in groups:
            together = costs[[*group, allocator]]
            if together.min(axis="columns").equals(together.max(axis="columns")):
                group.append(allocator)
                break
        else:
            groups.append([allocator])
    return groups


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
)
