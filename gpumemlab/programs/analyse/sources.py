"""One form for all that `cost` and `explain` take: files, a folder, a snapshot, a recording or a table."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy
from pandas import DataFrame

from ...model.errors import InputError
from ...model.layout import Array
from ...model.reading import read_text
from ...model.trace import Trace
from ...plots.answer import Row
from .kinds import BACKWARD, EARLIER, FORWARD, KINDS, OPTIMIZER, OUTSIDE, classify, describe_stack, origins
from .leaks import LEAK_STEPS, Leak, find_leaks, loop_steps, training_steps
from .readers.frames import BACKWARD_PASS, NO_FRAME
from .readers.pickles import is_pickle, load_pickle
from .readers.snapshots import Snapshot, parse_snapshots
from .readers.traces import MAX_CSV_BYTES, is_trace, parse_traces

COLUMNS = "op", "id", "size", "where"  # of a row that is given as a tuple
BEFORE = "code before the recording"
RETRIED = (
    "Failed allocations that the same call at once replaced with smaller ones, as cuDNN does with workspaces, "
    "are left out."
)
MAY_BE_CUT = "The file ends in the middle of a line: if it was cut short, the program needs more."


@dataclass
class Source:
    """What one GPU was asked for, and what the recording shows of the job."""

    trace: Trace
    name: str = "the trace"
    gpu: int | str = 0
    snapshot: Snapshot | None = None
    notes: list[str] = field(default_factory=list)
    idle: bool = False  # nothing happened on this GPU, while a history was recorded on another
    wrapped: bool = False  # the history lost its start

    @cached_property
    def has_lines(self) -> bool:
        return any(self.trace.where)

    @property
    def caller(self) -> str:
        """The column of `blocks` that those from the same code have in common."""
        return "line" if self.has_lines else "bytes"

    @cached_property
    def blocks(self) -> DataFrame:
        """A row for each block, with the events at which it was `born` and `died`, and the program `dropped` it.

        A block that is not `recorded` is from before the history. Where a snapshot has the stacks of a PyTorch model
        or optimizer, the table also has the `stack_number` and the columns of `describe_stack`.
        """
        trace = self.trace
        born, died = trace.lifetimes()
        blocks = DataFrame({"bytes": numpy.array(trace.sizes), "born": born, "died": died, "dropped": died})
        blocks.loc[list(trace.free_requested), "dropped"] = list(trace.free_requested.values())
        blocks = blocks.assign(
            line=[line or "unknown code" for line in trace.where],
            stream=trace.streams,
            pool=trace.pools,
            recorded=True,
        )
        if self.snapshot:
            blocks["recorded"] = blocks.index >= self.snapshot.earlier
            stacks = list(map(describe_stack, self.snapshot.stacks))
            if any(stack["phase"] in (FORWARD, OPTIMIZER) for stack in stacks):
                blocks = blocks.assign(stack_number=self.snapshot.stack_of).join(DataFrame(stacks), on="stack_number")
                blocks.loc[blocks.line == BEFORE, "phase"] = EARLIER
                return blocks
        return blocks.assign(phase=[BACKWARD if line.startswith(BACKWARD_PASS) else OUTSIDE for line in trace.where])

    def curve(self, blocks: DataFrame) -> Array:
        """The bytes of these blocks that are allocated after each event."""
        changes = numpy.zeros(len(self.trace) + 1, "int64")
        changes[blocks.born] = blocks.bytes
        changes[blocks.died] = -blocks.bytes
        return changes[:-1].cumsum()

    @cached_property
    def requested(self) -> Array:
        return self.curve(self.blocks)

    @cached_property
    def peak_bytes(self) -> int:
        return int(self.requested.max(initial=0))

    @property
    def peak_event(self) -> int:
        return self.requested.argmax() if self.trace else 0

    @property
    def end(self) -> int:
        """The event at which the job stopped."""
        return self.trace.failures[-1].event if self.trace.died else len(self.trace)

    @property
    def trains(self) -> bool:
        return self.blocks.phase[self.blocks.recorded].isin([BACKWARD, OPTIMIZER]).any()

    @property
    def died_in_first_step(self) -> bool:
        return self.trace.died and not len(self.steps)

    @cached_property
    def steps(self) -> Array:
        """The events at which the optimizer's steps ended or, with no optimizer, the turns of the main loop began."""
        if self.trace.steps:
            return numpy.unique(self.trace.steps)
        blocks = self.blocks[self.blocks.recorded]
        if "stack_number" not in blocks:
            return loop_steps(blocks, self.caller)
        return training_steps(blocks, self.trace.died) if self.trains else loop_steps(blocks, "stack_number")

    @cached_property
    def leaks(self) -> list[Leak]:
        if len(self.steps) < LEAK_STEPS:
            return []
        if self.trace.steps or self.trains:  # a job frees everything when it stops, so it is judged before that
            kept_until = self.steps[-1]
        elif self.snapshot:  # a guessed loop may be a library's tuning, which frees its blocks before the job goes on
            kept_until = self.blocks.born.max()
        else:  # with neither marks nor stacks, what the program freed in the end is no evidence of a leak
            kept_until = self.end
        return find_leaks(self.blocks, self.caller, self.steps, kept_until, self.peak_bytes)

    @cached_property
    def classified(self) -> DataFrame:
        """The blocks, with their `kind` where the history has a forward pass."""
        blocks = self.blocks
        if not (blocks.recorded & (blocks.phase == FORWARD)).any():
            return blocks
        blocks = blocks.assign(kind=classify(blocks, self.steps, self.end, annotated=bool(self.trace.steps)))
        return blocks.assign(origin=origins(blocks))

    @cached_property
    def at_peak(self) -> DataFrame:
        blocks = self.classified
        return blocks[(blocks.born <= self.peak_event) & (blocks.died > self.peak_event)]

    @cached_property
    def kinds(self) -> dict[str, int]:
        """The bytes of each kind at the peak. It is empty where the kinds cannot be told."""
        if "kind" not in self.at_peak:
            return {}
        return self.at_peak.groupby("kind").bytes.sum().reindex(KINDS, fill_value=0).to_dict()

    @cached_property
    def lines(self) -> list[Row]:
        """What each line has allocated at the peak, largest first."""
        return totals(self.at_peak, "line", "held_bytes") if self.has_lines else []


