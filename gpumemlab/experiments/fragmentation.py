"""Freed memory that does not come back.

Stranded is what an allocator still holds, with its pool emptied, beyond the bytes of the blocks that are live.
"""

from __future__ import annotations

from bisect import bisect_left
from functools import partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from ..device.allocators import ALLOCATORS
from ..device.base import Device, free_at_start
from ..device.session import Session
from ..device.steps.filling import take_regions
from ..device.steps.holding import Holding, steady
from ..device.steps.rules import find_rules
from ..model.rules import Rules
from ..model.schema import Count, Listed, PositiveSize
from ..model.sizes import KiB, MiB, exact_size, format_size, round_up
from ..model.trace import Trace
from ..plots.colours import BLUE, INK, STRANDED
from ..plots.marks import bars_height, byte_axis, finish
from .common.parameters import (
    ALLOCATORS_HELP,
    Allocators,
    Amount,
    Common,
    Distinct,
    Method,
    Methods,
    NamedApart,
    Names,
    Parameters,
    StoredByName,
    method_name,
    one_of,
)
from .common.patterns import PATTERNS, own_trace, pattern_trace
from .definition import Experiment, Measurement, Overlay, Plot, Row, Runs, allocator_groups
from .overlay import share_bars, span
from .result import Result, run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

FINDINGS = "freed_bytes", "returned_bytes", "stranded_bytes", "largest_block_bytes"
Pattern = Annotated[Method, one_of("pattern", PATTERNS), StoredByName]


class FragmentationParameters(Parameters):
    allocators: Allocators = Field(default=[], description=ALLOCATORS_HELP)
    patterns: Annotated[list[Pattern], Listed, Distinct, NamedApart] = Field(
        default=list(PATTERNS), min_length=1, description="the findings are those of the first"
    )
    block_size: PositiveSize = Field(default=64 * KiB, description="the block of every-other, and the others' scale")
    arena: PositiveSize = Field(default=64 * MiB, description="about how much a pattern allocates")
    seed: Count = Field(default=0, ge=0, description="of the random patterns")


def fragmentation(
    device: object = "auto",
    *,
    allocators: Names = (),
    patterns: Methods = "every-other, whole-pages, churn, pinning",
    block_size: Amount = "64 KiB",
    arena: Amount = "64 MiB",
    seed: Amount = 0,
    **common: Unpack[Common],
) -> Result:
    """Does freed memory come back?

    Plays `patterns`, of about `arena` bytes in blocks of about `block_size`, with `allocators` (by default all that
    are safe). A pattern of your own is a function `pattern(gpu)` that calls `gpu.allocate(size)` and `gpu.free(block)`.
    """
    values = {"allocators": allocators, "patterns": patterns, "block_size": block_size, "arena": arena, "seed": seed}
    return run(EXPERIMENT, device, **values, **common)


# The measurement


def _largest_block(held: Holding, rules: Rules, peak: int, room: int) -> int:
    """The largest block that would fit now on a GPU that the pattern's peak had exactly filled."""
    with Holding(held.device, checked=False) as plug:
        if room > peak:
            plug.take(room - peak)
        granule = rules.granule_bytes
        return granule * bisect_left(range(granule, peak + 1, granule), True, key=held.refuses)


def _play(device: Device, allocator: str, rules: Rules, trace: Trace, room: int | None) -> tuple[Row, list[Row]]:
    """The outcome, and a row for each block."""
    live = list(accumulate(size if op == "alloc" else -size for op, _, size in trace.rows()))
    freed = max(live) - live[-1]
    with Holding(device, allocator, checked=False) as held:
        addresses, used = held.play(trace)
        device.trim(allocator)
        peak, kept = max(used), held.used
        row = {
            "peak_bytes": peak,
            "freed_bytes": freed,
            "returned_bytes": min(freed, peak - kept),  # a page also takes its unused end with it, which nobody freed
            "stranded_bytes": kept - live[-1],
            "live_bytes": live[-1],
            "cached_bytes": used[-1] - kept,
            "largest_block_bytes": _largest_block(held, rules, peak, room) if room else None,
        }
        held.clear()
        row["left_after_free_bytes"] = held.used
        _, used_again = held.play(trace)
        row["retry_peak_bytes"] = max(used_again)
    return row, _block_rows(trace, rules, addresses, used)


