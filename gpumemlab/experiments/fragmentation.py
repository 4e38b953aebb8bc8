"""Whether freed memory comes back.

Stranded memory is what an allocator keeps reserved, with its cache emptied, beyond the bytes that are allocated.
"""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from random import Random
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.allocators import Allocator, process_groups
from ..device.handle import GPU
from ..device.probes.largest import take_regions
from ..device.probes.rules import find_rules
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.errors import InputError
from ..model.rules import Rules
from ..model.schema import Count, Listed, PositiveSize
from ..model.search import largest
from ..model.sizes import KiB, MiB, ceil_div, exact_size, format_size, round_up
from ..model.trace import Trace
from ..plots.colours import BLUE, INK, STRANDED
from ..plots.marks import bars_height, byte_axis, finish
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot
from .methods import Allocators, Distinct, LoggedGPU, Method, StoredByName, method_name, one_of
from .overlay import bars_overlay
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

FINDINGS = "freed_bytes", "returned_bytes", "stranded_bytes", "largest_block_bytes"
MIN_BLOCKS, MAX_BLOCKS = 16, 8192
CODE = """\
#include <cuda_runtime.h>

// A pool for the blocks that stay, so that none shares a page with blocks that come and go. Call it once.
// Allocate with cudaMallocFromPoolAsync(&pointer, bytes, pool, stream), and free with cudaFreeAsync.
cudaError_t create_long_lived_pool(cudaMemPool_t* pool) {
    cudaMemPoolProps properties = {};
    properties.allocType = cudaMemAllocationTypePinned;  // the only type: it does not mean host memory here
    properties.location.type = cudaMemLocationTypeDevice;
    cudaGetDevice(&properties.location.id);
    return cudaMemPoolCreate(pool, &properties);
}"""


def every_other(gpu: GPU, size: int, count: int, random: Random) -> None:
    blocks = [gpu.allocate(size) for _ in range(count)]
    gpu.free(blocks[::2])


