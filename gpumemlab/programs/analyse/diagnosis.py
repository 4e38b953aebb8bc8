"""The judgement on one GPU's trace: whether it fits, why an allocation fails, and whether the evidence can tell."""

from __future__ import annotations

from functools import cached_property

from ...device.allocators import ALLOCATORS
from ...model.trace import FailedAllocation
from ...plots.answer import Row
from ..cause import Figures, Verdict, find_cause, is_impossible
from .leaks import Leak
from .prediction import VIRTUAL, Prediction
from .ranking import Ranking
from .usage import Array, before, totals

NO_HISTORY = "the snapshot has no history, so it shows only one moment"
NO_WHOLE_STEP = "the history starts mid-run, and has no whole step"

REPLAY_TOLERANCE = 0.1  # of the recorded peak
SEEN_SHARE = 0.8  # of what was reserved before a history: one that allocates less may have missed the peak


class Diagnosis(Prediction):
    @property
    def leaks(self) -> list[Leak]:
        return self.source.leaks

    @property
    def lines(self) -> list[Row]:
        return self.source.usage.lines

    @cached_property
    def doubt(self) -> str:
        """Why the recording cannot tell what the job needs, if it cannot."""
        snapshot = self.source.snapshot
        for name in self.allocators:
            has_model = name in ALLOCATORS and ALLOCATORS[name].has_model
            if not has_model and name != VIRTUAL:
                return f"there is no model of the allocator {name}: name another, or measure it with gpumemlab.gpu()"
        if self.measured.partial and not snapshot:
            return "only a part of the run was recorded"
        if not snapshot or self.source.idle:
            return ""
        if not snapshot.has_history:
            return NO_HISTORY
        has_whole_step = len(self.source.steps) > 1
        missed_peak = self.requested_peak_bytes < SEEN_SHARE * snapshot.recorded.used[0]
        if snapshot.starts_mid_run and not has_whole_step and (self.source.wrapped or missed_peak):
            return NO_WHOLE_STEP
        if self.replay_error and abs(self.replay_error) > REPLAY_TOLERANCE:
            return f"the replay is {self.replay_error:+.0%} from the recorded peak"
        return ""

    @property
    def died(self) -> bool:
        return self.source.trace.died or bool(self.measured.failure)

    @property
    def misfit(self) -> FailedAllocation | None:
        """The first allocation that would fail in the memory that the trace may have."""
        return None if self.as_recorded else self.played.failure

    @property
    def is_too_large(self) -> bool:
        """Whether an allocation would fail, or the overhead alone takes the whole GPU."""
        return bool(self.misfit) or self.room_bytes == 0

    @property
    def first_refused(self) -> Row | None:
        """The same, with its event counted from 1."""
        if not self.misfit:
            return None
        name = None if self.misfit in self.trace.failures else self.trace.ids[self.trace.blocks[self.misfit.event]]
        return {"event": self.misfit.event + 1, "id": name, "size_bytes": self.misfit.size}

    @property
    def fits(self) -> bool | None:
        """None where the recording cannot tell. A failure in it stands, unless the user asks about other memory.

        Of a job that died, only a part is known. That is enough for a capacity, which asks whether this part stays
        within it. It is not enough to say that a GPU runs the job.
        """
        failures = self.source.trace.failures
        has_failed = failures or self.measured.failure
        if any(is_impossible(failure.size) for failure in failures) or (has_failed and not self.has_budget):
            return False
        if self.doubt:
            return None
        if self.is_too_large or (self.leaks and self.has_budget):
            return False
        return None if self.died and not self.has_capacity else True

    @property
    def passed(self) -> bool:
        """Whether the command exits 0."""
        return not self.has_budget if self.fits is None else self.fits

    @property
    def steps_left(self) -> int:
        """How many steps after the recorded ones the leaks take to fill the memory that the trace may have."""
        return max((self.room_bytes or 0) - self.least_bytes, 0) // sum(leak.bytes_per_step for leak in self.leaks)

    def _figures(self, request: FailedAllocation, used: Array, free: int | None) -> Figures:
        """`used` is what was reserved after each event."""
        segment = self.rules.segment(self.rules.rounded(request.size))
        allocated, reserved = before(self.requested, request), before(used, request)
        return Figures(request.size, segment, free=free, allocated=allocated, reserved=max(reserved, allocated))

    def _recorded_figures(self, failure: FailedAllocation) -> Figures:
        used = (self.source.snapshot.recorded if self.source.snapshot else self.played).used
        return self._figures(failure, used, failure.free_bytes)

    @property
    def refused(self) -> list[Row]:
        """The allocations that failed when the trace was recorded."""
        return list(map(self._failure_row, self.source.trace.failures))

    def _failure_row(self, failure: FailedAllocation) -> Row:
        figures = self._recorded_figures(failure)
        return {
            "size_bytes": failure.size,
            "where": failure.where,
            "after_events": failure.event,
            "live_bytes": figures.allocated,
            "held_bytes": figures.reserved,
            "free_bytes": failure.free_bytes,
            "cause": find_cause(figures).cause,
        }

    @cached_property
    def failure(self) -> tuple[FailedAllocation, Figures] | None:
        """The allocation to explain: the last that failed, or one that would fail in the memory that is asked about."""
        failures, misfit = self.source.trace.failures, self.misfit
        lacks_figures = failures and failures[-1].free_bytes is None
        replay_says_more = misfit and (self.has_budget or lacks_figures)
        if failures and not replay_says_more:
            return failures[-1], self._recorded_figures(failures[-1])
        available = self.room_bytes
        if not misfit or not available:  # where the overhead takes all, no one allocation is to blame
            return None
        if (
            self.requested_peak_bytes > available
        ):  # an earlier failure may be of fragmentation, but mending that is no fix
            event = int((self.requested > available).argmax())
            misfit = self.trace.request(self.trace.blocks[event], event)
        used = self.used.clip(max=available)
        return misfit, self._figures(misfit, used, available - before(used, misfit))

    @cached_property
    def finding(self) -> Verdict:
        """A leak is the cause of a failure only if it would have covered the shortfall."""
        if not self.failure:
            return Verdict(self._cause_without_failure(), "")
        request, figures = self.failure
        found = find_cause(figures)
        shortfall = self.least_bytes - (self.room_bytes or 0) if self.misfit else request.size - (figures.free or 0)
        leaked = sum(leak.held_bytes for leak in self.leaks)
        if found.cause != "bad-size" and leaked and leaked >= shortfall:
            return Verdict("leak", found.evidence)
        return found

    def _cause_without_failure(self) -> str:
        if self.measured.failure:
            return "outside-pool"
        if self.is_too_large:
            return "shortage"
        if self.leaks:
            return "leak"
        return "unknown" if self.doubt else "none"

    @property
    def cause(self) -> str:
        return self.finding.cause

    @cached_property
    def ranking(self) -> Ranking | None:
        return Ranking(self) if self.allocator == "torch" and not self.doubt else None

    @cached_property
    def never_freed(self) -> list[Row]:
        """By line or else by size. What a PyTorch job has left at the end is just in use."""
        usage = self.source.usage
        if self.is_pytorch or self.source.snapshot or self.measured.partial:
            return []
        left = usage.blocks[usage.blocks.died == usage.events]
        return totals(left, usage.caller_column, held_bytes="bytes")
