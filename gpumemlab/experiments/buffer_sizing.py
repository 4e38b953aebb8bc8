"""Four ways to size work buffers, compared beside the same data."""

from __future__ import annotations

from operator import itemgetter
from statistics import fmean
from typing import Annotated

from pydantic import Field

from ..device.handle import GPU
from ..device.probes.largest import measure_regions
from ..device.probes.rules import measure_rules
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.errors import Skipped
from ..model.packing import pack
from ..model.rules import Rules
from ..model.schema import Listed, PositiveSize
from ..model.search import largest
from ..model.sizes import KiB, format_size
from ..plots.text import Row
from ..results.results import grouped
from .definition import Experiment, Measurement, Parameters, with_progress
from .result import public_function
from .rows import bar_plot, worded

DATA_SHARES = 0.55, 0.8, 0.93
CODE = """\
#include <cuda_runtime.h>

// Call it once the data is on the GPU. Returns n, or 0 if nothing fits: buffers[i] holds n items of item_bytes[i].
// They lie in one allocation, which cudaFree(buffers[0]) frees. keep_free is for what is loaded later, such as kernels.
size_t allocate_work_buffers(const size_t* item_bytes, int count, void** buffers, size_t keep_free = 0) {
    const size_t align = 256;
    size_t per_item = 0, free_bytes = 0, total_bytes = 0;
    for (int i = 0; i < count; i++) per_item += item_bytes[i];
    if (per_item == 0 || cudaMemGetInfo(&free_bytes, &total_bytes) != cudaSuccess) return 0;

    // No block can have all that is free, so step down by a thousandth. A failed call is quick and harmless.
    const size_t step = free_bytes / 1000 + 256 * 1024;
    const size_t padding = count * align;
    for (size_t spare = keep_free + step; spare + padding + per_item <= free_bytes; spare += step) {
        const size_t n = (free_bytes - spare - padding) / per_item;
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


def try_in_turn(gpu: GPU, guesses: list[int], items: list[int]) -> Row:
    """Try each n until all of its buffers fit, freeing them after each attempt."""
    gpu.require_fill()
    free = gpu.free_memory()
    for failed, n in enumerate(guesses):
        with gpu.scope(checked=False) as scope:
            if n and all(scope.try_allocate(n * item) for item in items):
                return {"n": n, "share_used": round(n * sum(items) / free, 6), "failed_attempts": failed}
    return {"n": 0, "share_used": 0.0, "failed_attempts": len(guesses)}


def _shrinking(n: int, percent: int) -> list[int]:
    guesses = []
    while n:
        guesses.append(n)
        n = n * percent // 100
    return guesses


def _predicted(rules: Rules, regions: list[int], data_bytes: int, items: list[int]) -> int:
    def fits(n: int) -> bool:
        buffers = [(n * item, 1) for item in items]
        return pack({"malloc": rules}, "malloc", regions, [(data_bytes, 1), *buffers]).fits

    return largest(fits)


def _regions(gpu: GPU, rules: Rules) -> list[int]:
    regions, _ = measure_regions(gpu, rules.page_bytes)
    return [region.size for region in regions] or [0]


def _measure(gpu: GPU, parameters: SizingParameters) -> Measurement:
    gpu.require_fill()
    found = Measurement()
    items = parameters.item_sizes
    rules = measure_rules(gpu, "malloc", found.profile["allocators"])
    regions = _regions(gpu, rules)
    if len(regions) > 1:
        found.advice.append(f"Use several allocations on this GPU: no block spans its {len(regions)} regions.")
    data_sizes = sorted(set(parameters.data_sizes) or {max(1, int(regions[0] * share)) for share in DATA_SHARES})
    hopeful = gpu.total_bytes // sum(items)  # an n chosen for the whole GPU, before the data was known

    for size in with_progress(gpu, data_sizes, "sizing buffers beside the data"):
        with found.step(f"{format_size(size)} of data"), gpu.scope(checked=False) as data:
            data.allocate(size)
            strategies = {
                "add-up": [gpu.free_memory() // sum(items)],
                "halve": _shrinking(hopeful, 50),
                "shrink": _shrinking(hopeful, 90),
                "plan": [_predicted(rules, regions, size, items)],
            }
            for name, guesses in strategies.items():
                outcome = retry_if_disturbed(gpu, try_in_turn, gpu, guesses, items)
                found.add("race", strategy=name, data_bytes=size, **outcome, largest_block_lost_bytes=None)

    with found.step("damage"):  # once for all attempts, as finding the largest block is slow
        lost = regions[0] - _regions(gpu, rules)[0]
        for row in found.rows("race"):
            row["largest_block_lost_bytes"] = lost
    return found


def measure(session: Session, parameters: SizingParameters) -> Measurement:
    """How should work buffers be sized?

    Beside each of `data_sizes` (by default 55%, 80% and 93% of the largest block), four strategies choose how many
    items the buffers hold. `item_sizes` has each buffer's bytes per item.
    """
    found = session.run(_measure, parameters)
    race = found.rows("race")
    for name, rows in grouped(race, itemgetter("strategy")).items():
        found.findings[name] = {
            "share_used": round(fmean(row["share_used"] for row in rows), 6),
            "failed_attempts": sum(row["failed_attempts"] for row in rows),
        }
    found.require_findings()
    if not any(row["n"] for row in race):
        raise Skipped("not even one item fits beside the data")
    best = max(found.findings, key=lambda name: found.findings[name]["share_used"])
    outcome = "uses {share_used} of the memory that the data leaves (failed attempts: {failed_attempts})"
    found.say(f"The best strategy, {best}, {worded(outcome, found.findings[best])}", "share-used", "failed-attempts")
    lost = race[0]["largest_block_lost_bytes"]
    if lost is not None:
        damage = f"shrank the largest block by {lost:,} B" if lost > 0 else "did no damage, so no reset is needed"
        found.say(f"The failed attempts {damage}")
    found.advice += [
        "List your buffers in a plan file and ask `gpumemlab plan` for n. If they cannot be listed, use gpumemlab.fit.",
        "If you do retry, first free every buffer of the failed attempt.",
        "In CUDA C++, this function sizes the buffers at run time, on whatever GPU it finds.",
    ]
    found.code = CODE
    return found


SHARE_USED = bar_plot("share-used", "race", "share used", "{data_bytes} of data", share_used="{strategy}")
FAILED_ATTEMPTS = bar_plot(
    "failed-attempts", "race", "failed attempts", "{data_bytes} of data", failed_attempts="{strategy}"
)
EXPERIMENT = Experiment("buffer-sizing", SizingParameters, measure, [SHARE_USED, FAILED_ATTEMPTS], overlay=SHARE_USED)
buffer_sizing = public_function(EXPERIMENT)
