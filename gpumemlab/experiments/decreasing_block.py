"""How much of the free memory can really be allocated: in one block, and by a loop of decreasing blocks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from ..device.handle import GPU
from ..device.probes.largest import measure_regions
from ..device.probes.rules import measure_rules
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.errors import OutOfMemory, Skipped
from ..model.schema import Listed, PositiveSize
from ..model.sizes import MiB, exact_size, format_size, round_up
from ..plots.colours import BLUE, GREEN, ORANGE, PINK, SERIES
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot
from .methods import Distinct, LoggedGPU, Method, StoredByName, method_name, one_of
from .overlay import bars_overlay
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

LOOPS = ["classic", "fill"]
MOST_STARTS_DRAWN = 5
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
        default=list(LOOPS), min_length=1, description="the loops that fill the GPU from each start"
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
    found = Measurement(profile={"allocators": {}})
    page = measure_rules(gpu, "malloc", found.profile["allocators"]).page_bytes
    free = gpu.free_memory()
    regions, fields = measure_regions(gpu, page)
    if not regions:
        raise Skipped("not even one page can be allocated")
    for number, region in enumerate(regions):
        found.add("regions", region=number, size_bytes=region.size, tries=region.tries)

    ours: dict[Method, Callable[..., object]] = {"classic": classic, "fill": partial(fill, page=page)}
    for done, start in enumerate(dict.fromkeys(parameters.starts)):
        gpu.progress(done / len(parameters.starts), f"filling the GPU from {format_size(start)}")
        for loop in parameters.loops:
            name = method_name(loop)
            with found.step(f"{name} from {exact_size(start)}"):
                rows, end = retry_if_disturbed(gpu, partial(descend, gpu, ours.get(loop, loop), start))
                for row in rows:
                    found.add("descent", strategy=name, start_bytes=start, **row)
                found.add("outcome", strategy=name, start_bytes=start, **end)

    found.profile |= fields
    found.findings = {
        "free_bytes": free,
        "largest_block_bytes": regions[0].size,
        "withheld_bytes": min([fields["withheld_bytes"], *(row["stranded_bytes"] for row in found.rows("outcome"))]),
        "regions": len(regions),
    }
    if regions[0].size < free:
        found.advice = ["Do not ask for all of the free memory in one block, or give up at the first failure."]
        found.code = CODE.replace("PAGE_BYTES", str(page))
    return found


def measure(session: Session, parameters: BlockParameters) -> Measurement:
    found = session.run(_measure, parameters)
    free, largest, withheld, regions = found.findings.values()
    answer = f"The largest block is {largest:,} B, which is {format_size(free - largest)} less than the free memory"
    if regions > 1:
        answer += f": the {format_size(free)} that is free lies in {regions} regions that no block spans"
    found.summary.append(f"{answer}.")
    for name in dict.fromkeys(row["strategy"] for row in found.rows("outcome")):
        found.summary.append(f"{_worst_start(found.rows('outcome', strategy=name))}.")
    if withheld:
        found.summary.append(f"The driver withholds {withheld:,} B, which counts as free but cannot be allocated.")
    if not found.rows("outcome"):
        found.unanswered = "none of the loops could be run"
    return found


def _worst_start(outcomes: list[Row]) -> str:
    worst = max(outcomes, key=lambda row: row["stranded_bytes"])
    return (
        f"The {worst['strategy']} loop leaves up to {format_size(worst['stranded_bytes'])} free, "
        f"from a start of {exact_size(worst['start_bytes'])}"
    )


def descent(table: DataFrame, outcome: DataFrame, ax: Axes) -> Axes:
    """Draw free memory after each block size that a loop got, from its largest on."""
    worst_starts = outcome.groupby("start_bytes").stranded_bytes.max().nlargest(MOST_STARTS_DRAWN).index
    colours = dict(zip(worst_starts, SERIES, strict=False))
    lines = dict(zip(table.strategy.unique(), cycle(["o-", ":", "--", "-."])))
    drawn = table[table.start_bytes.isin(worst_starts)]
    for (name, start), rows in drawn.groupby(["strategy", "start_bytes"], sort=False):
        rows = rows.loc[rows.block_bytes.idxmax() :]
        succeeded = rows.blocks > 0
        rows = rows[succeeded | succeeded.shift(fill_value=True)]  # with the failure that follows a success
        sizes, free = rows.block_bytes, rows.free_bytes.clip(lower=1)
        ax.plot(sizes, free, lines[name], color=colours[start], ms=4, label=f"{name} from {format_size(start)}")
        ax.plot(sizes.iloc[-1], free.iloc[-1], "X", color=colours[start], ms=10, markeredgecolor="white")
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    ax.invert_xaxis()
    meaning = "block size (×: the loop gets no more)"
    if len(drawn) < len(table):
        meaning += f", from the {MOST_STARTS_DRAWN} worst starts"
    worst = outcome.groupby("strategy", sort=False).stranded_bytes.max()
    ends = ", ".join(f"{name} up to {format_size(left)}" for name, left in worst.items())
    return finish(ax, f"Left free at the end: {ends}", meaning, "free memory", "both")


def stranded(outcome: DataFrame, ax: Axes) -> Axes:
    series = {
        name: {f"from {exact_size(row.start_bytes)}": row.stranded_bytes for row in rows.itertuples()}
        for name, rows in outcome.groupby("strategy", sort=False)
    }
    grouped_bars(ax, series, [ORANGE, BLUE, GREEN, PINK])
    byte_axis(ax, "x")
    return finish(ax, _worst_start(outcome.to_dict("records")), "still free when the loop ends", grid="x")


def _left_free(outcome: DataFrame) -> dict[str, float]:
    return dict(outcome.groupby("strategy", sort=False).stranded_bytes.max())


EXPERIMENT = Experiment(
    "decreasing-block",
    "How much of the free memory can really be allocated?",
    BlockParameters,
    measure,
    plots={
        "descent": Plot(descent, ["descent", "outcome"]),
        "stranded": Plot(stranded, ["outcome"], lambda outcome: bars_height(len(outcome))),
    },
    overlay=bars_overlay(
        "outcome", _left_free, "The {first} loop leaves {span} free", "still free at the end, from the worst start"
    ),
)
decreasing_block = public_function(EXPERIMENT)