def _block_rows(trace: Trace, rules: Rules, addresses: list[int], used: list[int]) -> list[Row]:
    origin = min(addresses)
    if not rules.straddles:
        origin -= origin % rules.page_bytes
    taken = [after - before for before, after in pairwise([0, *used])]  # the drop in free memory at each event
    return [
        {"size_bytes": size, "offset_bytes": address - origin, "taken_bytes": taken[born], "born": born, "died": died}
        for size, address, born, died in zip(trace.sizes, addresses, *trace.lifetimes(), strict=True)
    ]


def _play_all(
    device: Device, allocator: str, rules: Rules, traces: dict[str, Trace], room: int | None, found: Measurement
) -> None:
    for done, (pattern, trace) in enumerate(traces.items()):
        device.progress(done / len(traces), f"{allocator}, {pattern}")
        with found.step(f"{allocator}, {pattern}"):
            play = partial(_play, device, allocator, rules, trace, room)
            row, blocks = steady(device, play, key=lambda outcome: outcome[0])
            names = {"allocator": allocator, "pattern": pattern}
            found.add("outcome", **names, **row, page_bytes=rules.page_bytes, caches=rules.caches)
            for block in blocks:
                found.add("blocks", **names, **block)


def _most(trace: Trace, rules: Rules) -> int:
    """More than the trace can cost, with room for a pool's own rounding."""
    blocks = sum(2 * max(size, rules.granule_bytes) for size in trace.sizes)
    return blocks + 4 * max(rules.page_bytes, rules.medium_page_bytes)


def _squeeze(ballast: Holding, room: int, rules: Rules) -> int:
    """Take all of the GPU but about `room`, and return what was left."""
    ballast.device.require_fill()
    room = round_up(room, rules.page_bytes)
    hole = ballast.take(room)
    take_regions(ballast, rules)
    ballast.give(hole)
    return room


def _measure(
    device: Device, allocators: list[str], patterns: dict[str, Trace | None], size: int, arena: int, seed: int
) -> Measurement:
    """`patterns` has the traces of the user's own. Ours are made here, as they depend on the page."""
    found = Measurement()
    malloc = find_rules(device, "malloc")
    traces = {name: own or pattern_trace(name, size, malloc.page_bytes, arena, seed) for name, own in patterns.items()}
    squeezed: dict[str, Rules] = {}
    for allocator in allocators:
        with found.step(allocator):
            rules = find_rules(device, allocator)
            if ALLOCATORS[allocator].may_fill:
                squeezed[allocator] = rules
            else:
                _play_all(device, allocator, rules, traces, None, found)
    if squeezed:
        with Holding(device, checked=False) as ballast:
            room = None
            with found.step("largest block"):
                most = max(_most(trace, rules) for trace in traces.values() for rules in squeezed.values())
                room = _squeeze(ballast, most, malloc)
            for allocator, rules in squeezed.items():
                _play_all(device, allocator, rules, traces, room, found)
    with found.step("ending the process"):
        never_freed = Holding(device)
        never_freed.play(next(iter(traces.values())))
        found.add("exit", found_free_bytes=device.startup.free_bytes, held_bytes=never_freed.used)
    return found


def measure(session: Session, parameters: FragmentationParameters) -> Measurement:
    patterns = {
        method_name(pattern): None if isinstance(pattern, str) else own_trace(method_name(pattern), pattern)
        for pattern in parameters.patterns
    }
    found = Measurement()
    for group in allocator_groups(session.target, parameters.allocators):
        found.include(
            session.fresh(_measure, group, patterns, parameters.block_size, parameters.arena, parameters.seed)
        )
    found.tables.get("outcome", []).sort(key=lambda row: list(ALLOCATORS).index(row["allocator"]))

    first_pattern = next(iter(patterns))
    headline = found.rows("outcome", pattern=first_pattern)
    found.findings = {row["allocator"]: {name: row[name] for name in FINDINGS} for row in headline}
    found.require_findings()
    other_patterns = [row for row in found.rows("outcome", allocator=headline[0]["allocator"]) if row not in headline]
    found.summary = [_sentence(row, parameters.block_size) for row in headline + other_patterns]
    found.summary.append(_damage_sentence(found.rows("outcome")))
    _check_exit(session, found)
    found.advice = [
        "Keep long-lived small blocks apart from short-lived ones: allocate them first, or in one flat buffer.",
        "Free related blocks together. A page comes back only when its last block goes.",
    ]
    return found


