"""`record`: a trace of the caller's CuPy and PyTorch allocations, with the source line of each."""

from __future__ import annotations

import linecache
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...model.errors import InputError
from ...model.sizes import format_size
from ...model.trace import AccountRow, Trace
from ...plots.answer import Answer, Row, Table
from ...plots.markup import Html
from ...results.files import write_file
from ..analyse.page import plot_timeline
from ..analyse.readers.frames import blamed_frame, user_line
from ..analyse.readers.traces import write_traces
from ..analyse.sources import Source, from_snapshot
from .injected.gpumemlab_pools import CupyHistory, TorchHistory
from .lines import python_frames

if TYPE_CHECKING:
    from ...plots.style import Picture

LIBRARIES = "cupy", "torch"
SOURCE_COLUMNS = 100
MOST_EVENTS = 3_000_000
NEXT_STEP = "gpumemlab.cost and gpumemlab.explain take this recording."
WRAPPED = "made too many allocations to keep, so the pool's history covers only the last part."


class Recording(Answer):
    """What was allocated from `with` to its end. Of several GPUs or libraries, it shows the fullest."""

    def __init__(self, quiet: bool) -> None:
        self.quiet = quiet
        self.notes: list[str] = []
        self._has_ended = False
        self._sources: list[Source] = []  # those that ran out of memory come first, and then the fullest
        self._cupy_stacks: Iterable[Any] = ()
        self._snapshot: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        # Importing either takes seconds, so one that the process has not loaded is left alone if the other is.
        loaded = [name for name in LIBRARIES if sys.modules.get(name)]
        self._libraries = loaded or [name for name in LIBRARIES if find_spec(name)]
        if not self._libraries:
            raise InputError(
                "there is nothing to record with: neither CuPy nor PyTorch is installed. "
                "For any other CUDA program, use gpumemlab trace"
            )
        with ExitStack() as watches:
            for name in self._libraries:
                watches.enter_context(self._watch_cupy() if name == "cupy" else self._watch_torch())
            self._watches = watches.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._watches.close()
        self._has_ended = True
        self._sources.sort(key=lambda source: (not source.trace.failures, -source.peak_bytes))
        for name in LIBRARIES:
            if name not in self._libraries and sys.modules.get(name):
                self.notes.append(f"{name} was imported while recording: import it first to see its allocations.")
        if not self.quiet:
            from IPython.display import display  # which prints outside a notebook

            display(self)

    @contextmanager
    def _watch_torch(self) -> Iterator[None]:
        history = TorchHistory(MOST_EVENTS)
        if problem := history.problem():
            self.notes.append(problem)
            yield
            return
        history.start()
        before = history.snapshot()
        started_at = max((entry["time_us"] for entries in _lists(before) for entry in entries), default=-1)
        yield
        snapshot = history.snapshot()
        history.stop()
        # A history is a ring. It has wrapped if it is full, or has lost all that it had at the start.
        wrapped = any(
            (earlier or len(entries) >= MOST_EVENTS) and all(entry["time_us"] > started_at for entry in entries)
            for earlier, entries in zip(before["device_traces"], snapshot["device_traces"], strict=True)
        )
        for entries in _lists(snapshot):  # the user's own history may have begun earlier
            entries[:] = [entry for entry in entries if entry["time_us"] > started_at]
        if any(snapshot["device_traces"]):
            self._snapshot = snapshot
            self._add(from_snapshot(snapshot, "PyTorch"), wrapped)

    @contextmanager
    def _watch_cupy(self) -> Iterator[None]:
        history = CupyHistory(MOST_EVENTS)
        cuda = history.cuda
        watched = before = cuda.get_allocator()

        def put_back() -> None:
            if cuda.get_allocator() is watched:
                cuda.set_allocator(before)

        with history.hook, ExitStack() as stack:
            if allocator := _hookless(cuda, before):
                watched = history.wrapped(before, allocator)
                try:  # for the process, as `using_allocator` would forbid the recorded code to set its own
                    cuda.set_allocator(watched)
                    stack.callback(put_back)
                except ValueError:  # inside the caller's own using_allocator
                    stack.enter_context(cuda.using_allocator(watched))
            yield
            after = cuda.get_allocator()
        if after != watched and _hookless(cuda, after):
            self.notes.append("CuPy's allocator was changed while recording, which hid it: set it beforehand.")
        self._cupy_stacks = history.stacks
        self._add(from_cupy(history.events(), "CuPy"), history.starts_mid_run)

    def _add(self, sources: list[Source], wrapped: bool) -> None:
        for source in sources:
            if wrapped:  # marked as `trace` does, so that `cost` and a saved CSV know it too
                source.trace.account = [AccountRow("partial", 0, f"{source.name} {WRAPPED}")]
            self._sources.append(source)

    @property
    def sources(self) -> list[Source]:
        """One for each library and GPU."""
        if not self._has_ended:
            raise InputError("a recording can be read once its `with` block has ended")
        return self._sources

    @property
    def _shown(self) -> Source:
        return next(iter(self.sources), Source(Trace()))

    @property
    def trace(self) -> Trace:
        return self._shown.trace

    @property
    def traces(self) -> dict[str, Trace]:
        """One for each library and GPU, under a name such as `CuPy on cuda:1`."""
        return {f"{source.name} on cuda:{source.gpu}": source.trace for source in self.sources}

    @property
    def peak_bytes(self) -> int:
        return self._shown.peak_bytes

    @property
    def lines(self) -> list[Row]:
        """The source lines whose blocks make up the peak, largest first."""
        snapshot = self._shown.snapshot
        code = {}
        for stack in snapshot.stacks if snapshot else map(python_frames, self._cupy_stacks):
            if frame := blamed_frame(stack):
                code[user_line(stack)] = linecache.getline(frame["filename"], frame["line"]).strip()[:SOURCE_COLUMNS]
        return [
            {
                "where": row["where"],
                "source": code.get(row["where"], ""),
                "blocks": row["blocks"],
                "allocated_bytes": row["held_bytes"],
            }
            for row in self._shown.lines
        ]

    def save(self, path: str | Path) -> None:
        """Saves it for `gpumemlab cost`: as a CSV or, for PyTorch and a name that ends in .pickle, as a snapshot."""
        library = self._shown.name
        save(Path(path).expanduser(), [source for source in self.sources if source.name == library], self._snapshot)

    def verdict(self) -> list[str]:
        if not self._has_ended:
            return ["Nothing to show yet: a recording can be read once its `with` block has ended."]
        if not self._sources:
            return ["Recorded no allocation by CuPy or PyTorch on a GPU."]
        name, *others = self.traces
        verdict = [f"{name} has {format_size(self.peak_bytes)} allocated at its peak."]
        if self.trace.account:  # its only row says that the history lost its start
            verdict = [f"Cannot tell the peak: {self._shown.name} {WRAPPED}"]
        if self.trace.failures:
            failure = self.trace.failures[-1]
            verdict.append(f"Out of memory: {failure.where} asked for {format_size(failure.size)}.")
        if others:
            verdict.append(f"The recording also has {', '.join(others)}.")
        return verdict

    def figure(self) -> Html:
        return self.plot().html() if self._sources and self.trace else Html()

    def tables(self) -> list[Table]:
        return [Table(self.lines, "At the peak", note=NEXT_STEP)] if self._sources else []

    def plot(self) -> Picture:
        return plot_timeline(self._shown, self.verdict()[0].removesuffix("."), "Recorded")


