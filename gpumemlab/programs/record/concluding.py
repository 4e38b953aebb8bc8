"""When the program has ended: name the lines, save the traces and judge them."""

from __future__ import annotations

import shlex
from collections import Counter
from contextlib import suppress
from pathlib import Path

from ...device.targets import visible_gpus
from ...model.errors import InputError, OutOfMemory, RunError
from ...model.sizes import format_size
from ...model.trace import Trace
from ...plots.text import counted
from ...results.files import new_name
from ..analyse.answer import Cost
from ..analyse.card import REFERENCE
from ..analyse.costing import cost
from ..analyse.readers.traces import write_traces
from .answer import Traced, Verdict
from .lines import Lines, addr2line
from .raw import Process, RawFolder

MOST_VERDICTS = 4


def get_ready() -> None:
    """Loads what a verdict needs while the program runs. Nothing here takes memory on a GPU."""
    with suppress(InputError):
        visible_gpus()
    repr(cost([1], device=REFERENCE))


def conclude(program: str, return_code: int, raw: RawFolder, path: Path) -> Traced:
    traced = Traced(program, return_code)
    processes = raw.read_all()
    _name_lines(traced, processes)
    for process in processes:
        traced.notes += _left_out(process)

    users = [process for process in processes if process.events.by_gpu]
    users.sort(key=Process.allocated_bytes, reverse=True)
    unfinished = [f"{process.name} still runs." for process in processes if process.still_runs]
    try:
        _save(traced, users, path)
    except OSError as error:
        unfinished.append(f"Cannot write {error.filename}: {error.strerror}.")
    if unfinished:
        again = shlex.join(["gpumemlab", "trace", "--", str(raw.path)])
        traced.notes += [*unfinished, f"The events are kept. To read them later, run: {again}"]
    else:
        raw.remove()
    _judge(traced, users)

    if not processes:
        hidden = "unless through sudo, ssh, a container or a profiler, which hide it"
        traced.notes.append(f"{traced.program} never used CUDA ({hidden}), so there is no trace.")
    elif not users and not traced.notes:
        traced.notes.append(f"{traced.program} started CUDA but allocated no device memory, so there is no trace.")
    return traced


def _name_lines(traced: Traced, processes: list[Process]) -> None:
    lines = Lines(stack for process in processes for stack in process.notes.stacks.values())
    for process in processes:
        stacks = process.notes.stacks
        process.events.name_lines({stack: lines.where(stacks[stack]) for stack in process.events.stacks()})
    if lines.without_lines:
        cure = "build with -g, and do not strip" if addr2line() else "install binutils, for addr2line"
        traced.notes.append(f"To see files and lines in {', '.join(sorted(lines.without_lines))}: {cure}.")


def _left_out(process: Process) -> list[str]:
    """What happened in a process that its trace does not show."""
    events = process.events
    said = []
    if process.notes.problem:
        said.append(f"{process.name} {process.notes.problem}")
    for where, count in Counter(events.unsized).most_common():
        made = counted(count, "CUDA array or graph allocation")
        said.append(f"Left out: {made} from {where}, as the driver does not tell their size.")
    left: Counter[str] = Counter()
    for block in events.left_to_reset:
        left[block.trace.where[block.number]] += block.trace.sizes[block.number]
    for where, size in left.most_common():
        said.append(f"{where} never freed {format_size(size)}, which a reset of the device then took back.")
    return said


def _save(traced: Traced, processes: list[Process], path: Path) -> None:
    for process in processes:
        own = path.with_stem(new_name(f"{path.stem}-{process.notes.pid}")) if traced.files else path
        write_traces(own, dict(sorted(process.events.by_gpu.items())))
        traced.files.append(own)
        traced.notes.append(f"The trace of {process.name} is in {own}.")


def _judge(traced: Traced, processes: list[Process]) -> None:
    """Those with a refusal come first."""
    refused, others = [], []
    for process in processes:
        for gpu, trace in sorted(process.events.by_gpu.items()):
            if trace.refused:
                refused.append((process, gpu))
            else:
                others.append((process, gpu))
    parts = refused + others
    for process, gpu in parts[:MOST_VERDICTS]:
        priced = _cost(process.events.by_gpu[gpu], process.notes.uuids.get(gpu, "auto"), traced.notes)
        traced.verdicts.append(Verdict(f"{process.name} on GPU {gpu}:", priced))
    if len(parts) > MOST_VERDICTS:
        traced.notes.append(f"{len(parts) - MOST_VERDICTS} more are not shown: give their files to gpumemlab cost.")


def _cost(trace: Trace, device: str, notes: list[str]) -> Cost:
    """By the rules of the GPU that the program used. The program has run, so failing to measure them is no error."""
    try:
        return cost(trace, device=device)
    except (InputError, RunError, OutOfMemory) as error:
        note = f"The costs are by the rules of {REFERENCE}, not this GPU's own: {error}."
        if note not in notes:
            notes.append(note)
        return cost(trace, device=REFERENCE)
