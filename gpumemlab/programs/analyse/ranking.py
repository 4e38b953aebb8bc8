"""PyTorch's allocator settings and the changes to a job's code, by the minimum memory in which the job then runs."""

from __future__ import annotations

import shlex
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from pandas import Series

from ...model.pytorch import ASYNC_BACKEND, VARIABLE, with_pytorch
from ...model.replay import minimum_memory
from ...model.sizes import format_size
from ...plots.answer import Row, Table
from .changes import ACCUMULATION, CHECKPOINTING, FUSED, as_trace, changed_traces
from .diagnosis import Diagnosis
from .leaks import NO_STEPS

ASYNC = f"backend:{ASYNC_BACKEND}"
CANDIDATES = (
    "",
    "expandable_segments:True",
    "max_split_size_mb:128",
    "max_split_size_mb:512",
    "roundup_power2_divisions:4",
    ASYNC,
)
MARGINS = {ASYNC: 1.1}  # its replay is this far off, so it must win by as much
WORTHWHILE = 0.02  # a smaller saving is within the error of the prediction
NEAR_EVENTS = 10_000  # on each side of the peak: a long history is not replayed whole for each row
OF_THE_POOL = "shortage", "fragmentation"  # the causes that a ranked change can fix

# What to call each change, and the code to write.
CHANGES = {
    CHECKPOINTING: ("activation checkpointing", "x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)"),
    ACCUMULATION: ("2 micro-batches of half the size", "for half in batch.chunk(2): (loss_of(half) / 2).backward()"),
    FUSED: ("a fused optimizer", "torch.optim.AdamW(parameters, fused=True), or likewise Adam, SGD and Adagrad"),
}


class Ranking(NamedTuple):
    settings: list[Row]  # best first
    changes: list[Row]  # best first
    paste: str  # the shell's line for the best setting, if that helps
    table: Table  # those of the changes and the best setting that help
    notes: list[str]


def rank(job: Diagnosis) -> Ranking:
    """A row helps if it saves enough to trust, or at least gets the job past its failure."""
    if job.allocator != "torch" or job.doubt:
        return Ranking([], [], "", Table([]), [])
    chosen = _near_peak(job)
    settings = _settings(job, chosen)
    changes = _changes(job, chosen)
    best_setting = min(settings, key=lambda row: row["least_bytes"] * MARGINS.get(row["name"], 1))
    paste = f"export {VARIABLE}={shlex.quote(best_setting['text'])}" if best_setting["text"] else f"unset {VARIABLE}"

    notes = [] if chosen.all() else ["The savings are those of the steps around the peak."]
    is_too_short = job.kinds and job.source.died_in_first_step
    if is_too_short:
        notes.append(
            "The recording has no whole step, so it is too short to tell which change lets the job finish one."
        )

    minimum_now = max(settings[0]["least_bytes"], 1)
    available = job.snapshot.room_bytes if job.snapshot and not job.has_budget else job.room_bytes

    def helps(row: Row) -> bool:
        makes_it_fit = available and row["least_bytes"] <= available < minimum_now
        return makes_it_fit or row["least_bytes"] <= (1 - WORTHWHILE) * minimum_now

    rows = []
    useless = []
    for row in _best_first([*changes, best_setting]):
        name, code = CHANGES.get(row["name"], (row["name"], paste))
        if not helps(row):
            useless.append("other allocator settings" if row is best_setting else name)
            continue
        minimum = row["least_bytes"]
        shown = {
            "change": name,
            "allocated_bytes": row.get("requested_peak_bytes"),
            "minimum": f"{format_size(minimum)} ({minimum / minimum_now - 1:+z.0%})",
        }
        if job.cause in OF_THE_POOL and available and not is_too_short:
            shown["gets past the failure"] = minimum <= available
        rows.append(shown | {"write": code})
    table = Table(rows, "What would help", note=f"Would not help: {'; '.join(useless)}." if useless else "")
    return Ranking(_best_first(settings), _best_first(changes), paste if helps(best_setting) else "", table, notes)


def _settings(job: Diagnosis, chosen: Series) -> list[Row]:
    """The job's own come first."""
    trace = job.trace if chosen.all() else as_trace(job.source.blocks[chosen], job.trace)
    own = job.pytorch_settings
    candidates = [replace(own.changed_to(text), others=own.others) for text in CANDIDATES]
    return [
        {
            "name": each.name,
            "least_bytes": minimum_memory(trace, with_pytorch(job.allocator_rules, each), "torch"),
            "text": each.text,
        }
        for each in dict.fromkeys([own, *candidates])
    ]


def _changes(job: Diagnosis, chosen: Series) -> list[Row]:
    return [
        {
            "name": name,
            "requested_peak_bytes": changed.peak_with(changed.sizes),
            "least_bytes": minimum_memory(changed, job.rules_of, "torch"),
        }
        for name, changed in changed_traces(job.source, chosen).items()
    ]


def _best_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=itemgetter("least_bytes"))


def _near_peak(job: Diagnosis) -> Series:
    """The blocks of the steps around the peak. All are needed to reach a failure, since fragmentation builds up."""
    source = job.source
    steps = source.steps if job.snapshot and not job.failure else NO_STEPS
    start = steps[steps < source.peak_event - NEAR_EVENTS].max(initial=0)
    end = steps[steps > source.peak_event + NEAR_EVENTS].min(initial=len(job.trace))
    return (source.blocks.died >= start) & (source.blocks.born < end)