def record(quiet: bool = False) -> Recording:
    """`with record() as recording:` traces CuPy's and PyTorch's allocations, and shows them unless `quiet`."""
    return Recording(quiet)


def from_cupy(events: Iterable[tuple[Any, ...]], name: str) -> list[Source]:
    """One for each GPU in a CupyHistory's events."""
    by_gpu: dict[int, Trace] = defaultdict(Trace)
    line_of = cache(lambda stack: user_line(python_frames(stack)))
    for gpu, address, request in events:
        trace = by_gpu[gpu]
        block = hex(address)
        if block in trace.unfreed:  # for an allocation, this means that another thread freed the address unseen
            trace.free(block)
        if request:
            size, stack, allocator, stream, free_bytes = request
            if address:
                trace.allocate(block, size, line_of(stack), allocator, stream)
            else:
                trace.fail(size, line_of(stack), allocator, stream, free_bytes)
    return [Source(trace, name, gpu) for gpu, trace in by_gpu.items() if not trace.is_empty]


def is_snapshot_name(path: Path) -> bool:
    return path.suffix.lower() in (".pickle", ".pkl")


def save(path: Path, sources: list[Source], snapshot: dict[str, Any] | None) -> None:
    """The name decides between PyTorch's snapshot and a CSV of the sources."""
    if not is_snapshot_name(path):
        write_traces(path, {source.gpu: _with_allocators(source.trace) for source in sources})
    elif snapshot:
        write_file(path, pickle.dumps(snapshot))
    else:
        raise InputError(f"cannot save {path}: only PyTorch makes snapshots, so name a .csv file")


def _with_allocators(trace: Trace) -> Trace:
    """Only a snapshot's blocks name no allocator."""
    failures = [replace(failure, allocator=failure.allocator or "torch") for failure in trace.failures]
    return replace(trace, allocators=[name or "torch" for name in trace.allocators], failures=failures)


def _lists(snapshot: dict[str, Any]) -> list[list[dict[str, Any]]]:
    """Those whose entries have a time."""
    return [*snapshot["device_traces"], snapshot.get("external_annotations", [])]


def _hookless(cuda: Any, allocate: Callable[[int], Any]) -> str:
    """Which of our allocators stands for one of CuPy's that fires no hooks. It is empty for one that does."""
    owner = getattr(allocate, "__self__", None)
    if isinstance(owner, cuda.MemoryPool):
        return ""
    if isinstance(owner, cuda.MemoryAsyncPool):
        return "async"
    return {cuda.malloc_async: "async", cuda.malloc_managed: "managed"}.get(allocate, "malloc")
