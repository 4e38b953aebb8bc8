"""The experiments' plots. Each takes tables and an Axes, and returns the Axes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import cycle
from typing import Any

import numpy
from matplotlib.axes import Axes
from pandas import DataFrame

from ..model.sizes import exact_size, format_size
from .colours import ALLOCATOR, BLUE, GREEN, GREY, INK, ORANGE, RED, SERIES
from .pages import draw_maps, measured_maps
from .style import byte_axis, finish, grouped_bars, share_axis


def _by_allocator(sweep: DataFrame, ax: Axes, column: str, **style: Any) -> None:
    """Allocators often coincide, so each line is thinner than the one under it."""
    groups = sweep.groupby("allocator", sort=False)
    for index, (name, rows) in enumerate(groups):
        width = 1.2 + 0.9 * (len(groups) - 1 - index)
        marks = {"marker": "o", "markersize": 2.5 * width} if len(rows) < 12 else {}
        ax.plot(rows.size_bytes, rows[column], color=ALLOCATOR[name], label=name, linewidth=width, **marks, **style)
    byte_axis(ax, "x", log=True)


def staircase(sweep: DataFrame, ax: Axes) -> Axes:
    ends = [sweep.size_bytes.min(), sweep.size_bytes.max()]
    ax.plot(ends, ends, ":", color=GREY, label="no waste")
    _by_allocator(sweep, ax, "cost_bytes", drawstyle="steps-pre")
    byte_axis(ax, "y", log=True)
    worst = sweep.loc[((sweep.cost_bytes - sweep.size_bytes) * sweep.wasted_share).idxmax()]
    title = f"A request of {exact_size(worst.size_bytes)} costs {format_size(worst.cost_bytes)} with {worst.allocator}"
    return finish(ax, title, "requested size", "cost of each block", "both")


def waste(sweep: DataFrame, ax: Axes) -> Axes:
    _by_allocator(sweep, ax, "wasted_share")
    share_axis(ax)
    bad = sweep[sweep.wasted_share >= 0.25]
    title = (
        f"Requests as large as {exact_size(bad.size_bytes.max())} can waste a quarter or more of their cost"
        if len(bad)
        else "No request wastes a quarter of its cost"
    )
    return finish(ax, title, "requested size", "wasted share of the cost")


def _labelled_bars(
    ax: Axes, series: dict[str, dict[str, float]], colours: list[str], label: Callable[[float], str]
) -> None:
    for bars in grouped_bars(ax, series, cycle(colours)):
        ax.bar_label(bars, fmt=label, padding=3, fontsize=8 if len(series) < 3 else 7)
    ax.margins(x=0.15)


def flat(table: DataFrame, ax: Axes) -> Axes:
    rows = table.set_index("allocator")
    series = {"many blocks": dict(rows.many_bytes), "one flat block": dict(rows.flat_bytes)}
    _labelled_bars(ax, series, [ORANGE, BLUE], format_size)
    byte_axis(ax, "x")
    worst = rows.loc[name := (rows.many_bytes - rows.flat_bytes).idxmax()]
    many = f"{worst['count']:,} blocks of {exact_size(worst.size_bytes)} cost {format_size(worst.many_bytes)}"
    return finish(ax, f"With {name}, {many}, and one flat block {format_size(worst.flat_bytes)}", "cost", grid="x")


def descent(table: DataFrame, ax: Axes) -> Axes:
    starts = list(table.start_bytes.unique())
    for (strategy, start), rows in table.groupby(["strategy", "start_bytes"], sort=False):
        style = {"color": SERIES[starts.index(start) % len(SERIES)], "label": f"{strategy} from {format_size(start)}"}
        free = rows.free_bytes.clip(lower=1)
        ax.plot(rows.block_bytes, free, "o-" if strategy == "classic" else ":", markersize=4, **style)
        if strategy == "classic":
            ax.plot(rows.block_bytes.iloc[-1], free.iloc[-1], "X", markersize=11, color=style["color"], mec="white")
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    ax.invert_xaxis()
    ends = table.groupby(["strategy", "start_bytes"]).free_bytes.last().groupby("strategy").max()
    title = "; ".join(
        f"{'the classic loop (×)' if s == 'classic' else 'the fill strategy'} leaves up to {format_size(left)}"
        for s, left in ends.items()
    )
    return finish(ax, title[0].upper() + title[1:], "block size", "free after the last block of that size", "both")


def stranded(outcome: DataFrame, ax: Axes) -> Axes:
    series = {
        name: {f"from {format_size(row.start_bytes)}": row.stranded_bytes for row in rows.itertuples()}
        for name, rows in outcome.groupby("strategy")
    }
    _labelled_bars(ax, series, [ORANGE, BLUE], format_size)
    byte_axis(ax, "x")
    worst = outcome.loc[outcome.stranded_bytes.idxmax()]
    title = f"The {worst.strategy} loop strands {format_size(worst.stranded_bytes)} from a start of {format_size(worst.start_bytes)}"
    return finish(ax, title, "still free when the loop ends", grid="x")


def heap_share(capacity: DataFrame, ax: Axes) -> Axes:
    """Bars, not a line: capacity is a staircase, and nothing may be read between two sizes."""
    places = range(len(capacity))
    ax.bar_label(ax.bar(places, capacity.usable_share, color=BLUE), fmt="{:.0%}", padding=2, fontsize=9)
    ax.set_xticks(places, list(map(format_size, capacity.block_bytes)), rotation=30, ha="right")
    share_axis(ax)
    low, heap = capacity.loc[capacity.usable_share.idxmin()], format_size(capacity.heap_bytes.iloc[0])
    title = f"Blocks of {format_size(low.block_bytes)} can use {low.usable_share:.0%} of the {heap} heap"
    return finish(ax, title, "block size", "usable share")


def heap_limits(limits: DataFrame, ax: Axes) -> Axes:
    names = [
        f"{r.heap_bytes:,} B\n" + (f"{r.failed_threads:,} failed" if r.failed_threads else "all pass")
        for r in limits.itertuples()
    ]
    series = {"limit": dict(zip(names, limits.heap_bytes, strict=True))}
    if limits.cost_bytes.notna().all():
        series["cost in device memory"] = dict(zip(names, limits.cost_bytes, strict=True))
    _labelled_bars(ax, series, [BLUE, ORANGE], format_size)
    byte_axis(ax, "x")
    passed = limits.heap_bytes[limits.failed_threads == 0]
    return finish(
        ax,
        f"The least limit that passes is {passed.min():,} B" if len(passed) else "No limit that was tried passes",
        grid="x",
    )


def page_maps(blocks: DataFrame, outcome: DataFrame, ax: Axes) -> Axes:
    first = outcome.iloc[0]
    left = format_size(max(0, first.freed_bytes - first.returned_bytes))
    return draw_maps(
        measured_maps(blocks, outcome),
        ax,
        f"With {first.allocator}, {first.pattern} strands {left} in pages that stay held",
    )


def returned(outcome: DataFrame, ax: Axes) -> Axes:
    names = outcome.allocator + ", " + outcome.pattern
    places = range(len(outcome))
    ax.barh(places, outcome.freed_bytes, 0.8, color="#cfcfcf", label="freed")
    ax.barh(
        places, outcome.returned_bytes, 0.45, color=[ALLOCATOR[name] for name in outcome.allocator], label="returned"
    )
    if (largest := outcome.largest_block_bytes.astype(float)).notna().any():
        ax.plot(largest, places, "D", color=INK, markersize=4, label="largest block\nthat still fits", clip_on=False)
    ax.set_yticks(places, list(names), fontsize=8)
    ax.set_ylim(len(outcome) - 0.5, -0.5)
    byte_axis(ax, "x")
    first = outcome.iloc[0]
    title = f"With {first.allocator}, {first.pattern} frees {format_size(first.freed_bytes)} and gets {format_size(first.returned_bytes)} back"
    return finish(ax, title, grid="x")


def waterfall(table: DataFrame, ax: Axes) -> Axes:
    """The axis starts just under what is left, or no step could be seen."""
    total, left = table.size_bytes.sum(), table.size_bytes.iloc[-1]
    steps, start = table.iloc[:-1], max(0, left - (total - left) // 4)
    sizes, lefts = [total, *steps.size_bytes, left], [0, *(total - steps.size_bytes.cumsum()), 0]
    colours = [BLUE, *(GREY if part == "unexplained" else ORANGE for part in steps.part), GREEN]
    bars = ax.barh(range(len(sizes)), sizes, 0.7, lefts, color=colours, edgecolor=colours, linewidth=0.6)
    ax.bar_label(bars, list(map(format_size, sizes)), padding=4, fontsize=9)
    ax.set_yticks(range(len(sizes)), ["the card", *table.part])
    ax.set(xlim=(start, total + max(1, total - start) * 0.16), ylim=(len(sizes) - 0.5, -0.5))
    byte_axis(ax, "x")
    title = f"{format_size(total - left)} is gone before the first array"
    return finish(ax, title, "memory left" + " (the axis does not start at 0)" * bool(start), grid="x")


def matrix(table: DataFrame, ax: Axes) -> Axes:
    drops = table.pivot(index="allocated_on", columns="seen_on", values="drop_bytes")
    values, names = drops.to_numpy(), [f"cuda:{ordinal}" for ordinal in drops.index]
    ax.imshow(values, cmap="Blues", vmin=0, vmax=1.3 * max(1, values.max()), aspect="auto")
    for (row, column), drop in numpy.ndenumerate(values):
        ax.text(
            column, row, format_size(drop), ha="center", va="center", color="white" if drop > values.max() / 2 else INK
        )
    ax.set_xticks(range(len(names)), names)
    ax.set_yticks(range(len(names)), names)
    mirrored = (values > values.max() / 2).sum() > len(names)
    title = "An allocation on one GPU takes memory from another" if mirrored else "Each GPU's memory is its own"
    return finish(
        ax,
        title if len(names) > 1 else "With one GPU, mirroring cannot be told",
        "drop in free memory on",
        "allocated on",
        "",
    )


def _race(race: DataFrame, column: str) -> dict[str, dict[str, float]]:
    return {
        f"{format_size(data)} of data": dict(rows.set_index("strategy")[column])
        for data, rows in race.groupby("data_bytes")
    }


def share_used(race: DataFrame, ax: Axes) -> Axes:
    _labelled_bars(ax, _race(race, "share_used"), SERIES, lambda share: f"{share:.1%}")
    share_axis(ax, "x")
    means = race.groupby("strategy").share_used.mean()
    title = f"Planning uses {means['plan']:.1%} of the memory that the data leaves, and halving {means['halve']:.0%}"
    return finish(ax, title, "share used", grid="x")


def failed_attempts(race: DataFrame, ax: Axes) -> Axes:
    _labelled_bars(ax, _race(race, "failed_attempts"), SERIES, lambda count: f"{count:.0f}")
    sums = race.groupby("strategy").failed_attempts.sum()
    ax.xaxis.get_major_locator().set_params(integer=True)
    return finish(
        ax, f"Shrinking by 10% fails {sums['shrink']} times, and planning {sums['plan']}", "failed attempts", grid="x"
    )


def timeline(series: dict[str, Any], ax: Axes, title: str, refused: int | None = None) -> Axes:
    """Bytes after each event. A long trace is drawn as the highest value of each stretch, so no peak is lost."""
    for (name, values), colour in zip(series.items(), (ORANGE, BLUE)[-len(series) :], strict=True):
        starts = numpy.unique(numpy.linspace(0, len(values), 1500, endpoint=False).astype(int))
        tops = numpy.maximum.reduceat(values, starts)
        ax.stairs(tops, numpy.append(starts, len(values)), fill=True, color=colour, label=name)
    if refused is not None:
        ax.axvline(refused, color=RED, linestyle="--", label="first refusal")
    byte_axis(ax, "y")
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.xaxis.get_major_locator().set_params(integer=True, nbins=6)
    return finish(ax, title, "event")


# By experiment and name: the function, and the tables that it takes.
PLOTS: dict[str, dict[str, tuple[Callable[..., Axes], list[str]]]] = {
    "allocation-sweep": {"staircase": (staircase, ["sweep"]), "waste": (waste, ["sweep"]), "flat": (flat, ["flat"])},
    "decreasing-block": {"descent": (descent, ["descent"]), "stranded": (stranded, ["outcome"])},
    "device-heap": {"usable-share": (heap_share, ["capacity"]), "limits": (heap_limits, ["limits"])},
    "fragmentation": {"page-map": (page_maps, ["blocks", "outcome"]), "returned": (returned, ["outcome"])},
    "launch-cost": {"waterfall": (waterfall, ["waterfall"])},
    "multi-gpu": {"matrix": (matrix, ["matrix"])},
    "buffer-sizing": {"share-used": (share_used, ["race"]), "failed-attempts": (failed_attempts, ["race"])},
}