def _check_exit(session: Session, found: Measurement) -> None:
    """Whether the process after the first found free what that one had left allocated."""
    processes = found.tables.pop("exit", [])
    if not processes or not processes[0]["held_bytes"] or not session.alone():
        return
    held = processes[0]["held_bytes"]
    free_again = processes[1]["found_free_bytes"] if len(processes) > 1 else session.fresh(free_at_start)
    lost = processes[0]["found_free_bytes"] - free_again
    if session.alone():
        found.add("exit", held_bytes=held, lost_bytes=lost)
        outcome = f"{lost:,} B less free" if lost > 0 else "all of it free again"
        found.summary.append(f"A process ended with {format_size(held)} allocated; the next found {outcome}.")


# The findings in words


def _sentence(row: Row, block_size: int) -> str:
    pattern = f"every other {exact_size(block_size)} block" if row["pattern"] == "every-other" else row["pattern"]
    text = (
        f"{row['allocator']}, {pattern}: {format_size(row['freed_bytes'])} freed, "
        f"{format_size(row['returned_bytes'])} returned, {format_size(row['stranded_bytes'])} stranded"
    )
    if row["largest_block_bytes"] is not None:
        text += f", and the largest block that fits is {format_size(row['largest_block_bytes'])}"
    return text + "."


def _damage_sentence(outcomes: list[Row]) -> str:
    losses = [row["left_after_free_bytes"] for row in outcomes]
    # A cache's peak varies with the order of ties, so a dearer retry there is no damage.
    losses += [row["retry_peak_bytes"] - row["peak_bytes"] for row in outcomes if not row["caches"]]
    if max(losses) > 0:
        return f"Freeing everything and retrying leaves damage: up to {max(losses):,} B is lost."
    return "Freeing everything, and emptying the pool, gave every byte back: a retry starts clean."


# The plots. Results of format 1 may lack `stranded_bytes`.


def page_map(outcome: DataFrame, blocks: DataFrame, ax: Axes) -> Axes:
    from ..plots.pages import draw_maps, measured_maps

    first = outcome.iloc[0]
    title = "A page stays held until its last block is freed"
    if "stranded_bytes" in outcome:
        title = f"With {first.allocator}, {first.pattern} strands {format_size(first.stranded_bytes)}"
        title += " once the pool is emptied" if first.caches else " in pages that stay held"
    return draw_maps(measured_maps(blocks, outcome), ax, title)


def returned(outcome: DataFrame, ax: Axes) -> Axes:
    places = outcome.reset_index().index
    ax.barh(places, outcome.freed_bytes, 0.84, color="#d4d4d4", label="freed")
    ax.barh(places - 0.17, outcome.returned_bytes, 0.3, color=BLUE, label="returned")
    if "stranded_bytes" in outcome:
        ax.barh(places + 0.17, outcome.stranded_bytes, 0.3, color=STRANDED, label="stranded")
    largest = outcome.largest_block_bytes.astype(float)
    if largest.notna().any():
        ax.plot(largest, places, "D", color=INK, markersize=4, label="largest block\nthat still fits", clip_on=False)
    ax.set_yticks(places, list(outcome.allocator + ", " + outcome.pattern), fontsize=8)
    ax.set_ylim(len(outcome) - 0.5, -0.5)
    byte_axis(ax, "x")
    first = outcome.iloc[0]
    title = f"With {first.allocator}, {first.pattern} frees {format_size(first.freed_bytes)}"
    return finish(ax, f"{title} and gets {format_size(first.returned_bytes)} back", grid="x")


def shares_returned(runs: Runs, ax: Axes) -> Axes:
    series = {}
    for label, outcome in runs.items():
        shares = (outcome.returned_bytes / outcome.freed_bytes.clip(lower=1)).clip(upper=1)
        series[label] = dict(zip(outcome.allocator + ", " + outcome.pattern, shares, strict=True))
    every_share = [share for shares in series.values() for share in shares.values()]
    title = f"Of the memory that is freed, {span(every_share, '{:.0%}'.format)} comes back"
    return share_bars(ax, series, title, "share returned")


EXPERIMENT = Experiment(
    "fragmentation",
    "Does freed memory come back?",
    FragmentationParameters,
    measure,
    plots={
        "page-map": Plot(page_map, ["outcome", "blocks"], lambda outcome: 1.8 + outcome.allocator.nunique()),
        "returned": Plot(returned, ["outcome"], lambda outcome: bars_height(len(outcome))),
    },
    overlay=Overlay(shares_returned, "outcome"),
    processes=2,
)
