"""The largest batch size that runs, predicted from PyTorch snapshots of two smaller ones."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ...model.errors import InputError
from ...model.replay import minimum_memory, runs_in
from ...model.search import largest
from ...model.sizes import MiB, format_size, parse_count
from ...plots.answer import DataAnswer, Row, Table
from ..analyse.diagnosis import Diagnosis
from ..analyse.sources import Source, open_sources
from .scaling import Scaling

Snapshots = Mapping[Any, Any] | Iterable[tuple[Any, Any]]  # by batch size

# Each margin covers the largest overestimate that the recorded jobs show in its case.
USUAL_MARGIN = 0.03
ROUGH_MARGIN = 0.16
MARGIN_OF_UNMATCHED = 0.125
# Two snapshots are of one job if most of each pairs off with the other, or all of the shorter one does.
MOSTLY = 0.75
WHOLLY = 0.95
NEXT_TO_NOTHING = 0.001  # of all the bytes
FIXED_TOLERANCE = 0.1  # of the bytes that do not grow


@dataclass(repr=False)
class BatchSize(DataAnswer):
    n: int | None  # 0 if not even a batch of 1 fits, and None for "cannot tell"
    margin: float  # a batch that is larger by this share runs in the replay too
    capacity_bytes: int  # for PyTorch's pool
    overhead_bytes: int
    settings: str
    simulated: bool  # whether the GPU is
    batches: list[Row]  # the minimum pool of the two that were recorded, and of n
    headline: str
    notes: list[str]
    origin: str = "predicted"

    def verdict(self) -> list[str]:
        return [self.headline]

    def tables(self) -> list[Table]:
        return [Table([{"batch": row["batch"], "minimum_pool_bytes": row["least_bytes"]} for row in self.batches])]


def batch_size(
    from_: Snapshots,
    capacity: int | str | None,
    settings: str | None,
    device: object,
    gpu_memory: int | str | None,
    most: int,
    multiple_of: int,
) -> BatchSize:
    """Without `gpu_memory` or `capacity`, the job has all of `device`. Of a job's GPUs, the worst decides."""
    if gpu_memory is None and capacity is None:
        device = device or "auto"
    (small_batch, smalls), (large_batch, larges) = _read(from_)
    scalings = [Scaling(large, small, small_batch / large_batch) for small, large in zip(smalls, larges, strict=True)]
    scaling = max(scalings, key=lambda each: each.growing_bytes)
    _require_one_job(scaling, Scaling(scaling.other, scaling.source, large_batch / small_batch))

    job = Diagnosis(scaling.source, device=device, settings=settings, capacity=capacity, gpu_memory=gpu_memory)
    chosen = job.pytorch_settings
    pool_bytes = sum(job.regions)
    where = f"on a GPU of {format_size(job.gpu_memory or pool_bytes + job.overhead.total_bytes)}"
    if job.has_capacity:
        where = f"in a pool of {format_size(pool_bytes)}, so {where}"
    if chosen.text:
        where += f" under {chosen.text}"
    notes = [*chosen.notes, job.overhead.note, *job.assumptions]

    margin = USUAL_MARGIN + MARGIN_OF_UNMATCHED * scaling.unmatched_bytes / scaling.growing_bytes
    if scaling.earlier_bytes >= MiB:
        margin = ROUGH_MARGIN
        notes.append("A history starts mid-run. For a smaller margin, start recording before the model is made.")
    elif chosen.backend != "native" or chosen.roundup_power2_divisions:
        margin = ROUGH_MARGIN

    def runs(batch: float) -> bool:
        return all(runs_in(pool_bytes, each.at(batch / large_batch), job.rules_of, "torch") for each in scalings)

    def search() -> int:
        """Near the limit a smaller batch can fail where a larger one runs, so each stage goes down from the last."""
        n = largest(lambda n: scaling.peak_bytes(n / large_batch) <= pool_bytes, large_batch, most, multiple_of, 0.01)
        n = largest(lambda n: runs(n * (1 + margin)), n, most, multiple_of)
        return largest(runs, n, n, multiple_of)

    traces = {small_batch: scaling.other.trace, large_batch: scaling.source.trace}
    if doubt := _doubt(larges):
        n = None
        headline = f"Cannot tell which batch size runs: {doubt}."
    elif n := search():
        headline = f"A batch of {n:,} is predicted to run, with a margin of {margin:.0%}, {where}."
        if any(source.leaks for source in larges):
            headline += " It lasts only for the steps recorded, as the job leaks: see `gpumemlab explain`."
        traces[n] = scaling.at(n / large_batch)
    else:
        headline = f"No batch fits {where}."
    rows = [
        {"batch": batch, "least_bytes": minimum_memory(traces[batch], job.rules_of, "torch")}
        for batch in sorted(traces)
    ]
    return BatchSize(n, margin, pool_bytes, job.overhead_bytes, chosen.text, job.simulated, rows, headline, notes)


def _read(from_: Snapshots) -> list[tuple[int, list[Source]]]:
    """The two batch sizes in order, each with a source for each GPU."""
    try:
        given = {parse_count(batch): source for batch, source in dict(from_).items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"give batch sizes with snapshots, like {{4: 'a.pickle', 8: 'b.pickle'}}: {error}") from None
    if len(given) != 2 or min(given) < 1:
        raise InputError(f"give snapshots of two different batch sizes of at least 1, not of {list(given)}")
    read = {batch: open_sources(given[batch]) for batch in sorted(given)}
    for batch, sources in read.items():
        if any(source.trace.died for source in sources):
            raise InputError(f"the job at batch {batch:,} ran out of memory: record a batch size that runs")
        if not any(source.snapshot and source.snapshot.has_history for source in sources):
            raise InputError(
                f"batch {batch:,} needs a PyTorch snapshot with a history: record the job with `gpumemlab trace`, "
                "or call torch.cuda.memory._record_memory_history() before it starts"
            )
    if len(set(map(len, read.values()))) > 1:
        raise InputError("the snapshots are not the same job: they cover different numbers of GPUs")
    return list(read.items())


def _require_one_job(larger: Scaling, smaller: Scaling) -> None:
    if larger.growing_bytes <= NEXT_TO_NOTHING * sum(larger.source.trace.sizes):
        raise InputError("next to nothing grows between the snapshots: are they of one batch size?")
    less_paired, more_paired = sorted(each.paired_bytes / max(1, each.growing_bytes) for each in (larger, smaller))
    if less_paired < MOSTLY and more_paired < WHOLLY:
        raise InputError(
            f"the snapshots are not the same job at those batch sizes: only {less_paired:.0%} of what differs between "
            "them is in that ratio. Check the batch sizes, and record both with the same model and input shapes"
        )
    less_fixed, more_fixed = sorted([larger.peak_bytes(0), smaller.peak_bytes(0)])
    # Blocks from before a history may be taken as fixed in error.
    if more_fixed - less_fixed > FIXED_TOLERANCE * more_fixed + larger.earlier_bytes:
        raise InputError(
            f"the snapshots are not the same job: what does not grow with the batch takes {format_size(less_fixed)} "
            f"in one and {format_size(more_fixed)} in the other. Record both with the same model, optimizer and steps"
        )


def _doubt(sources: list[Source]) -> str:
    """Why the snapshots do not show what the job needs in the long run, if they do not."""
    for source in sources:
        if len(source.trace.steps) == 1:
            return "only one optimizer step was recorded, and the second usually needs more. Record three"
        if doubt := Diagnosis(source).doubt:
            return doubt
    return ""
