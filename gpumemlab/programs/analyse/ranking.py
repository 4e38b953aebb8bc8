"""PyTorch's allocator settings and the changes to a job's code, by the minimum memory in which the job then runs."""

from __future__ import annotations

import shlex
from dataclasses import replace

from pandas import Series

from ...model.pytorch import ASYNC_BACKEND, VARIABLE, Settings
from ...model.replay import minimum_memory
from ...plots.answer import Row
from .changes import as_trace, changed_traces
from .leaks import NO_STEPS
from .prediction import Prediction
from .usage import before

CANDIDATES = (
    "",
    "expandable_segments:True",
    "max_split_size_mb:128",
    "max_split_size_mb:512",
    "roundup_power2_divisions:4",
    f"backend:{ASYNC_BACKEND}",
)
MARGINS = {f"backend:{ASYNC_BACKEND}": 1.1}  # its replay is this far off, so it must win by as much
WORTHWHILE = 0.02  # a smaller saving is within the error of the prediction
NEAR_EVENTS = 10_000  # on each side of the peak: a long history is not replayed whole for each row


class Ranking:
    """`rows` has the `changes` and the best of the `settings`. Each list has the best first."""

    def __init__(self, job: Prediction) -> None:
        chosen, current = _near_peak(job), job.pytorch_settings or Settings()
        self.is_partial = not chosen.all()
        trace = as_trace(job.source.usage.blocks[chosen], job.trace) if self.is_partial else job.trace
        candidates = [replace(current.changed_to(text), others=current.others) for text in CANDIDATES]
        tried = dict.fromkeys([current, *candidates])
        settings: list[Row] = [
            {
                "name": each.name,
                "least_bytes": minimum_memory(trace, job.allocator_rules, "torch", each),
                "text": each.text,
            }
            for each in tried
        ]
        changes = [
            {
                "name": name,
                "requested_peak_bytes": changed.peak_with(changed.sizes),
                "least_bytes": minimum_memory(changed, job.rules_of, job.unnamed),
            }
            for name, changed in changed_traces(job.source, chosen).items()
        ]
        self.current_bytes = settings[0]["least_bytes"]
        at_failures = [before(job.requested, failure) + failure.size for failure in trace.failures]
        self.allocated_bytes = max(1, job.requested_peak_bytes, *at_failures)
        self.settings, self.changes = _best_first(settings), _best_first(changes)
        self.best_setting = min(settings, key=lambda row: row["least_bytes"] * MARGINS.get(row["name"], 1))
        self.rows = _best_first([*changes, self.best_setting])
        snapshot = job.source.snapshot
        self.available_bytes = snapshot.room_bytes if snapshot and not job.has_budget else job.room_bytes

    def saving(self, row: Row) -> float:
        return 1 - row["least_bytes"] / max(self.current_bytes, 1)

    def helps(self, row: Row) -> bool:
        """Whether it saves enough to trust, or at least gets the job past its failure."""
        makes_it_fit = row["least_bytes"] <= (self.available_bytes or 0) < self.current_bytes
        return self.saving(row) >= WORTHWHILE or makes_it_fit

    @property
    def paste(self) -> str:
        """The shell's line for the best setting, if that helps."""
        best = self.best_setting
        if not self.helps(best):
            return ""
        return f"export {VARIABLE}={shlex.quote(best['text'])}" if best["text"] else f"unset {VARIABLE}"


def _best_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["least_bytes"])


def _near_peak(job: Prediction) -> Series:
    """The blocks of the steps around the peak. All are needed to reach a failure, since fragmentation builds up."""
    usage, steps = job.source.usage, job.source.steps
    if not job.source.snapshot or job.trace.failures or job.played.failure:
        steps = NO_STEPS
    start = steps[steps < usage.peak_event - NEAR_EVENTS].max(initial=0)
    end = steps[steps > usage.peak_event + NEAR_EVENTS].min(initial=usage.events)
    return (usage.blocks.died >= start) & (usage.blocks.born < end)
