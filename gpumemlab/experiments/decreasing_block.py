"""How much of free memory can really be had."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from ..device.base import Device
from ..device.session import Session
from ..device.steps.filling import measure_regions
from ..device.steps.holding import Holding, steady
from ..device.steps.rules import measure_rules
from ..model.errors import InputError, OutOfMemory, Skipped
from ..model.rules import Rules
from ..model.schema import Listed, PositiveSize
from ..model.sizes import MiB, exact_size, format_size
from ..plots.colours import BLUE, GREEN, ORANGE, PINK, SERIES
from ..plots.marks import bars_height, byte_axis, finish, grouped_bars
from .common.loops import LOOPS, Filling
from .common.parameters import (
    Amounts,
    Common,
    Distinct,
    Method,
    Methods,
    NamedApart,
    Parameters,
    StoredByName,
    method_name,
    one_of,
)
from .definition import Experiment, Measurement, Overlay, Plot, Row, Runs
from .overlay import size_bars, span
from .result import Result, run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

MOST_STARTS_DRAWN = 5
CODE = """\
#include <cuda_runtime.h>
#include <vector>

// Takes every whole page: doubles the block until the first refusal, then halves it after each one.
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
            cudaGetLastError();  // clears the refusal
            growing = false;
            block /= 2;
        }
    }
    return blocks;
}"""


Loop = Annotated[Method, one_of("loop", LOOPS), StoredByName]


class BlockParameters(Parameters):
    starts: Annotated[list[PositiveSize], Listed, Distinct] = Field(
        default=[1000 * MiB, 800 * MiB, 300 * MiB], min_length=1, max_length=100, description="the first block sizes"
    )
    loops: Annotated[list[Loop], Listed, Distinct, NamedApart] = Field(
        default=list(LOOPS), min_length=1, description="the loops that fill the GPU from each start"
    )


def decreasing_block(
    device: object = "auto",
    *,
    starts: Amounts = "1000 MiB, 800 MiB, 300 MiB",
    loops: Methods = "classic, fill",
    **common: Unpack[Common],
) -> Result:
    """How much of the free memory can really be had?

    Finds the largest block, then fills the GPU with each of `loops` from each of `starts`. A loop of your own is a
    function `loop(gpu, start)` that calls `gpu.allocate(size)`, `gpu.free(block)` and `gpu.free_memory()`.
    """
    return run(EXPERIMENT, device, starts=starts, loops=loops, **common)


# The measurement


def _descend(device: Device, loop: Callable[[Filling, int], object], start: int, page: int) -> tuple[list[Row], Row]:
    """The loop's rows, and where it ended."""
    device.require_fill()
    with Holding(device) as held:
        gpu = Filling(held, page)
        try:
            loop(gpu, start)
        except OutOfMemory:
            pass  # a refusal that the loop does not catch is its end
        except (InputError, TypeError, AttributeError) as error:
            raise InputError(
                f"the loop {method_name(loop)} cannot be used: {error}. A loop is a function of gpu and start that "
                "calls only gpu.allocate(size), gpu.free(block) and gpu.free_memory()"
            ) from None
        allocated = sum(block.size for block in gpu.live)
        return gpu.rows, {"allocated_bytes": allocated, "stranded_bytes": gpu.free_memory()}


def _measure(device: Device, starts: list[int], pickled_loops: bytes) -> Measurement:
    found = Measurement()
    known: dict[str, Rules] = {}
    device.require_fill()
    rules = measure_rules(device, "malloc", known)
    free = device.free_memory()
    regions, fields = measure_regions(device, rules)
    if not regions:
        raise Skipped("not even one page can be allocated")
    for number, region in enumerate(regions):
        found.add("regions", region=number, size_bytes=region.size, tries=region.tries)

    loops = pickle.loads(pickled_loops)
    for done, start in enumerate(starts):
        device.progress(done / len(starts), f"descending from {format_size(start)}")
        for name, loop in loops.items():
            with found.step(f"{name} from {exact_size(start)}"):
                rows, end = steady(device, partial(_descend, device, loop, start, rules.page_bytes))
                for row in rows:
                    found.add("descent", strategy=name, start_bytes=start, **row)
                found.add("outcome", strategy=name, start_bytes=start, **end)

    withheld = min([fields["withheld_bytes"], *(row["stranded_bytes"] for row in found.rows("outcome"))])
    found.profile = fields | {"allocators": known}
    found.findings = {
        "free_bytes": free,
        "largest_block_bytes": regions[0].size,
        "withheld_bytes": withheld,
        "regions": len(regions),
    }
    found.code = CODE.replace("PAGE_BYTES", str(rules.page_bytes))
    return found


