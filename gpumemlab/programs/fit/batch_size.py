"""The largest batch size that fits, from snapshots of two smaller ones and without a failed try."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...device.profiles import profile
from ...device.targets import resolve
from ...model.errors import InputError
from ...model.replay import least_memory, runs_in
from ...model.rules import Rules
from ...model.scaling import Growth, Sample, Scaling
from ...model.settings import Settings
from ...model.sizes import MAX_BYTES, format_size, parse_count, parse_size
from ...plots.answer import Answer, Row
from ..analyse.readers.snapshots import Snapshot, parse_snapshot, read_snapshot

# Two snapshots are of one job if most of each pairs off with the other, or all of the shorter one does.
MOSTLY_IN_STEP, WHOLLY_IN_STEP = 0.75, 0.95
FIXED_TOLERANCE = 0.1
LEAST_GROWING = 0.001
WORTH_A_NOTE = 0.02


@dataclass(repr=False)
class BatchSize(Answer):
    n: int  # 0 if not even a batch of 1 fits
    capacity_bytes: int
    settings: Settings
    least_bytes: dict[int, int]  # by batch size: the two that were recorded, n and n + 1
    recorded: list[int]  # their batch sizes
    notes: list[str] = field(default_factory=list)
    simulated: bool = False  # the capacity is a simulated card's

    def sentences(self) -> list[str]:
        room = format_size(self.capacity_bytes)
        if self.settings.text:
            room += f" with {self.settings.text}"
        if self.n:
            verdict = f"A batch of {self.n:,} is the largest that fits in {room}: it needs {self._needs(self.n)}."
        else:
            verdict = f"No batch fits in {room}: a batch of 1 needs {self._needs(1)}."
        smaller, larger = self.recorded
        basis = f"Predicted from snapshots at {smaller:,} and {larger:,}, not tried."
        return [verdict, *self.notes, basis]

    def listings(self) -> list[list[Row]]:
        rows = sorted(self.least_bytes.items())
        return [[{"batch": batch, "least_bytes": least} for batch, least in rows]]

    def to_dict(self) -> dict[str, Any]:
        return {
            "n": self.n,
            "capacity_bytes": self.capacity_bytes,
            "settings": self.settings.text,
            "batches": self.listings()[0],
            "origin": "predicted",
            "simulated": self.simulated,
            "notes": self.notes,
        }

    def _needs(self, batch: int) -> str:
        return format_size(self.least_bytes[batch])


def batch_size(
    from_: Mapping[Any, Any] | Iterable[tuple[Any, Any]],
    capacity: int | str | None = None,
    settings: str | None = None,
    device: object = None,
) -> BatchSize:
    """`from_` has two batch sizes, each with its snapshot. Without `capacity`, the room is all that `device` has."""
    room = _room(capacity, device)
    snapshots = _read(from_)
    small_batch, large_batch = sorted(snapshots)
    small, large = snapshots[small_batch], snapshots[large_batch]
    chosen = large.settings if settings is None else large.settings.changed_to(settings)
    smaller = Sample(small_batch, small.trace, small.earlier)
    larger = Sample(large_batch, large.trace, large.earlier)
    scaling = Scaling(larger, smaller)
    _require_one_job(scaling, Scaling(smaller, larger), max(small.earlier_bytes, large.earlier_bytes))

    def fits(batch: int) -> bool:
        return runs_in(room.size, scaling.at(batch), room.allocators, "torch", chosen)

    def needs(batch: int) -> int:
        trace = snapshots[batch].trace if batch in snapshots else scaling.at(batch)
        return least_memory(trace, room.allocators, "torch", chosen)

    n = _largest(fits, start=large_batch)
    least = {batch: needs(batch) for batch in {small_batch, large_batch, n, n + 1} if batch}
    if n:
        least[n] = min(least[n], room.size)  # it ran there; near the limit, a cache can fail on a larger card
    notes = [*room.notes, *chosen.notes, *_caveats(small, large, scaling)]
    return BatchSize(n, room.size, chosen, least, [small_batch, large_batch], notes, room.simulated)


@dataclass(frozen=True)
class _Room:
    size: int
    allocators: Mapping[str, Rules]
    notes: list[str]
    simulated: bool = False


def _room(capacity: int | str | None, device: object) -> _Room:
    if capacity is not None and device is None:
        note = "That room is for PyTorch's pool alone: the CUDA context and the libraries' kernels come on top."
        return _Room(parse_size(capacity), {}, [note])
    target = resolve("auto" if device is None else device)
    found = profile(target)
    notes = [target.note] if target.note else []
    if capacity is not None:
        return _Room(parse_size(capacity), found.allocators, notes, target.simulated)
    notes.append(
        f"The room is all that {found.name} has after a bare context; the libraries' kernels will take some of it."
    )
    return _Room(sum(found.regions()), found.allocators, notes, target.simulated)


def _read(from_: Mapping[Any, Any] | Iterable[tuple[Any, Any]]) -> dict[int, Snapshot]:
    try:
        pairs = [(batch, source) for batch, source in (from_.items() if isinstance(from_, Mapping) else from_)]
    except (TypeError, ValueError):
        raise InputError("from_ takes batch sizes with snapshots, like {4: 'a.pickle', 8: 'b.pickle'}") from None
    batches = [parse_count(batch) for batch, _ in pairs]
    if len(batches) != 2 or batches[0] == batches[1] or min(batches) < 1:
        raise InputError(f"give snapshots of two different batch sizes of at least 1, not of {batches}")
    return {batch: _snapshot(batch, source) for batch, (_, source) in zip(batches, pairs, strict=True)}


def _snapshot(batch: int, source: Any) -> Snapshot:
    is_path = isinstance(source, str | Path)
    snapshot = read_snapshot(Path(source).expanduser()) if is_path else parse_snapshot(source)
    if snapshot.trace.refused:
        raise InputError(f"the job at batch {batch:,} ran out of memory: record a batch size that runs")
    if not snapshot.has_history:
        raise InputError(
            f"the snapshot at batch {batch:,} has no history: "
            "call torch.cuda.memory._record_memory_history() before the job starts"
        )
    return snapshot


def _require_one_job(larger: Scaling, smaller: Scaling, earlier_bytes: int) -> None:
    """`earlier_bytes` predate a history, so they may be taken as fixed in error."""
    batches = f"{smaller.sample.batch:,} and {larger.sample.batch:,}"
    if larger.share(Growth.PROPORTIONAL) + larger.share(Growth.UNKNOWN) < LEAST_GROWING:
        raise InputError(f"next to nothing grows between the snapshots at batches {batches}: are they of one run?")
    different = f"the snapshots are not the same job at batches {batches}"
    less_in_step, more_in_step = sorted([larger.in_step, smaller.in_step])
    if less_in_step < MOSTLY_IN_STEP and more_in_step < WHOLLY_IN_STEP:
        raise InputError(
            f"{different}: only {less_in_step:.0%} of what differs between them is in that ratio. "
            "Check the batch sizes, and record both with the same model and input shapes"
        )
    less_fixed, more_fixed = sorted([larger.fixed_peak_bytes, smaller.fixed_peak_bytes])
    if more_fixed - less_fixed > FIXED_TOLERANCE * more_fixed + earlier_bytes:
        raise InputError(
            f"{different}: what does not grow with the batch takes {format_size(less_fixed)} in one and "
            f"{format_size(more_fixed)} in the other. Record both with the same model, optimizer and steps"
        )


def _caveats(small: Snapshot, large: Snapshot, scaling: Scaling) -> list[str]:
    caveats = []
    if small.starts_mid_run or large.starts_mid_run:
        caveats.append(
            "A history starts mid-run, which can put this off by a sixth: start recording before the model is made."
        )
    if len(large.trace.steps) == 1:
        caveats.append("Only one optimizer step was recorded, and a job's second usually needs more: record three.")
    if scaling.share(Growth.UNKNOWN) >= WORTH_A_NOTE:
        caveats.append(
            f"{scaling.share(Growth.UNKNOWN):.0%} of the bytes have no match in the other snapshot, "
            "and are taken to grow with the batch."
        )
    if scaling.share(Growth.WORK_AREA) >= WORTH_A_NOTE:
        caveats.append(
            "Libraries such as cuDNN choose work areas by shape; those that follow no rule keep their sizes here."
        )
    return caveats


def _largest(fits: Callable[[int], bool], start: int) -> int:
    """Double until it fails, then bisect."""
    runs, fails = 0, start
    while fails <= MAX_BYTES and fits(fails):
        runs, fails = fails, 2 * fails
    while fails - runs > 1:
        middle = (runs + fails) // 2
        if fits(middle):
            runs = middle
        else:
            fails = middle
    return runs
