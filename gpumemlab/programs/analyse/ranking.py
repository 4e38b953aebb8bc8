"""PyTorch's allocator settings and the changes to a job's code, by the minimum memory in which the job then runs."""

from __future__ import annotations

import shlex
from dataclasses import replace

import numpy
from pandas import Series

from ...model.pytorch import ASYNC_BACKEND, VARIABLE, Settings
from ...model.replay import minimum_memory
from ...plots.answer import Row
from .changes import changed_traces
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
WORTHWHILE = 0.02  # a smaller saving is within the error of the prediction
SAME_STEP_SHARE = 0.001  # of the peak: steps that end this close to each other differ only by bookkeeping
SETTLING_STEPS = 3


class Ranking:
    """`settings` and `changes` are each in order, the best first."""

    def __init__(self, job: Prediction) -> None:
        events = _telling_events(job)
        trace, current = job.trace.first(events), job.pytorch_settings or Settings()
        tried = dict.fromkeys(
            [current, *(replace(current.changed_to(text), others=current.others) for text in CANDIDATES)]
        )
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
            for name, changed in changed_traces(job.source, events).items()
        ]
        self.current_bytes = settings[0]["least_bytes"]
        self.allocated_bytes = max(
            [job.requested_peak_bytes, *(before(job.requested, each) + each.size for each in trace.failures)]
        )
        self.settings, self.changes = best_first(settings), best_first(changes)
        snapshot = job.source.snapshot
        self.room_bytes = snapshot.room_bytes if snapshot and not job.has_budget else job.room_bytes

    def saving(self, row: Row) -> float:
        return 1 - row["least_bytes"] / max(self.current_bytes, 1)

    def helps(self, row: Row) -> bool:
        """Whether it saves enough to trust, or at least gets the job past its failure."""
        return self.saving(row) >= WORTHWHILE or row["least_bytes"] <= (self.room_bytes or 0) < self.current_bytes

    @property
    def paste(self) -> str:
        """The shell's line for the best setting, if that helps."""
        best = self.settings[0]
        if not self.helps(best):
            return ""
        return f"export {VARIABLE}={shlex.quote(best['text'])}" if best["text"] else f"unset {VARIABLE}"


def best_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: row["least_bytes"])


def _telling_events(job: Prediction) -> int:
    """Once every step repeats an earlier one, a few more settle the cache, and the rest need no replay."""
    usage, steps = job.source.usage, job.source.steps
    if job.trace.failures or len(steps) <= SETTLING_STEPS:
        return len(job.trace)
    allocated = usage.blocks.bytes.groupby(steps.searchsorted(usage.blocks.born, "right")).sum()
    level = Series(usage.requested[steps - 1] // (SAME_STEP_SHARE * usage.peak_bytes))
    is_new = ~allocated.duplicated() | ~level.duplicated()
    ends = numpy.append(steps, len(job.trace))
    return int(ends[min(is_new[is_new].index.max() + SETTLING_STEPS, len(steps))])
