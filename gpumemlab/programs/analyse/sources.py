"""One form for all that `cost` takes: a file, a snapshot, a recording, a trace, a table or a list."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ...device.allocators import ALLOCATORS
from ...model.errors import InputError
from ...model.sizes import format_size
from ...model.trace import Trace
from ...results.files import table_csv
from .leaks import Leak, find_leaks
from .readers.frames import NO_FRAME, Frame, is_backward
from .readers.pickles import is_pickle, load_pickle
from .readers.snapshots import Snapshot, parse_snapshot
from .readers.trace_cells import ALLOC, OUR_COLUMNS
from .readers.traces import TraceFile, parse_traces, read_traces
from .steps import inferred_steps
from .usage import Usage

BEFORE = "code before the recording"


@dataclass
class Source:
    """What one GPU was asked for, and what else is known of how that was recorded."""

    trace: Trace
    allocator: str = "malloc"  # of the blocks that name none
    notes: list[str] = field(default_factory=list)
    whole_program: bool = False  # and not a stretch of one, as a snapshot or a recording is
    snapshot: Snapshot | None = None
    stacks: Sequence[Sequence[Frame]] = ()  # of a snapshot's allocations, where steps must be told from them

    @cached_property
    def usage(self) -> Usage:
        return Usage(self.trace)

    @property
    def could_clean_up(self) -> bool:
        """Whether a block that is live at its end was forgotten, and not just in use."""
        ends_at_refusal = bool(self.trace.refused) and self.trace.refused[-1].event == len(self.trace)
        return self.whole_program and not ends_at_refusal

    @cached_property
    def steps(self) -> list[int]:
        if self.trace.steps:
            return sorted(set(self.trace.steps))
        return inferred_steps(self.usage, self.stacks if self.snapshot else None)

    @cached_property
    def leaks(self) -> list[Leak]:
        leaks = find_leaks(self.usage, self.steps, finished=self.whole_program and not self.trace.died)
        # Gradients pile up layer by layer, and only an optimizer's marks tell that from step by step.
        return [leak for leak in leaks if self.trace.steps or not is_backward(leak.where)]


@dataclass
class Watched:
    """What watching a process's libraries gave."""

    sources: dict[str, Source] = field(default_factory=dict)  # by library and GPU
    frames: dict[str, Frame | None] = field(default_factory=dict)  # by `where`, to quote the code
    notes: list[str] = field(default_factory=list)
    snapshot: dict[str, Any] | None = None  # as PyTorch gave it


def open_source(given: Any) -> Source:
    source = _opened(given)
    if not source.trace and not source.trace.refused:
        raise InputError("the trace has no events")
    return source


def _opened(given: Any) -> Source:
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        return from_snapshot(load_pickle(path), name=str(path)) if is_pickle(path) else _from_csv(read_traces(path))
    if isinstance(given, Trace):
        return _from_trace(given.first(len(given)))  # a copy, as the answer is worked out later and it may grow
    if isinstance(given, Mapping) and "segments" in given:
        return from_snapshot(given)
    if hasattr(given, "to_csv"):
        return _from_rows(given.to_dict("records") if given.ndim == 2 else list(given))
    if isinstance(getattr(given, "source", None), Source):  # a recording, or an earlier answer
        return given.source
    if isinstance(given, Iterable) and not isinstance(given, Mapping | bytes):
        return _from_rows(list(given))
    raise InputError(
        f"cannot read a trace from {given!r:.40}: give a path, a snapshot, a recording, a Trace, a DataFrame or a list"
    )


def from_snapshot(content: Any, gpu: int | None = None, name: str = "this") -> Source:
    snapshot = parse_snapshot(content, gpu, name)
    source = Source(snapshot.trace, "torch", list(snapshot.notes), snapshot=snapshot)
    where = snapshot.trace.where
    if set(where) - {""} == {NO_FRAME}:
        where[:] = [""] * len(where)
        source.notes.append('The snapshot has no stacks, so no line is named: record it with stacks="python".')
    elif any(where):
        where[: snapshot.earlier] = [line or BEFORE for line in where[: snapshot.earlier]]
    if snapshot.has_history and not snapshot.trace.steps:
        history = content["device_traces"][snapshot.gpu]
        source.stacks = [entry.get("frames", ()) for entry in history if entry["action"] == "alloc"]
    return source


def _from_trace(trace: Trace) -> Source:
    # The garbage collector frees the blocks of CuPy's and PyTorch's pools, so those left at the end are just in use.
    collected = any(name in ALLOCATORS and ALLOCATORS[name].pool for name in set(trace.allocators))
    return Source(trace, whole_program=not collected and not trace.steps)


def _from_csv(file: TraceFile) -> Source:
    names = {gpu: f"cuda:{gpu}" if isinstance(gpu, int) else gpu for gpu in file.by_gpu}
    source = fullest({names[gpu]: _from_trace(trace) for gpu, trace in file.by_gpu.items()})
    if file.may_be_cut:
        source.notes.append("The file ends in the middle of a line: if it was cut short, the trace needs more.")
    return source


def fullest(sources: Mapping[str, Source]) -> Source:
    """The one that had a request refused, or else asks for most, with a note that names the others."""

    def trouble(name: str) -> tuple[bool, int]:
        return bool(sources[name].trace.refused), sources[name].usage.peak_bytes

    chosen, *others = sorted(sources, key=trouble, reverse=True)
    if others:
        peaks = ", ".join(f"{name} ({format_size(sources[name].usage.peak_bytes)} at its peak)" for name in others)
        sources[chosen].notes.append(f"This is {chosen} alone. It leaves out {peaks}.")
    return sources[chosen]


def _from_rows(items: list[Any]) -> Source:
    """Through the CSV reader, so that a table takes the same columns and gets the same errors as a file."""
    if not items:
        return Source(Trace())
    if isinstance(items[0], Mapping) and "blocks" in items[0]:  # as from torch.cuda.memory_snapshot()
        return from_snapshot(items)
    text = table_csv([_as_row(number, item) for number, item in enumerate(items)]).decode()
    return _from_csv(parse_traces(text, "the table"))


def _as_row(number: int, item: Any) -> dict[str, Any]:
    """A row is a mapping, an (op, id, size), or only the size of a block to allocate."""
    if isinstance(item, Mapping):
        row = {str(key).lower(): value for key, value in item.items() if str(value) not in ("nan", "<NA>")}
    elif isinstance(item, tuple | list):
        row = dict(zip((*OUR_COLUMNS, "where"), item, strict=False))
    else:
        row = {"size": item}
    only_a_size = "size" in row and not row.keys() & {"op", "action", "id"}
    return {"op": ALLOC, "id": number} | row if only_a_size else row
