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
from ...model.trace import Trace
from .kinds import BACKWARD, EARLIER, FORWARD, KINDS, OPTIMIZER, OUTSIDE, Classifier, Stack, origins
from .leaks import LEAK_STEPS, Leak, find_leaks, loop_steps, training_steps
from .readers.frames import NO_FRAME, is_backward
from .readers.pickles import is_pickle, load_pickle
from .readers.snapshots import Snapshot, parse_snapshots
from .readers.traces import TraceFile, is_trace, parse_traces, read_traces
from .usage import Array, Usage, allocated_after

COLUMNS = "op", "id", "size", "where"  # of a row that is given as a tuple
BEFORE = "code before the recording"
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

    @cached_property
    def stacks(self) -> list[Stack]:
        return [Stack(frames) for frames in self.snapshot.stacks] if self.snapshot else []

    def calls(self, pattern: str) -> bool:
        return any(stack.has(pattern) for stack in self.stacks)

    @property
    def has_model(self) -> bool:
        """Whether it recorded a PyTorch model or optimizer with its stacks."""
        return any(stack.phase in (FORWARD, OPTIMIZER) for stack in self.stacks)

    @property
    def trains(self) -> bool:
        blocks = self.usage.blocks
        return blocks.phase[blocks.recorded].isin([BACKWARD, OPTIMIZER]).any()

    @property
    def wrapped(self) -> bool:
        """Whether the history lost its start: only a block that was recorded has a stack."""
        earlier = self.snapshot.earlier if self.snapshot else 0
        return any(line not in ("", BEFORE) for line in self.trace.where[:earlier])

    @property
    def end(self) -> int:
        """The event at which the job stopped."""
        return self.trace.failures[-1].event if self.trace.died else len(self.trace)

    @cached_property
    def usage(self) -> Usage:
        """Its blocks also have a `phase`, and the event at which the program `dropped` them."""
        usage, trace = Usage(self.trace), self.trace
        blocks = usage.blocks
        blocks["dropped"] = blocks.died
        blocks.loc[list(trace.free_requested), "dropped"] = list(trace.free_requested.values())
        blocks["stream"], blocks["pool"] = trace.streams, trace.pools
        blocks["recorded"] = blocks.index >= (self.snapshot.earlier if self.snapshot else 0)
        if self.snapshot and self.has_model:
            blocks["stack_number"] = self.snapshot.stack_of
            blocks["phase"] = numpy.array([stack.phase for stack in self.stacks], object)[blocks.stack_number]
            blocks.loc[blocks.line == BEFORE, "phase"] = EARLIER
        else:
            blocks["phase"] = numpy.where(blocks.line.map(is_backward), BACKWARD, OUTSIDE)
        return usage

    @cached_property
    def steps(self) -> Array:
        """The events at which the optimizer's steps ended or, with no optimizer, the turns of the main loop began."""
        blocks = self.usage.blocks[self.usage.blocks.recorded]
        if self.trace.steps:
            return numpy.unique(self.trace.steps)
        if self.has_model and self.trains:
            return training_steps(blocks, self.trace.died)
        # Capturing CUDA graphs is a loop too, and it rightly keeps each graph's inputs and outputs.
        last_capture = max(blocks.born[blocks.pool != 0], default=-1)
        candidates = blocks[(blocks.born > last_capture) & (blocks.phase != BACKWARD)]
        return loop_steps(candidates, "stack_number" if self.has_model else self.usage.caller_column)

    @cached_property
    def leaks(self) -> list[Leak]:
        if len(self.steps) < LEAK_STEPS:
            return []
        if self.trace.steps or self.trains:  # a job frees everything when it stops, so it is judged before that
            kept_until = self.steps[-1]
        elif self.snapshot:  # a guessed loop may be a library's tuning, which frees its blocks before the job goes on
            kept_until = self.usage.blocks.born.max()
        else:  # with neither marks nor stacks, what the program freed in the end is no evidence of a leak
            kept_until = self.end
        return find_leaks(self.usage, self.steps, kept_until)

    @cached_property
    def classified(self) -> DataFrame | None:
        """The blocks with their `kind` and `origin`, where the history has a forward pass."""
        blocks = self.usage.blocks
        if not (blocks.recorded & (blocks.phase == FORWARD)).any():
            return None
        classifier = Classifier(blocks, self.stacks, self.steps, self.end, annotated=bool(self.trace.steps))
        blocks = blocks.assign(kind=classifier.kinds())
        return blocks.assign(origin=origins(blocks, self.stacks))

    @cached_property
    def at_peak(self) -> DataFrame:
        blocks = self.usage.blocks if self.classified is None else self.classified
        return allocated_after(blocks, self.usage.peak_event)

    @cached_property
    def kinds(self) -> dict[str, int] | None:
        """The bytes of each kind at the peak."""
        if self.classified is None:
            return None
        by_kind = self.at_peak.groupby("kind").bytes.sum()
        return {kind: int(by_kind.get(kind, 0)) for kind in KINDS}