def _pickled(loops: list[Method]) -> bytes:
    """Plain pickle cannot carry a function that a notebook's cell defined."""
    import cloudpickle

    try:
        return cloudpickle.dumps({method_name(loop): LOOPS[loop] if isinstance(loop, str) else loop for loop in loops})
    except (pickle.PicklingError, TypeError) as error:
        raise InputError(
            f"your loop uses something that cannot go to another process ({error}): use only the gpu that it is given"
        ) from None


def measure(session: Session, parameters: BlockParameters) -> Measurement:
    found = session.fresh(_measure, parameters.starts, _pickled(parameters.loops))
    findings, outcomes = found.findings, found.rows("outcome")
    if not outcomes:
        found.unanswered = "none of the loops could be run"
    largest = f"Of {findings['free_bytes']:,} B free, the largest single block is {findings['largest_block_bytes']:,} B"
    largest += f" (found in {found.rows('regions')[0]['tries']} tries)"
    if findings["regions"] > 1:
        largest += f": memory lies in {findings['regions']} regions that no block spans"
    found.summary.append(f"{largest}.")
    for name in dict.fromkeys(row["strategy"] for row in outcomes):
        found.summary.append(_worst_start(found.rows("outcome", strategy=name)) + ".")
    found.summary.append(
        f"{findings['withheld_bytes']:,} B is withheld: it is counted as free, but no request can have it."
    )
    found.advice = [
        "Never ask for all of free memory in one block, and do not stop at the first refusal.",
        "Pinned host memory is no way out: kernels reach it over the bus, about ten times slower in one published "
        "case, and it locks RAM that the rest of the machine needs.",
    ]
    return found


def _worst_start(outcomes: list[Row]) -> str:
    worst = max(outcomes, key=lambda row: row["stranded_bytes"])
    return (
        f"The {worst['strategy']} loop leaves up to {format_size(worst['stranded_bytes'])} free, "
        f"from a start of {exact_size(worst['start_bytes'])}"
    )


# The plots


def _way_down(rows: DataFrame) -> DataFrame:
    """From the largest block on: the sizes that the loop got, and the refusal after the last of them."""
    rows = rows.loc[rows.block_bytes.idxmax() :]
    got = rows.blocks > 0
    last_step = rows.step[got].max() + 1 if got.any() else rows.step.min()
    return rows[got | (rows.step == last_step)]


def descent(table: DataFrame, outcome: DataFrame, ax: Axes) -> Axes:
    meaning = "block size (×: the loop gets no more)"
    worst_by_start = outcome.groupby("start_bytes").stranded_bytes.max()
    if len(worst_by_start) > MOST_STARTS_DRAWN:
        table = table[table.start_bytes.isin(worst_by_start.nlargest(MOST_STARTS_DRAWN).index)]
        meaning += f", from the {MOST_STARTS_DRAWN} worst starts"
    colours = dict(zip(table.start_bytes.unique(), cycle(SERIES)))
    lines = dict(zip(table.strategy.unique(), cycle(["o-", ":", "--", "-."])))
    for (name, start), rows in table.groupby(["strategy", "start_bytes"], sort=False):
        rows = _way_down(rows)
        free = rows.free_bytes.clip(lower=1)
        label = f"{name} from {format_size(start)}"
        ax.plot(rows.block_bytes, free, lines[name], color=colours[start], markersize=4, label=label)
        ax.plot(rows.block_bytes.iloc[-1], free.iloc[-1], "X", color=colours[start], markersize=10, mec="white")
    byte_axis(ax, "x", log=True)
    byte_axis(ax, "y", log=True)
    ax.invert_xaxis()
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


def left_free(runs: Runs, ax: Axes) -> Axes:
    series = {
        label: {f"{row.strategy} from {exact_size(row.start_bytes)}": row.stranded_bytes for row in table.itertuples()}
        for label, table in runs.items()
    }
    left = [size for sizes in series.values() for size in sizes.values()]
    return size_bars(ax, series, f"The loops leave {span(left)} free", "still free when the loop ends")


EXPERIMENT = Experiment(
    "decreasing-block",
    "How much of the free memory can really be had?",
    BlockParameters,
    measure,
    plots={
        "descent": Plot(descent, ["descent", "outcome"]),
        "stranded": Plot(stranded, ["outcome"], lambda outcome: bars_height(len(outcome))),
    },
    overlay=Overlay(left_free, "outcome"),
)