def churn(gpu: GPU, size: int, count: int, random: Random) -> None:
    """Allocate blocks of random sizes, replace them at random, then free half."""
    blocks: list = []
    for step in range(count // 2):
        if step >= count // 4:
            gpu.free(blocks.pop(random.randrange(len(blocks))))
        blocks.append(gpu.allocate(random.randint(1, 8 * size)))
    gpu.free(random.sample(blocks, len(blocks) // 2))


def small_among_large(gpu: GPU, size: int, count: int, random: Random) -> None:
    """Leave small blocks among large ones that come and go, in two rounds."""
    for _ in range(2):
        large = []
        for _ in range(count // 9):  # a large and a small block come to about nine times `size`
            large.append(gpu.allocate(random.randint(4 * size, 12 * size)))
            gpu.allocate(random.randint(ceil_div(size, 4), size))
        gpu.free(large)


PATTERNS = {"every-other": every_other, "whole-pages": every_other, "churn": churn, "pinning": small_among_large}
Pattern = Annotated[Method, one_of("pattern", PATTERNS), StoredByName]


class FragmentationParameters(Parameters):
    allocators: Allocators = []
    patterns: Annotated[list[Pattern], Listed, Distinct] = Field(
        default=list(PATTERNS), min_length=1, description="the findings are those of the first"
    )
    block_size: PositiveSize = Field(default=64 * KiB, description="the block of every-other, and the others' scale")
    arena: PositiveSize = Field(default=64 * MiB, description="about how much a pattern allocates")
    seed: Count = Field(default=0, ge=0, description="for the random patterns")


def _run_pattern(gpu: GPU, pattern: Method, page: int, parameters: FragmentationParameters) -> None:
    if callable(pattern):
        pattern(gpu)
        return
    size, fewest = (page, 2) if pattern == "whole-pages" else (parameters.block_size, MIN_BLOCKS)
    count = min(MAX_BLOCKS, parameters.arena // size // 2 * 2)
    PATTERNS[pattern](gpu, size, max(fewest, count), Random(parameters.seed))


def _record(gpu: GPU, parameters: FragmentationParameters) -> tuple[Measurement, dict[str, Trace], int]:
    """Run each pattern once, so that every allocator gets the same calls. Then end with memory still allocated."""
    found, traces = Measurement(), {}
    page = find_rules(gpu, "malloc").page_bytes
    for pattern in parameters.patterns:
        name, logged = method_name(pattern), LoggedGPU(gpu.backend)
        with found.step(name):
            _run_pattern(logged, pattern, page, parameters)
            if not logged.trace:
                raise InputError(f"the pattern {name} allocates nothing")
            traces[name] = logged.trace
        logged.free_all()
    never_freed = gpu.play(next(iter(traces.values())))[1][-1] if traces else 0
    return found, traces, never_freed


def play(gpu: GPU, allocator: type[Allocator], rules: Rules, trace: Trace, free: int | None) -> tuple[Row, list[Row]]:
    """Return a pattern's outcome and a row for each block. `free` is what can be allocated, if the rest is taken."""
    with gpu.scope(allocator, checked=False) as scope:
        addresses, used = scope.play(trace)
        scope.trim()
        peak, reserved = max(used), scope.used_memory()
        allocated = sum(block.size for block in scope.blocks)
        freed = trace.peak_with(trace.sizes) - allocated

        largest_block = None
        if free:  # as if the pattern's peak had exactly filled the GPU
            with gpu.scope(checked=False) as the_rest:
                if free > peak:
                    the_rest.allocate(free - peak)
                largest_block = largest(scope.fits, guess=peak, limit=peak, step=rules.granule_bytes)

        scope.free_all()
        outcome = {
            "peak_bytes": peak,
            "freed_bytes": freed,
            "returned_bytes": min(freed, peak - reserved),  # a page also gives back its unused end, which nobody freed
            "stranded_bytes": reserved - allocated,
            "live_bytes": allocated,
            "cached_bytes": used[-1] - reserved,
            "largest_block_bytes": largest_block,
            "left_after_free_bytes": scope.used_memory(),
            "retry_peak_bytes": max(scope.play(trace)[1]),
            "page_bytes": rules.page_bytes,
            "caches": rules.caches,
        }

    origin = min(addresses)
    if not rules.straddles:
        origin -= origin % rules.page_bytes
    drops = [after - before for before, after in pairwise([0, *used])]
    return outcome, [
        {"size_bytes": size, "offset_bytes": address - origin, "taken_bytes": drops[born], "born": born, "died": died}
        for size, address, born, died in zip(trace.sizes, addresses, *trace.lifetimes(), strict=True)
    ]


def _take_all_but(ballast: GPU, traces: dict[str, Trace], all_rules: list[Rules]) -> int:
    """Fill the GPU once, except for more than any of the traces can need. Return what is left."""
    ballast.require_fill()
    malloc = find_rules(ballast, "malloc")
    needs = [
        sum(2 * rules.rounded(size) for size in trace.sizes) + 4 * max(rules.page_bytes, rules.medium_page_bytes)
        for trace in traces.values()
        for rules in all_rules
    ]
    hole = ballast.allocate(round_up(max(needs), malloc.page_bytes))
    take_regions(ballast, malloc.page_bytes)
    ballast.free(hole)
    return hole.size


def _play_all(
    gpu: GPU, group: list[type[Allocator]], traces: dict[str, Trace], found: Measurement
) -> tuple[Measurement, int]:
    """Also return the free memory that this process found at its start."""
    all_rules = {}
    for allocator in group:
        with found.step(allocator.name):
            all_rules[allocator] = find_rules(gpu, allocator)

    with gpu.scope(checked=False) as ballast:
        free = None
        # An allocator that must not meet a full GPU comes first, and gets no figure for its largest block.
        for done, allocator in enumerate(sorted(all_rules, key=lambda allocator: allocator.may_fill)):
            gpu.progress(done / len(all_rules), f"playing the patterns with {allocator.name}")
            if allocator.may_fill and not free:
                with found.step("largest block"):
                    free = _take_all_but(ballast, traces, list(all_rules.values()))
            for pattern, trace in traces.items():
                with found.step(f"{allocator.name}, {pattern}"):
                    once = partial(play, gpu, allocator, all_rules[allocator], trace, free)
                    outcome, blocks = retry_if_disturbed(gpu, once, key=lambda answer: answer[0])
                    found.add("outcome", allocator=allocator.name, pattern=pattern, **outcome)
                    for block in blocks:
                        found.add("blocks", allocator=allocator.name, pattern=pattern, **block)
    return found, gpu.startup.free_bytes


def measure(session: Session, parameters: FragmentationParameters) -> Measurement:
    found, traces, never_freed = session.run(_record, parameters)
    was_alone = session.alone()
    for group in process_groups(parameters.allocators) if traces else []:
        found, free_afterwards = session.run(_play_all, group, traces, found)
    names = [allocator.name for allocator in parameters.allocators]
    outcomes = found.tables.get("outcome", [])
    outcomes.sort(key=lambda row: names.index(row["allocator"]))

    first_pattern = found.rows("outcome", pattern=method_name(parameters.patterns[0]))
    found.findings = {row["allocator"]: {name: row[name] for name in FINDINGS} for row in first_pattern}
    found.require_findings()
    first_allocator = found.rows("outcome", allocator=first_pattern[0]["allocator"])
    described = first_pattern + [row for row in first_allocator if row not in first_pattern]
    found.summary = [_sentence(row, parameters.block_size) for row in described]
    found.summary.append(_lasting_damage(outcomes))
    if never_freed and was_alone and session.alone():
        lost = session.startup.free_bytes - free_afterwards  # type: ignore[union-attr]
        found.add("exit", held_bytes=never_freed, lost_bytes=lost)
        what = f"{lost:,} B less free memory" if lost > 0 else "all of it free again"
        found.summary.append(f"A process ended with {format_size(never_freed)} allocated, and the next found {what}.")
    if any(row["returned_bytes"] < row["freed_bytes"] for row in outcomes):
        found.advice = [
            "Free related blocks together: a page comes back only when its last block is freed.",
            "Keep long-lived blocks apart from short-lived ones: allocate them first, or from a pool of their own.",
        ]
        found.code = CODE
    return found


def _sentence(row: Row, block_size: int) -> str:
    pattern = f"the pattern {row['pattern']}"
    if row["pattern"] == "every-other":
        pattern = f"freeing every other {exact_size(block_size)} block"
    sentence = (
        f"With {row['allocator']}, {pattern} returns {format_size(row['returned_bytes'])} of the "
        f"{format_size(row['freed_bytes'])} freed, and leaves {format_size(row['stranded_bytes'])} stranded"
    )
    if row["largest_block_bytes"] is not None:
        sentence += f"; the largest block that fits is {format_size(row['largest_block_bytes'])}"
    return f"{sentence}."


def _lasting_damage(outcomes: list[Row]) -> str:
    def loss(row: Row) -> int:
        # The peak of a cache varies with how it breaks ties, so a higher peak there is no damage.
        higher_peak = 0 if row["caches"] else row["retry_peak_bytes"] - row["peak_bytes"]
        return max(row["left_after_free_bytes"], higher_peak)

    worst = max(outcomes, key=loss)
    if loss(worst) > 0:
        return f"With {worst['allocator']}, {format_size(loss(worst))} is still lost after everything is freed."
    return "Freeing everything and emptying the cache gave every byte back, so a retry starts clean."


def page_map(outcome: DataFrame, blocks: DataFrame, ax: Axes) -> Axes:
    from ..plots.pages import draw_maps, measured_maps

    first = outcome.iloc[0]
    title = f"With {first.allocator}, {first.pattern} leaves {format_size(first.stranded_bytes)} stranded"
    return draw_maps(measured_maps(blocks, outcome), ax, f"{title} in partly used pages")


def returned(outcome: DataFrame, ax: Axes) -> Axes:
    places = outcome.index
    ax.barh(places, outcome.freed_bytes, 0.84, color="#d4d4d4", label="freed")
    ax.barh(places - 0.17, outcome.returned_bytes, 0.3, color=BLUE, label="returned")
    ax.barh(places + 0.17, outcome.stranded_bytes, 0.3, color=STRANDED, label="stranded")
    if outcome.largest_block_bytes.notna().any():
        largest_blocks = outcome.largest_block_bytes.astype(float)
        ax.plot(largest_blocks, places, "D", color=INK, markersize=4, label="largest block\nthat fits", clip_on=False)
    ax.set_yticks(places, list(outcome.allocator + ", " + outcome.pattern), fontsize=8)
    ax.set_ylim(len(outcome) - 0.5, -0.5)
    byte_axis(ax, "x")
    first = outcome.iloc[0]
    title = f"With {first.allocator}, {first.pattern} frees {format_size(first.freed_bytes)}"
    return finish(ax, f"{title} and gets {format_size(first.returned_bytes)} back", grid="x")


def _shares_returned(outcome: DataFrame) -> dict[str, float]:
    shares = (outcome.returned_bytes / outcome.freed_bytes.clip(lower=1)).clip(upper=1)
    return dict(zip(outcome.allocator + ", " + outcome.pattern, shares, strict=True))


EXPERIMENT = Experiment(
    "fragmentation",
    "Does freed memory come back?",
    FragmentationParameters,
    measure,
    plots={
        "page-map": Plot(page_map, ["outcome", "blocks"], lambda outcome: 1.8 + outcome.allocator.nunique()),
        "returned": Plot(returned, ["outcome"], lambda outcome: bars_height(len(outcome))),
    },
    overlay=bars_overlay(
        "outcome", _shares_returned, "With {first} gets back {span} of what it frees", "share returned", shares=True
    ),
)
fragmentation = public_function(EXPERIMENT)
