"""Four ways to size work buffers, raced on the same data."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Unpack

from pydantic import Field

from ..device.base import Device
from ..device.session import Session
from ..device.steps.filling import measure_regions
from ..device.steps.holding import Holding, steady
from ..device.steps.rules import measure_rules
from ..model.packing import pack
from ..model.rules import Rules
from ..model.schema import Listed, PositiveSize
from ..model.sizes import KiB, format_size
from ..plots.marks import Series, bars_height, finish, grouped_bars, share_axis
from ..plots.text import counted
from .common.parameters import Amounts, Common, Parameters
from .definition import Experiment, Measurement, Overlay, Plot, Row, Runs
from .overlay import share_bars, span
from .plan.sizing import largest_n
from .result import Result, run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

DATA_SHARES = 0.55, 0.8, 0.93
CODE = """\
#include <cuda_runtime.h>

// Call it once the data is on the GPU. Returns n, or 0 if nothing fits: buffers[i] holds n items of item_bytes[i].
// They lie in one allocation, which cudaFree(buffers[0]) frees. keep_free is for what is loaded later, such as kernels.
size_t allocate_work_buffers(const size_t* item_bytes, int count, void** buffers, size_t keep_free = 0) {
    const size_t align = 256;
    size_t per_item = 0, room = 0, total = 0;
    for (int i = 0; i < count; i++) per_item += item_bytes[i];
    if (per_item == 0 || cudaMemGetInfo(&room, &total) != cudaSuccess) return 0;

    // No block can have all that is free, so step down by a thousandth. A refusal is quick, and harms nothing.
    const size_t step = room / 1000 + 256 * 1024;
    const size_t padding = count * align;
    for (size_t spare = keep_free + step; spare + padding + per_item <= room; spare += step) {
        const size_t n = (room - spare - padding) / per_item;
        void* block = nullptr;
        if (cudaMalloc(&block, n * per_item + padding) == cudaSuccess) {
            size_t offset = 0;
            for (int i = 0; i < count; i++) {
                buffers[i] = static_cast<char*>(block) + offset;
                offset += (n * item_bytes[i] + align - 1) / align * align;
            }
            return n;
        }
        if (cudaGetLastError() != cudaErrorMemoryAllocation) break;
    }
    return 0;
}"""


class SizingParameters(Parameters):
    data_sizes: Annotated[list[PositiveSize], Listed] = Field(
        default=[], max_length=50, description="empty: 55%, 80% and 93% of the largest block"
    )
    item_sizes: Annotated[list[PositiveSize], Listed] = Field(
        default=[4 * KiB, 4 * KiB, 4 * KiB, 12], min_length=1, max_length=100, description="bytes per item, by buffer"
    )


def buffer_sizing(
    device: object = "auto",
    *,
    data_sizes: Amounts = (),
    item_sizes: Amounts = "4 KiB, 4 KiB, 4 KiB, 12",
    **common: Unpack[Common],
) -> Result:
    """How should work buffers be sized?

    Beside each of `data_sizes` (by default 55%, 80% and 93% of the largest block), four strategies choose how many
    items the buffers hold. `item_sizes` has each buffer's bytes per item.
    """
    return run(EXPERIMENT, device, data_sizes=data_sizes, item_sizes=item_sizes, **common)


# The measurement


def _shrinking(n: int, shrink: Callable[[int], int]) -> list[int]:
    guesses = []
    while n:
        guesses.append(n)
        n = shrink(n)
    return guesses


def _planned(known: dict[str, Rules], regions: list[int], data: list[int], items: list[int]) -> int:
    def price(n: int) -> tuple[int, bool]:
        sizes = [*data, *(n * item for item in items)]
        packed = pack(known, "malloc", regions, [(size, 1) for size in sizes])
        return sum(packed.costs), packed.fits

    return largest_n(price, sum(regions))


def _race(device: Device, guesses: list[int], items: list[int]) -> Row:
    """Try each n until one fits, freeing everything in between."""
    failed = fitted = 0
    device.require_fill()
    with Holding(device, checked=False) as held:
        for n in guesses:
            if n and all(held.try_take(n * item) is not None for item in items):
                fitted = n
                break
            failed += 1
            held.clear()
    share = fitted * sum(items) / max(1, held.start)
    return {"n": fitted, "share_used": round(share, 6), "failed_attempts": failed}


def _regions(device: Device, rules: Rules) -> list[int]:
    regions, _ = measure_regions(device, rules)
    return [region.size for region in regions] or [0]


def _measure(device: Device, parameters: SizingParameters) -> Measurement:
    found, items = Measurement(), parameters.item_sizes
    known: dict[str, Rules] = {}
    device.require_fill()
    rules = measure_rules(device, "malloc", known)
    regions = _regions(device, rules)
    data_sizes = sorted(set(parameters.data_sizes) or {max(1, int(regions[0] * share)) for share in DATA_SHARES})
    hopeful = device.startup.total_bytes // sum(items)  # a size chosen for the card, before the data was known
    blocks: list[int] = []  # the data grows by blocks, since a driver is slow to hand out again what was just freed
    with Holding(device, checked=False) as held:
        for done, data in enumerate(data_sizes):
            device.progress(done / len(data_sizes), f"racing beside {format_size(data)} of data")
            with found.step(f"{format_size(data)} of data"):
                missing = data - sum(map(rules.segment, blocks))
                if missing > 0:
                    held.take(missing)
                    blocks.append(missing)
                strategies = {
                    "add-up": [device.free_memory() // sum(items)],
                    "halve": _shrinking(hopeful, lambda n: n // 2),
                    "shrink": _shrinking(hopeful, lambda n: n * 9 // 10),
                    "plan": [_planned(known, regions, blocks, items)],
                }
                for name, guesses in strategies.items():
                    outcome = steady(device, partial(_race, device, guesses, items))
                    found.add("race", strategy=name, data_bytes=data, **outcome)
    lost = None
    with found.step("damage"):
        lost = regions[0] - _regions(device, rules)[0]
    for row in found.rows("race"):
        row["largest_block_lost_bytes"] = lost  # over all the races, as measuring it after each would be slow
    found.profile = {"allocators": known}
    if len(regions) > 1:
        found.advice.append(f"Use several allocations on this GPU: no block spans its {len(regions)} regions.")
    return found


def measure(session: Session, parameters: SizingParameters) -> Measurement:
    found = session.fresh(_measure, parameters)
    for name in dict.fromkeys(row["strategy"] for row in found.rows("race")):
        rows = found.rows("race", strategy=name)
        share = fmean(row["share_used"] for row in rows)
        failed = sum(row["failed_attempts"] for row in rows)
        found.findings[name] = {"share_used": round(share, 6), "failed_attempts": failed}
        found.summary.append(
            f"{name} used {share:.2%} of the memory that the data left, with {counted(failed, 'failed attempt')} "
            f"over {counted(len(rows), 'data size')}."
        )
    found.require_findings()
    found.summary += _damage(found.rows("race"))
    found.advice += [
        "List your buffers in a plan file and ask gpumemlab plan for n; where nobody can list them, use gpumemlab.fit.",
        "If you do retry, free every buffer of the failed attempt first.",
        "In CUDA C++, this function sizes the buffers at run time, on whatever GPU it finds.",
    ]
    found.code = CODE
    return found


def _damage(race: list[Row]) -> list[str]:
    lost = race[-1]["largest_block_lost_bytes"]
    if lost is None:
        return []
    if lost > 0:
        return [f"Retrying fragmented this GPU: its largest block shrank by {lost:,} B."]
    attempts = counted(sum(row["failed_attempts"] for row in race), "failed attempt")
    return [
        f"Retrying did not fragment the GPU, and no reset is needed: after {attempts}, its largest block had not lost "
        "a byte."
    ]


# The plots


def _by_data_size(race: DataFrame, column: str) -> Series:
    return {
        f"{format_size(data)} of data": dict(rows.set_index("strategy")[column])
        for data, rows in race.groupby("data_bytes")
    }


def share_used(race: DataFrame, ax: Axes) -> Axes:
    grouped_bars(ax, _by_data_size(race, "share_used"), label="{:.2%}".format)
    share_axis(ax, "x")
    means = race.groupby("strategy").share_used.mean()
    title = f"Of what the data leaves, {means.idxmax()} uses {means.max():.2%} and halve {means['halve']:.0%}"
    return finish(ax, title, "share used", grid="x")


def failed_attempts(race: DataFrame, ax: Axes) -> Axes:
    grouped_bars(ax, _by_data_size(race, "failed_attempts"), label="{:.0f}".format)
    ax.locator_params("x", integer=True)
    sums = race.groupby("strategy").failed_attempts.sum()
    title = f"In all, {sums.idxmax()} fails {counted(sums.max(), 'time')} and {sums.idxmin()} {sums.min()}"
    return finish(ax, title, "failed attempts", grid="x")


def mean_shares(runs: Runs, ax: Axes) -> Axes:
    series = {label: dict(race.groupby("strategy", sort=False).share_used.mean()) for label, race in runs.items()}
    best = span([max(shares.values()) for shares in series.values()], "{:.1%}".format)
    return share_bars(ax, series, f"The best strategy uses {best} of what the data leaves", "mean share used")


EXPERIMENT = Experiment(
    "buffer-sizing",
    "How should work buffers be sized?",
    SizingParameters,
    measure,
    plots={
        "share-used": Plot(share_used, ["race"], lambda race: bars_height(len(race))),
        "failed-attempts": Plot(failed_attempts, ["race"], lambda race: bars_height(len(race))),
    },
    overlay=Overlay(mean_shares, "race"),
)
