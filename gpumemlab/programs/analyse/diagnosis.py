"""The judgement on one GPU's trace: whether it fits, why an allocation fails, and whether the evidence can tell."""

from __future__ import annotations

from functools import cached_property

from ...device.allocators import ALLOCATORS
from ...model.layout import Array
from ...model.trace import FailedAllocation
from ...plots.answer import Row
from ..cause import Figures, Verdict, find_cause, is_impossible
from .leaks import Leak
from .prediction import VIRTUAL, Prediction
from .sources import totals

REPLAY_TOLERANCE = 0.1  # of the recorded peak
SEEN_SHARE = 0.8  # of what was reserved before a history: one that allocates less may have missed the peak


class Diagnosis(Prediction):
    @property
    def leaks(self) -> list[Leak]:
        return self.source.leaks

    @property
    def lines(self) -> list[Row]:
        return self.source.lines

    @property
    def kinds(self) -> dict[str, int] | None:
        return self.source.kinds or None

    @cached_property
    def doubt(self) -> str:
        """Why the recording cannot tell what the job needs, if it cannot."""
        snapshot = self.snapshot
        for name in self.allocators:
            has_model = name in ALLOCATORS and ALLOCATORS[name].has_model
            if not has_model and name != VIRTUAL:
                return f"there is no model of the allocator {name}: name another, or measure it with gpumemlab.gpu()"
        if self.measured.partial and not snapshot:
            return "only a part of the run was recorded"
        if not snapshot or self.source.idle:
            return ""
        if not snapshot.has_history:
            return "the snapshot has no history. Call torch.cuda.memory._record_memory_history() before the job starts"
        has_whole_step = len(self.source.steps) > 1
        missed_peak = self.requested_peak_bytes < SEEN_SHARE * snapshot.recorded.used[0]
        if snapshot.starts_mid_run and not has_whole_step and (self.source.wrapped or missed_peak):
            return "the history starts mid-run, and has no whole step. Start it sooner, or raise its max_entries"
        if self.replay_error and abs(self.replay_error) > REPLAY_TOLERANCE:
            return f"the replay is {self.replay_error:+.0%} from the recorded peak"
        return ""

    @property
    def died(self) -> bool:
        return self.source.trace.died or bool(self.measured.failure)

    @property
    def misfit(self) -> FailedAllocation | None:
        """The first allocation that would fail in the memory that the trace may have."""
        return self.played.failure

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
    def failure_stands(self) -> bool:
        """A failure in the recording is the answer, unless the user asks about other memory that could avoid it."""
        if self.has_budget:
            return any(is_impossible(failure.size) for failure in self.failures)
        return bool(self.failures or self.measured.failure)

    @property
    def fits(self) -> bool | None:
        """None where the recording cannot tell.

        Of a job that died, only a part is known. That is enough for a capacity, which asks whether this part stays
        within it. It is not enough to say that a GPU runs the job.
        """
        if self.failure_stands:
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

    def _figures(self, request: FailedAllocation, used: Array, free: int | None) -> Figures:
        """`used` is what was reserved after each event."""
        segment = self.rules.segment(self.rules.rounded(request.size))
        allocated = _before(self.requested, request)
        reserved = _before(used, request)
        return Figures(request.size, segment, free=free, allocated=allocated, reserved=max(reserved, allocated))

    def _recorded_figures(self, failure: FailedAllocation) -> Figures:
        played = self.snapshot.recorded if self.snapshot else self.played
        return self._figures(failure, played.used, failure.free_bytes)

    @property
    def refused(self) -> list[Row]:
        """The allocations that failed when the trace was recorded."""
        rows = []
        for failure in self.failures:
            figures = self._recorded_figures(failure)
            rows.append(
                {
                    "size_bytes": failure.size,
                    "where": failure.where,
                    "after_events": failure.event,
                    "live_bytes": figures.allocated,
                    "held_bytes": figures.reserved,
                    "free_bytes": failure.free_bytes,
                    "cause": find_cause(figures).cause,
                }
            )
        return rows

    @cached_property
    def failure(self) -> tuple[FailedAllocation, Verdict] | None:
        """The allocation to explain: the last that failed, or one that would fail in the memory that is asked about."""
        misfit = self.misfit
        available = self.room_bytes
        if self.failures:
            last = self.failures[-1]
            replay_says_more = misfit and (self.has_budget or last.free_bytes is None)
            if not replay_says_more:
                return last, find_cause(self._recorded_figures(last))
        if not misfit or not available:  # where the overhead takes all, no one allocation is to blame
            return None
        is_over = self.requested > available
        if is_over.any():  # an earlier failure may be of fragmentation, but mending that is no fix
            event = int(is_over.argmax())
            misfit = self.trace.request(self.trace.blocks[event], event)
        used = self.used.clip(max=available)
        return misfit, find_cause(self._figures(misfit, used, available - _before(used, misfit)))

    @property
    def cause(self) -> str:
        """A leak is the cause of a failure only if it would have covered the shortfall."""
        if self.failure:
            request, found = self.failure
            if self.misfit:
                shortfall = self.least_bytes - (self.room_bytes or 0)
            else:
                shortfall = request.size - (request.free_bytes or 0)
            leaked = sum(leak.held_bytes for leak in self.leaks)
            return "leak" if found.cause != "bad-size" and leaked and leaked >= shortfall else found.cause
        if self.measured.failure:
            return "outside-pool"
        if self.is_too_large:
            return "shortage"
        if self.leaks:
            return "leak"
        return "unknown" if self.doubt else "none"

    @cached_property
    def never_freed(self) -> list[Row]:
        """By line or else by size. What a PyTorch job has left at the end is just in use."""
        if self.is_pytorch or self.snapshot or self.measured.partial:
            return []
        blocks = self.source.blocks
        return totals(blocks[blocks.died == len(self.trace)], self.source.caller, "held_bytes")


def _before(curve: Array, failure: FailedAllocation) -> int:
    """The value of a curve just before an allocation failed."""
    return int(curve[failure.event - 1]) if failure.event else 0