def open_sources(given: Any) -> list[Source]:
    """One for each file and GPU."""
    if isinstance(given, str | os.PathLike):
        return _from_path(Path(given).expanduser())
    if isinstance(given, Source):
        return [given]
    if isinstance(given, Trace):
        return [Source(given.first(len(given)))]  # a copy, as the answer is worked out later and the trace may grow
    if isinstance(given, DataFrame):
        return _from_table(given)
    if isinstance(given, Mapping):
        return from_snapshot(given)
    if hasattr(given, "sources"):  # a recording, or an earlier answer
        return list(given.sources)
    if not isinstance(given, Iterable):
        raise InputError(f"cannot read a trace from {given!r:.40}: give a path, a snapshot, a recording or a table")
    items = list(given)
    if not items or isinstance(items[0], os.PathLike) or is_recording(items[0]):
        return [source for item in items for source in open_sources(item)]
    if isinstance(items[0], Mapping) and "blocks" in items[0]:  # as from torch.cuda.memory_snapshot()
        return from_snapshot(items)
    rows = [dict(zip(COLUMNS, item, strict=False)) if isinstance(item, tuple | list) else item for item in items]
    return _from_table(DataFrame(rows, dtype=object))


def is_recording(given: Any) -> bool:
    """Whether `given` is a snapshot or trace, on disk or in memory."""
    if isinstance(given, str | os.PathLike):
        return os.path.isfile(given) and is_trace(Path(given))
    is_snapshot = isinstance(given, Mapping) and "segments" in given
    return is_snapshot or isinstance(given, Trace | Source) or hasattr(given, "sources")


def from_snapshot(content: Any, name: str = "the snapshot") -> list[Source]:
    sources, snapshots = [], parse_snapshots(content, name)
    for snapshot in snapshots:
        idle = not snapshot.has_history and any(other.has_history for other in snapshots)
        source = Source(snapshot.trace, name, snapshot.gpu, snapshot, list(snapshot.notes), idle)
        where = snapshot.trace.where
        if set(where) - {""} == {NO_FRAME}:
            where[:] = [""] * len(where)
            source.notes.append('The snapshot has no stacks, so no line is named: record it with stacks="python".')
        elif any(where):
            where[: snapshot.earlier] = [line or BEFORE for line in where[: snapshot.earlier]]
        sources.append(source)
    return sources


def _from_path(path: Path) -> list[Source]:
    if path.is_dir():
        if files := sorted(filter(is_recording, path.iterdir())):
            return open_sources(files)
        raise InputError(f"the folder {path} has no snapshot or trace in it")
    if is_pickle(path):
        return from_snapshot(load_pickle(path), path.name)
    return _from_csv(read_traces(path), path.name)


def _from_csv(file: TraceFile, name: str) -> list[Source]:
    notes = [MAY_BE_CUT] if file.may_be_cut else []
    return [Source(trace, name, gpu, notes=notes) for gpu, trace in file.by_gpu.items()]


def _from_table(table: DataFrame) -> list[Source]:
    """It goes through the CSV reader, so that it takes the same columns and gets the same errors as a file."""
    if len(table.columns) == 1:  # the sizes of blocks to allocate
        table = table.set_axis(["size"], axis=1).assign(op="alloc", id=range(len(table)))
    return _from_csv(parse_traces(table.to_csv(index=False), "the table"), "the table")