def totals(blocks: DataFrame, by: str, *sums: str) -> list[Row]:
    """A row for each `line`, or for each size (`bytes`), with its count of `blocks`. The first of `sums` ranks them."""
    key = blocks[by].rename("where" if by == "line" else "size_bytes")
    groups = blocks.assign(blocks=1, held_bytes=blocks.bytes).groupby(key, sort=False)
    table = groups[["blocks", *sums]].sum().reset_index()
    return table.sort_values(sums[0], ascending=False, kind="stable").to_dict("records")


def open_sources(given: Any) -> list[Source]:
    """One for each file and GPU."""
    match given:
        case str() | os.PathLike():
            return _from_path(Path(given).expanduser())
        case Source():
            return [given]
        case Trace():
            return [Source(given.copy())]  # a copy, as the answer is worked out later and a trace may grow
        case DataFrame():
            return _from_table(given)
        case Mapping() | [{"blocks": _}, *_]:  # or only its segments, from torch.cuda.memory_snapshot()
            return from_snapshot(given)
        case Iterable():
            return _from_list(list(given))
    if hasattr(given, "sources"):  # a recording, or an earlier answer
        return given.sources
    raise InputError(f"cannot read a trace from {given!r:.40}: give a path, a snapshot, a recording or a table")


def sources_on(given: Any, gpu: int | None) -> list[Source]:
    """Those in which something happened: on `gpu`, or with None on any GPU."""
    sources = [source for source in open_sources(given) if not source.trace.is_empty]
    if not sources:
        raise InputError("the trace has no events")
    if chosen := [source for source in sources if gpu in (None, source.gpu)]:
        return chosen
    raise InputError(f"nothing was recorded on GPU {gpu}, only on {sorted({each.gpu for each in sources}, key=str)}")


def fullest(given: Any, gpu: int | None = None) -> Source:
    return max(sources_on(given, gpu), key=lambda source: source.peak_bytes)


def read_trace(path: str | Path, gpu: int | None = None) -> Trace:
    """The allocations and frees in a PyTorch snapshot or a CSV file: those of `gpu`, or of the fullest GPU."""
    return fullest(path, gpu).trace


def is_recording(given: Any) -> bool:
    """Whether `given` is a snapshot or trace, on disk or in memory."""
    match given:
        case str() | os.PathLike():
            return os.path.isfile(given) and is_trace(Path(given))
        case Trace() | Source() | {"segments": _}:
            return True
    return hasattr(given, "sources")


def from_snapshot(content: Any, name: str = "the snapshot") -> list[Source]:
    sources = []
    snapshots = parse_snapshots(content, name)
    for snapshot in snapshots:
        idle = not snapshot.has_history and any(other.has_history for other in snapshots)
        source = Source(snapshot.trace, name, snapshot.gpu, snapshot, idle=idle)
        where = snapshot.trace.where
        if set(where) - {""} == {NO_FRAME}:
            where[:] = [""] * len(where)
            source.notes.append('The snapshot has no stacks, so no line is named: record it with stacks="python".')
        elif any(where):
            earlier = where[: snapshot.earlier]
            source.wrapped = any(earlier)  # only a block that was recorded has a stack
            where[: snapshot.earlier] = [line or BEFORE for line in earlier]
        if snapshot.starts_mid_run:
            source.notes.append("Blocks from before the history have no stack, so only their sizes tell what they are.")
        if snapshot.retried:
            source.notes.append(RETRIED)
        if snapshot.forced_trims and not snapshot.trace.died:
            source.notes.append("The GPU was full while this was recorded, which kept the recorded peak down.")
        sources.append(source)
    return sources


def _from_path(path: Path) -> list[Source]:
    if path.is_dir():
        if files := sorted(filter(is_recording, path.iterdir())):
            return open_sources(files)
        raise InputError(f"the folder {path} has no snapshot or trace in it")
    if is_pickle(path):
        return from_snapshot(load_pickle(path), path.name)
    return _from_csv(read_text(path, MAX_CSV_BYTES), path.name)


def _from_list(items: list[Any]) -> list[Source]:
    """The items are recordings, or the rows of a table."""
    if not items or isinstance(items[0], os.PathLike) or is_recording(items[0]):
        return [source for item in items for source in open_sources(item)]
    rows = [dict(zip(COLUMNS, item, strict=False)) if isinstance(item, tuple | list) else item for item in items]
    return _from_table(DataFrame(rows, dtype=object))


def _from_csv(text: str, name: str) -> list[Source]:
    file = parse_traces(text, name)
    notes = [MAY_BE_CUT] if file.may_be_cut else []
    return [Source(trace, name, gpu, notes=notes) for gpu, trace in file.by_gpu.items()]


def _from_table(table: DataFrame) -> list[Source]:
    """It goes through the CSV reader, so that it takes the same columns and gets the same errors as a file."""
    if len(table.columns) == 1:  # the sizes of blocks to allocate
        table = table.set_axis(["size"], axis=1).assign(op="alloc", id=range(len(table)))
    return _from_csv(table.to_csv(index=False), "the table")
