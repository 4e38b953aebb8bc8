"""How much of the free memory can really be allocated: in one block, and by a loop of decreasing blocks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from ..device.handle import GPU
from ..device.probes.largest import measure_regions
from ..device.probes.rules import measure_rules
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.errors import OutOfMemory, Skipped
from ..model.schema import Listed, PositiveSize
from ..model.sizes import MiB, exact_size, format_size, round_up
from ..plots.colours import colours_for
from ..plots.marks import byte_axis, finish
from ..plots.text import Row
from ..results.results import grouped
from .definition import Experiment, Measurement, Parameters, Plot, with_progress
from .methods import Distinct, LoggedGPU, Method, StoredByName, method_name, one_of
from .result import public_function
from .rows import bar_plot, worded

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

LOOPS: list[Any] = ["classic", "fill"]
CODE = """\
#include <cuda_runtime.h>
#include <vector>

// Allocates every whole page: doubles the block until an allocation fails, then halves it after each failure.
std::vector<void*> fill_gpu() {
    const size_t page = PAGE_BYTES;
    std::vector<void*> blocks;
    bool growing = true;
    for (size_t block = page; block >= page;) {
        size_t free_bytes = 0, total_bytes = 0;
        cudaMemGetInfo(&free_bytes, &total_bytes);  // on Windows, a block beyond it would spill into RAM
        void* pointer = nullptr;
        if (block <= free_bytes && cudaMalloc(&pointer, block) == cudaSuccess) {
            blocks.push_back(pointer);
            if (growing) block *= 2;
        } else {
            cudaGetLastError();  // clears the out-of-memory error
            growing = false;
            block /= 2;
        }
    }
    return blocks;
}"""

Loop = Annotated[Method, one_of("loop", LOOPS), StoredByName]


class BlockParameters(Parameters):
    starts: Annotated[list[PositiveSize], Listed] = Field(
        default=[1000 * MiB, 800 * MiB, 300 * MiB], min_length=1, max_length=100, description="the first block sizes"
    )
    loops: Annotated[list[Loop], Listed, Distinct] = Field(
        default=LOOPS, min_length=1, description="the loops that fill the GPU from each start"
    )


def classic(gpu: GPU, block: int) -> None:
    """Halve the block only while it exceeds free memory. The first failed allocation ends the loop."""
    while block:
        if block > gpu.free_memory():
            block //= 2
        else:
            gpu.allocate(block)


def fill(gpu: GPU, block: int, page: int) -> None:
    """Ask for whole pages: double the block until an allocation fails, then halve it down to a single byte."""
    block = round_up(block, page)
    while gpu.try_allocate(block):
        block *= 2
    while block > 1:
        block = round_up(block // 2, page) if block > page else block // 2
        while gpu.try_allocate(block):
            pass


def descend(gpu: GPU, loop: Callable[[GPU, int], object], start: int) -> tuple[list[Row], Row]:
    """Return a row for each block size that the loop tried, and what it ended with."""
    gpu.require_fill()
    logged = LoggedGPU(gpu.backend)
    with gpu.scope():  # checks that free memory is back afterwards
        try:
            with suppress(OutOfMemory):
                loop(logged, start)
            allocated = sum(block.size for block in logged.blocks)
            return logged.rows, {"allocated_bytes": allocated, "stranded_bytes": gpu.free_memory()}
        finally:
            logged.free_all()


def _measure(gpu: GPU, parameters: BlockParameters) -> Measurement:
    gpu.require_fill()
    found = Measurement()
    page = measure_rules(gpu, "malloc", found.profile["allocators"]).page_bytes
    free = gpu.free_memory()
    regions, fields = measure_regions(gpu, page)
    if not regions:
        raise Skipped("not even one page can be allocated")
    for number, region in enumerate(regions):
        found.add("regions", region=number, size_bytes=region.size, tries=region.tries)

    ours: dict[Method, Any] = {"classic": classic, "fill": partial(fill, page=page)}
    for start in with_progress(gpu, dict.fromkeys(parameters.starts), "filling the GPU"):
        for loop in parameters.loops:
            name = method_name(loop)
            with found.step(f"{name} from {exact_size(start)}"):
                rows, end = retry_if_disturbed(gpu, descend, gpu, ours.get(loop, loop), start)
                for row in rows:
                    found.add("descent", strategy=name, start_bytes=start, **row)
                found.add("outcome", strategy=name, start_bytes=start, **end)

    found.profile |= fields
    largest = regions[0].size
    withheld = fields["withheld_bytes"]
    found.findings = {
        "free_bytes": free,
        "largest_block_bytes": largest,
        "withheld_bytes": withheld,
        "regions": len(regions),
    }
    found.say(f"The largest block is {largest:,} B, which is {format_size(free - largest)} less than the free memory")
    if len(regions) > 1:
        found.say(worded("The {free_bytes} that is free lies in {regions} regions that no block spans", found.findings))
    if withheld:
        found.say(f"The driver withholds {withheld:,} B, which counts as free but cannot be allocated")
    if largest < free:
        found.advice = ["Do not ask for all of the free memory in one block, or give up at the first failure."]
        found.code = CODE.replace("PAGE_BYTES", str(page))
    return found


def measure(session: Session, parameters: BlockParameters) -> Measurement:
    """How much of the free memory can really be allocated?

    This finds the largest block, and then fills the GPU with each of `loops` from each of `starts`. A loop of your own
    is a function of the handle and the first block size.
    """
    found = session.run(_measure, parameters)
    worst_first = sorted(found.rows("outcome"), key=itemgetter("stranded_bytes"), reverse=True)
    for worst, *_ in grouped(worst_first, itemgetter("strategy")).values():
        sentence = "The {strategy} loop leaves up to {stranded_bytes} free, from a start of {start_bytes:exact}"
        found.say(worded(sentence, worst), "descent", "stranded")
    if not worst_first:
        found.unanswered = "none of the loops could be run"
    return found


def descent(table: DataFrame, title: str, ax: Axes) -> Axes:
    """Draw the free memory after each block size that a loop tried, from its largest on."""
    colours = colours_for(table.strategy)
    labels = {name: name for name in colours}  # each goes to its loop's first line only
    for (name, _), rows in table.groupby(["strategy", "start_bytes"], sort=False):
        rows = rows.loc[rows.block_bytes.idxmax() :]
        sizes = rows.block_bytes
        free = rows.free_bytes.clip(lower=1)
        label = labels.pop(name, None)
        ax.plot(sizes, free, "X-", markevery=[-1], markersize=10, alpha=0.7, color=colours[name], label=label)
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    ax.invert_xaxis()
    return finish(ax, title, "block size (a line for each start; ×: the loop ends)", "free memory", "both")


LEFT_FREE = bar_plot("stranded", "outcome", "free at the end", "from {start_bytes:exact}", stranded_bytes="{strategy}")
EXPERIMENT = Experiment(
    "decreasing-block", BlockParameters, measure, [Plot("descent", "descent", descent), LEFT_FREE], overlay=LEFT_FREE
)
decreasing_block = public_function(EXPERIMENT)
