"""When a traced program has ended: read each process's events, save a file for each, and give the answer."""

from __future__ import annotations

import os
import shlex
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...model.errors import InputError, OutOfMemory, RunError
from ...model.reading import paused_collector
from ...plots import markup
from ...plots.answer import Answer
from ...plots.markup import Html
from ...results.files import new_name
from ..analyse.answer import Analysis, cost
from ..analyse.prediction import REFERENCE
from ..analyse.readers.pickles import load_pickle
from ..analyse.readers.snapshots import ACCOUNT_KEY
from ..analyse.sources import Source, from_snapshot
from .events import Process
from .recording import WRAPPED, from_cupy, is_snapshot_name, save

NO_MEMORY = "started CUDA but allocated no GPU memory, so it has no trace."
# The shared library through which each pool allocates. A process that used both is saved as PyTorch's.
POOL_MODULES = {"torch": "/libc10_cuda.so", "cupy": "/cupy/cuda/memory."}


@dataclass(repr=False)
class Traced(Answer):
    """What `trace` says when the program has ended."""

    program: str
    return_code: int  # negative for a signal
    files: list[Path] = field(default_factory=list)  # one for each process that used a GPU, the largest first
    analysis: Analysis | None = None  # what `cost` says of those files
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """As a shell reports it."""
        return self.return_code if self.return_code >= 0 else 128 - self.return_code

    def caveats(self) -> list[str]:
        return self.notes

    def html(self) -> Html:
        return markup.joined(self.analysis.html() if self.analysis else Html(), super().html())

    def __repr__(self) -> str:
        return f"{self.analysis!r}\n\n{super().__repr__()}" if self.analysis else super().__repr__()


@paused_collector()
def conclude(program: str, return_code: int, folder: Path, path: Path, may_replace: bool, steps: int | None) -> Traced:
    """The largest process is saved at `path`, and the others beside it."""
    traced = Traced(program, return_code)
    if return_code < 0:
        traced.notes.append(f"{program} was ended by signal {-return_code} ({signal.strsignal(-return_code)}).")
    recorded = sorted(map(Recorded, folder.glob("[0-9]*-[0-9]*.events")), key=Recorded.size, reverse=True)
    _save(traced, recorded, folder, path, may_replace)
    sources = [source for each in recorded for source in each.sources]
    if sources:
        traced.analysis = _cost(sources, traced.notes)
    elif not recorded:
        hidden = "unless through sudo, ssh, a container or a profiler, which hide it"
        traced.notes.append(f"{program} never used CUDA ({hidden}), so there is no trace.")
    if steps and not any(source.trace.steps for source in sources):
        traced.notes.append("No step of a PyTorch optimizer was recorded on a GPU.")
    return traced


class Recorded:
    """One process. Its sources are what happened inside its pool if that was recorded, and else the driver's calls."""

    def __init__(self, events: Path) -> None:
        pid = events.stem.partition("-")[0]
        library = next((name for name in POOL_MODULES if events.with_name(f"{pid}.{name}").exists()), "")
        pool: Any = load_pickle(events.with_name(f"{pid}.{library}")) if library else None
        self.process = process = Process(events, POOL_MODULES.get(library))
        self.snapshot = pool if library == "torch" else None
        if self.snapshot:
            self.sources = from_snapshot(self.snapshot, process.name)
        elif library:
            history, starts_mid_run = pool
            self.sources = from_cupy(history, process.name)
            if starts_mid_run:
                process.problem = WRAPPED
        else:
            self.sources = []
        in_a_pool = {source.gpu for source in self.sources}
        for gpu in sorted({*process.by_gpu, *process.ledgers} - in_a_pool):
            self.sources.append(Source(process.by_gpu[gpu], process.name, gpu))
        for source in self.sources:
            gpu = int(source.gpu)
            source.trace.account = process.account(gpu)
            if self.snapshot:  # which needs no GPU's rules
                self.snapshot.setdefault(ACCOUNT_KEY, {})[gpu] = list(map(list, source.trace.account))
            else:
                source.trace.device = process.uuids.get(gpu, "auto")

    def size(self) -> int:
        return sum(sum(source.trace.sizes) for source in self.sources)


def _save(traced: Traced, recorded: list[Recorded], folder: Path, wanted: Path, may_replace: bool) -> None:
    unfinished = []
    for each in recorded:
        process = each.process
        traced.notes += process.notes
        if process.still_runs():
            unfinished.append(f"{process.name} still runs.")
        if not each.sources:
            if process.problem or not recorded[0].sources:  # torchrun itself starts CUDA
                traced.notes.append(f"{process.name} {process.problem or NO_MEMORY}")
            continue
        path = wanted.with_suffix(".csv") if is_snapshot_name(wanted) and not each.snapshot else wanted
        is_available = not os.path.lexists(path) or (may_replace and path == wanted)
        if traced.files or not is_available:
            path = path.with_stem(new_name(f"{path.stem}-{process.pid}"))
        try:
            save(path, each.sources, each.snapshot)
        except OSError as error:
            unfinished.append(f"Cannot write {path}: {error.strerror}.")
        else:
            traced.files.append(path)
            traced.notes.append(f"The trace of {process.name} is in {path}.")
            if each.snapshot and not is_snapshot_name(path):
                traced.notes.append("A CSV lacks PyTorch's stacks and settings: to keep them, name a .pickle file.")
    if unfinished:
        again = shlex.join(["gpumemlab", "trace", "--", str(folder)])
        traced.notes += [*unfinished, f"The events are kept. To read them later, run: {again}"]
        return
    with suppress(OSError):  # only what was read: a process may have started since, or the user put files here
        for each in recorded:
            for path in folder.glob(f"{each.process.pid}[.-]*"):
                path.unlink()
        folder.rmdir()


def _cost(sources: list[Source], notes: list[str]) -> Analysis:
    """By the rules of the GPU that the program used. The program has run, so failing to measure them is no error."""
    try:
        return cost(sources)
    except (InputError, RunError, OutOfMemory) as error:
        notes.append(f"The prediction is by the rules of {REFERENCE}, not this GPU's own: {error}.")
        for source in sources:
            if source.trace.device:
                source.trace.device = REFERENCE
        return cost(sources)
