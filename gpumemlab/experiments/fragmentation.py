"""Whether freed memory comes back.

Stranded memory is what an allocator keeps reserved, with its cache emptied, beyond the bytes that are allocated.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from operator import itemgetter
from random import Random
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.allocators import Allocator, process_groups
from ..device.handle import GPU, Block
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
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot, with_progress
from .methods import Allocators, Distinct, LoggedGPU, Method, StoredByName, method_name, one_of
from .result import public_function
from .rows import bar_plot, worded

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

FINDINGS = "freed_bytes", "returned_bytes", "stranded_bytes", "largest_block_bytes"
MIN_BLOCKS = 16
MAX_BLOCKS = 8192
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
    blocks: list[Block] = []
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
    pairs = parameters.arena // (2 * size)
    count = max(fewest, min(2 * pairs, MAX_BLOCKS))
    PATTERNS[pattern](gpu, size, count, Random(parameters.seed))


def _record(gpu: GPU, parameters: FragmentationParameters) -> tuple[Measurement, dict[str, Trace], int, int]:
    """Run each pattern once, so that every allocator gets the same calls. Then end with memory still allocated.

    Besides the traces, return malloc's page size and the memory that was never freed.
    """
    found = Measurement()
    traces = {}
    page = find_rules(gpu, "malloc").page_bytes
    for pattern in parameters.patterns:
        name = method_name(pattern)
        logged = LoggedGPU(gpu.backend)
        with found.step(name):
            _run_pattern(logged, pattern, page, parameters)
            traces[name] = logged.trace
            if not traces[name]:
                raise InputError(f"the pattern {name} allocates nothing")
        logged.free_all()
    if not traces:
        found.require_findings()  # gives the reasons
    first_trace, *_ = traces.values()
    return found, traces, page, gpu.run(GPU.play, first_trace).used_bytes


def play(gpu: GPU, allocator: type[Allocator], rules: Rules, trace: Trace) -> tuple[Row, list[Row]]:
    """Return a pattern's outcome, and a row for each block. A second play shows whether the first did damage."""
    with gpu.scope(allocator, checked=False) as scope:
        addresses, used = scope.play(trace)
        scope.trim()
        peak = max(used)
        reserved = scope.used_memory()
        allocated = sum(block.size for block in scope.blocks)
        freed = trace.peak_with(trace.sizes) - allocated
        scope.free_all()
        left_after_free = scope.used_memory()
        _, used_again = scope.play(trace)
        outcome = {
            "peak_bytes": peak,
            "freed_bytes": freed,
            "returned_bytes": min(freed, peak - reserved),  # a page also gives back its unused end, which nobody freed
            "stranded_bytes": reserved - allocated,
            "live_bytes": allocated,
            "cached_bytes": used[-1] - reserved,
            "largest_block_bytes": None,
            "left_after_free_bytes": left_after_free,
            "retry_peak_bytes": max(used_again),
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


def largest_block(gpu: GPU, allocator: type[Allocator], rules: Rules, trace: Trace, free: int) -> int:
    """Return the largest block that fits after a pattern whose peak filled the GPU. Only `free` bytes are left."""

    @contextmanager
    def after_the_pattern() -> Iterator[GPU]:
        with gpu.scope(allocator, checked=False) as scope:
            _, used = scope.play(trace)
            scope.trim()
            scope.allocate(free - max(used), "malloc")
            yield scope

    def fits_after_a_new_play(size: int) -> bool:
        with after_the_pattern() as scope:
            return scope.fits(size)

    with after_the_pattern() as scope:
        size = largest(scope.fits, guess=rules.page_bytes, limit=free, step=rules.granule_bytes)
    if allocator.has_model:
        return size
    # A user's allocator may never reuse the block of a try, so that search can end too low.
    return largest(fits_after_a_new_play, guess=size, limit=free, step=rules.granule_bytes)


def _play_all(
    gpu: GPU, group: list[type[Allocator]], traces: dict[str, Trace], page: int, found: Measurement
) -> tuple[Measurement, int]:
    """Play every trace with every allocator. Also return the free memory that this process found at its start."""
    on_a_full_gpu = []
    for allocator in with_progress(gpu, group, "playing the patterns"):
        with found.step(allocator.name):
            rules = find_rules(gpu, allocator)
            for pattern, trace in traces.items():
                with found.step(f"{allocator.name}, {pattern}"):
                    outcome, blocks = retry_if_disturbed(gpu, play, gpu, allocator, rules, trace, key=itemgetter(0))
                    row = found.add("outcome", allocator=allocator.name, pattern=pattern, **outcome)
                    for block in blocks:
                        found.add("blocks", allocator=allocator.name, pattern=pattern, **block)
                    if allocator.may_fill:
                        on_a_full_gpu.append((row, partial(largest_block, gpu, allocator, rules, trace)))

    if on_a_full_gpu:
        # Filling a GPU is slow, so it is filled once, around a hole that holds any of the patterns.
        with found.step("largest block"), gpu.scope(checked=False) as ballast:
            highest_peak = max(row["peak_bytes"] for row, _ in on_a_full_gpu)
            hole = ballast.allocate(round_up(2 * highest_peak, page))
            take_regions(ballast, page)
            ballast.free(hole)
            for row, find_largest in on_a_full_gpu:
                row["largest_block_bytes"] = retry_if_disturbed(gpu, find_largest, hole.size)
    return found, gpu.startup.free_bytes


def measure(session: Session, parameters: FragmentationParameters) -> Measurement:
    """Does freed memory come back?

    This plays `patterns`, of about `arena` bytes in blocks of about `block_size`, with `allocators`: names or your own
    subclasses of `gpumemlab.Allocator` (by default all that are safe). A pattern of your own is a function of the
    handle, which allocates and frees.
    """
    found, traces, page, never_freed = session.run(_record, parameters)
    was_alone = session.alone()
    for group in process_groups(session.allocators):
        found, free_afterwards = session.run(_play_all, group, traces, page, found)

    outcomes = found.rows("outcome")
    first_pattern = [row for row in outcomes if row["pattern"] == method_name(parameters.patterns[0])]
    found.findings = {row["allocator"]: {name: row[name] for name in FINDINGS} for row in first_pattern}
    found.require_findings()
    for row in first_pattern:
        found.say(_sentence(row, parameters.block_size), "page-map", "returned")
    worst = max(outcomes, key=_lost)
    if _lost(worst) > 0:
        found.say(f"With {worst['allocator']}, {format_size(_lost(worst))} is still lost after everything is freed")
    else:
        found.say("Freeing everything and emptying the cache gave every byte back, so a retry starts clean")
    if was_alone and session.alone():
        lost = session.startup.free_bytes - free_afterwards  # type: ignore[union-attr]
        row = found.add("exit", held_bytes=never_freed, lost_bytes=lost)
        found.say(worded("A process ended with {held_bytes} allocated, of which {lost_bytes} stayed in use", row))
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
    outcome = worded("returns {returned_bytes} of the {freed_bytes} freed, and leaves {stranded_bytes} stranded", row)
    return f"With {row['allocator']}, {pattern} {outcome}"


def _lost(row: Row) -> int:
    # The peak of a cache varies with how it breaks ties, so a higher peak there is no damage.
    higher_peak = 0 if row["caches"] else row["retry_peak_bytes"] - row["peak_bytes"]
    return max(row["left_after_free_bytes"], higher_peak)


def page_map(outcome: DataFrame, title: str, ax: Axes, blocks: DataFrame) -> Axes:
    from ..plots.pages import draw_maps, measured_maps

    ax.figure.set_figheight(2 + outcome.allocator.nunique())
    return draw_maps(measured_maps(blocks, outcome), ax, title)


RETURNED = bar_plot(
    "returned",
    "outcome",
    "",
    "{allocator},\n{pattern}",
    freed_bytes="freed",
    stranded_bytes="stranded",  # second, so that it is orange as in the page map
    returned_bytes="returned",
)
EXPERIMENT = Experiment(
    "fragmentation",
    FragmentationParameters,
    measure,
    plots=[Plot("page-map", "outcome", page_map, ("blocks",)), RETURNED],
    overlay=bar_plot("returned", "outcome", "stranded", "{allocator}, {pattern}", stranded_bytes=""),
)
fragmentation = public_function(EXPERIMENT)
