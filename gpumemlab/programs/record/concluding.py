"""When a traced program has ended: read each process's events, save a file for each, and give the answer."""

from __future__ import annotations

import os
import shlex
import signal
from contextlib import suppress
from dataclasses import dataclass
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

NO_CUDA = "never used CUDA (unless through sudo, ssh, a container or a profiler, which hide it), so there is no trace."
NO_MEMORY = "started CUDA but allocated no GPU memory, so it has no trace."
# The shared libraries through which the pools allocate.
TORCH_MODULE = "/libc10_cuda.so"
CUPY_MODULE = "/cupy/cuda/memory."


@dataclass(repr=False)
class Traced(Answer):
    """What `trace` says when the program has ended."""

    exit_code: int  # as a shell reports it
    files: list[Path]  # one for each process that used a GPU, the largest first
    analysis: Analysis | None  # what `cost` says of those files
    notes: list[str]

    def html(self) -> Html:
        return markup.joined(self.analysis.html() if self.analysis else Html(), super().html())

    def __repr__(self) -> str:
        return f"{self.analysis!r}\n\n{super().__repr__()}" if self.analysis else super().__repr__()


class Recorded(Process):
    """One process. Its sources are what happened inside its pool if that was recorded, and else the driver's calls."""

    def __init__(self, events: Path) -> None:
        pid = events.stem.partition("-")[0]
        torch_file = events.with_name(f"{pid}.torch")
        cupy_file = events.with_name(f"{pid}.cupy")
        self.snapshot: Any = None
        if torch_file.exists():  # also where the process used both
            super().__init__(events, pid, TORCH_MODULE)
            self.snapshot = load_pickle(torch_file)
            self.sources = from_snapshot(self.snapshot, self.name)
        elif cupy_file.exists():
            super().__init__(events, pid, CUPY_MODULE)
            history, starts_mid_run = load_pickle(cupy_file)
            self.sources = from_cupy(history, self.name)
            if starts_mid_run:
                self.problem = WRAPPED
        else:
            super().__init__(events, pid)
            self.sources = []

        in_a_pool = {source.gpu for source in self.sources}
        for gpu in sorted(self.ledgers.keys() - in_a_pool):
            self.sources.append(Source(self.ledgers[gpu].trace, self.name, gpu))
        for source in self.sources:
            gpu = int(source.gpu)
            source.trace.account = self.account(gpu)
            if self.snapshot:  # which needs no GPU's rules
                self.snapshot.setdefault(ACCOUNT_KEY, {})[gpu] = list(map(list, source.trace.account))
            else:
                source.trace.device = self.uuids.get(gpu, "auto")

    def size(self) -> int:
        return sum(sum(source.trace.sizes) for source in self.sources)


@paused_collector()
def conclude(program: str, return_code: int, folder: Path, path: Path, steps: int | None) -> Traced:
    """The largest process is saved at `path`, and the others beside it."""
    notes = []
    if return_code < 0:
        number = -return_code
        notes.append(f"{program} was ended by signal {number} ({signal.strsignal(number)}).")
        return_code = 128 + number
    processes = sorted(map(Recorded, folder.glob("[0-9]*-[0-9]*.events")), key=Recorded.size, reverse=True)
    if not processes:
        notes.append(f"{program} {NO_CUDA}")
    files = _save(processes, folder, path, notes)
    sources = [source for process in processes for source in process.sources]
    if steps and not any(source.trace.steps for source in sources):
        notes.append("No step of a PyTorch optimizer was recorded on a GPU.")
    return Traced(return_code, files, _cost(sources, notes) if sources else None, notes)


def _save(processes: list[Recorded], folder: Path, wanted: Path, notes: list[str]) -> list[Path]:
    """Writes a file for each process, and removes the events unless they are still needed."""
    files: list[Path] = []
    unfinished = [f"{process.name} still runs." for process in processes if process.still_runs]
    for process in processes:
        if module := process.stacks.without_lines:
            notes.append(f"To see files and lines in {module}, build with -g, and have binutils installed.")
        if not process.sources:
            if process.problem or not files:  # torchrun itself starts CUDA
                notes.append(f"{process.name} {process.problem or NO_MEMORY}")
            continue
        path = wanted.with_suffix(".csv") if is_snapshot_name(wanted) and not process.snapshot else wanted
        if files or (path != wanted and os.path.lexists(path)):  # only `wanted` is known to be replaceable
            path = path.with_stem(new_name(f"{path.stem}-{process.pid}"))
        try:
            save(path, process.sources, process.snapshot)
        except OSError as error:
            unfinished.append(f"Cannot write {path}: {error.strerror}.")
            continue
        files.append(path)
        notes.append(f"The trace of {process.name} is in {path}.")
        if process.snapshot and not is_snapshot_name(path):
            notes.append("A CSV lacks PyTorch's stacks and settings: to keep them, name a .pickle file.")

    if unfinished:
        again = f"gpumemlab trace -- {shlex.quote(str(folder))}"
        notes += [*unfinished, f"The events are kept. To read them later, run: {again}"]
        return files
    with suppress(OSError):  # only what was read: a process may have started since, or the user put files here
        for process in processes:
            for path in folder.glob(f"{process.pid}[.-]*"):
                path.unlink()
        folder.rmdir()
    return files


def _cost(sources: list[Source], notes: list[str]) -> Analysis:
    """By the rules of the GPU that the program used. The program has run, so failing to measure them is no error."""
    try:
        return cost(sources)
    except (InputError, RunError, OutOfMemory) as error:
        notes.append(f"The prediction is by the rules of {REFERENCE}, not this GPU's own: {error}.")
        for source in sources:  # to name it to `cost` would also ask whether the program fits on it
            if source.trace.device:
                source.trace.device = REFERENCE
        return cost(sources)
