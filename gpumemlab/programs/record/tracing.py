"""`trace`: run a program under the recorder, save a file for each of its processes, and give the answer."""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...model.errors import InputError, OutOfMemory, RunError
from ...plots import markup
from ...plots.answer import Answer
from ...plots.markup import Html
from ...results.files import new_name, writable_folder
from ..analyse.answer import Analysis, cost
from ..analyse.prediction import REFERENCE
from ..analyse.readers.pickles import load_pickle
from ..analyse.readers.snapshots import ACCOUNT_KEY
from ..analyse.sources import Source, from_snapshot, open_sources
from .events import Process
from .launch import run_program, tracing_environment
from .recording import SNAPSHOT_SUFFIXES, WRAPPED, from_cupy, save

RAW_SUFFIX = ".recording"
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

    def to_dict(self) -> dict[str, Any]:
        costs = [self.analysis.to_dict()] if self.analysis else []
        return super().to_dict() | {"exit_code": self.exit_code, "files": list(map(str, self.files)), "costs": costs}

    def html(self) -> Html:
        return markup.joined(self.analysis.html() if self.analysis else Html(), super().html())

    def __repr__(self) -> str:
        return f"{self.analysis!r}\n\n{super().__repr__()}" if self.analysis else super().__repr__()


def trace(command: Sequence[str | Path] | str, out: str | Path | None = None, steps: int | None = None) -> Traced:
    """Run a CUDA program unchanged, save what it allocates, and account for all of its GPU memory.

    `steps` ends a PyTorch job after that many optimizer steps.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    if not words:
        raise InputError("name the program to trace, as in: gpumemlab trace -- ./app")
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps must be a whole number of 1 or more, not {steps!r}")
    output = Output(words, out)
    traced = Traced(Path(words[0]).name, 0)
    folder = Path(words[0])
    if folder.suffix != RAW_SUFFIX or not folder.is_dir():  # else an earlier `trace` left it
        folder = output.path.absolute().with_name(new_name("trace") + RAW_SUFFIX)
        environment = tracing_environment(folder, steps)
        folder.mkdir(mode=0o700)
        try:
            traced.return_code = run_program(words, environment)
        except InputError:
            folder.rmdir()
            raise
    if traced.return_code < 0:
        number = -traced.return_code
        traced.notes.append(f"{traced.program} was ended by signal {number} ({signal.strsignal(number)}).")

    recorded = sorted(map(Recorded, folder.glob("[0-9]*-[0-9]*.events")), key=Recorded.size, reverse=True)
    _save(traced, recorded, output, folder)
    sources = [source for each in recorded for source in each.sources]
    if sources:
        traced.analysis = _cost(sources, traced.notes)
    elif not recorded:
        hidden = "unless through sudo, ssh, a container or a profiler, which hide it"
        traced.notes.append(f"{traced.program} never used CUDA ({hidden}), so there is no trace.")
    if steps and not any(source.trace.steps for source in sources):
        traced.notes.append("No step of a PyTorch optimizer was recorded, so the limit on steps had no effect.")
    return traced


class Recorded:
    """One process. Its sources are what happened inside its pool if that was recorded, and else the driver's calls."""

    def __init__(self, events: Path) -> None:
        pid = events.stem.partition("-")[0]
        pools = {name: path for name in POOL_MODULES if (path := events.with_name(f"{pid}.{name}")).exists()}
        self.files = [events, *pools.values()]
        library = next(iter(pools), "")
        self.process = process = Process(events, POOL_MODULES.get(library))
        self.snapshot = load_pickle(pools[library]) if library == "torch" else None
        if self.snapshot:
            self.sources = from_snapshot(self.snapshot, process.name)
        elif library:
            history, starts_mid_run = load_pickle(pools[library])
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


class Output:
    """Where the traces go. The only file that it ever replaces is an earlier trace that the command does not use."""

    def __init__(self, words: list[str], out: str | Path | None) -> None:
        stem = re.sub(r"[^\w-]", "_", Path(words[0]).stem)[:40]
        self.path = Path(out).expanduser() if out else Path(new_name(f"trace-{stem}") + ".pickle")
        self._before = self._state()
        # A word may be a shell's whole command line, or --option=FILE.
        names = [*words, *re.findall(r"""[^\s=<>|;&,'"]+""", " ".join(words)), *(f"/dev/fd/{fd}" for fd in range(3))]
        if os.path.realpath(self.path) in map(os.path.realpath, names):
            raise InputError(f"cannot write the trace to {self.path}: the command itself uses that file")
        if self._before and not self._is_replaceable():
            raise InputError(f"cannot write the trace to {self.path}: it exists, and is no trace")
        writable_folder(self.path.parent)

    def path_for(self, recorded: Recorded, is_first: bool) -> Path:
        path = self.path
        if path.suffix.lower() in SNAPSHOT_SUFFIXES and not recorded.snapshot:
            path = path.with_suffix(".csv")
        is_unchanged = path == self.path and self._state() == self._before  # the program may have written it
        if is_first and (is_unchanged or not os.path.lexists(path)):
            return path
        return path.with_stem(new_name(f"{path.stem}-{recorded.process.pid}"))

    def _state(self) -> tuple[int, int] | None:
        with suppress(OSError):
            return self.path.stat().st_mtime_ns, self.path.stat().st_size
        return None

    def _is_replaceable(self) -> bool:
        with suppress(InputError):
            return self.path.is_file() and (not self.path.stat().st_size or bool(open_sources(self.path)))
        return False


def _save(traced: Traced, recorded: list[Recorded], output: Output, folder: Path) -> None:
    unfinished = []
    for each in recorded:
        process = each.process
        traced.notes += process.notes
        if process.still_runs():
            unfinished.append(f"{process.name} still runs.")
        if not each.sources:
            traced.notes.append(f"{process.name} {process.problem or NO_MEMORY}")
            continue
        path = output.path_for(each, is_first=not traced.files)
        try:
            save(path, each.sources, each.snapshot)
        except OSError as error:
            unfinished.append(f"Cannot write {path}: {error.strerror}.")
        else:
            traced.files.append(path)
            traced.notes.append(f"The trace of {process.name} is in {path}.")
    if unfinished:
        again = shlex.join(["gpumemlab", "trace", "--", str(folder)])
        traced.notes += [*unfinished, f"The events are kept. To read them later, run: {again}"]
        return
    with suppress(OSError):  # only what was read: a process may have started since, or the user put files here
        for each in recorded:
            for path in each.files:
                path.unlink(missing_ok=True)
        folder.rmdir()


def _cost(sources: list[Source], notes: list[str]) -> Analysis:
    """By the rules of the GPU that the program used. The program has run, so failing to measure them is no error."""
    try:
        return cost(sources)
    except (InputError, RunError, OutOfMemory) as error:
        notes.append(f"The prediction is by the rules of {REFERENCE}, not this GPU's own: {error}.")
        for source in sources:
            source.trace.device = source.trace.device and REFERENCE
        return cost(sources)
