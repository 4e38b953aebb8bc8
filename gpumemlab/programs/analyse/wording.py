"""The sentences of the answer on a recording."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ...model.sizes import format_size as size
from ...plots.answer import Answer, Table
from ...plots.text import counted
from ..errors.advice import advice_for
from .compare import Difference
from .diagnosis import Diagnosis
from .kinds import ACTIVATIONS, TEMPORARIES
from .leaks import LEAK_STEPS
from .ranking import OF_THE_POOL, Ranking, rank
from .tables import usage_tables

MOST_NAMED = 3
LOSS_SHARE = 0.25  # of the peak

LEAK_FIX = "Free those blocks, or drop the references that keep them (in PyTorch, keep .item() or .detach().cpu())."
LOSS_FIX = (
    "For the loss, compute the logits in chunks, or use a fused linear cross-entropy (Liger Kernel, Cut "
    "Cross-Entropy), which never stores them all."
)


class Wording(Diagnosis, Answer):
    """A diagnosis as people read it."""

    every_gpu: Sequence[Wording]  # one for each file and GPU, of which this is the worst

    @cached_property
    def ranking(self) -> Ranking:
        return rank(self)

    @property
    def name(self) -> str:
        if len(self.every_gpu) == 1:
            return self.source.name
        return f"{self.source.name}, GPU {self.source.gpu} (the worst of {len(self.every_gpu)})"

    @property
    def outcome(self) -> str:
        """The verdict, as a clause."""
        if self.failure_stands:
            event = "out of memory" if self.died else "survived a failed allocation"
            return f"{event} ({self.cause})"
        available = self.room_bytes or 0
        budget = f"a GPU of {size(self.gpu_memory)}" if self.gpu_memory else size(available)
        if self.doubt:
            return f"cannot tell how much memory it needs: {self.doubt}"
        if self.is_too_large:
            return f"does not fit in {budget} ({self.cause})"
        if self.has_budget:
            spare = max(available - self.least_bytes, 0)
            if self.leaks:
                steps_left = spare // sum(leak.bytes_per_step for leak in self.leaks)
                return f"leaks, and will not fit in {budget} after about {counted(steps_left, 'more step')}"
            if self.died:
                return f"cannot tell whether the whole job fits in {budget}: the part up to its failed allocation does"
            return f"fits in {budget}, with {size(spare)} to spare"
        if self.leaks:
            return f"no out-of-memory error, but a leak at {self.leaks[0].where}"
        if len(self.source.steps) >= LEAK_STEPS:
            return "no out-of-memory error and no leak"
        if self.is_pytorch:
            return "no out-of-memory error, and too few steps to show a leak"
        return "no out-of-memory error"

    def verdict(self) -> list[str]:
        headline = f"{self.name}: {self.outcome}"
        if self.source.trace.account:
            headline = f"{self.measured.headline} {headline}"
        if self.doubt:
            sentences = [f"{headline}."]
        else:
            if self.snapshot and self.snapshot.starts_mid_run:
                headline += " (in the recorded part: the history starts mid-run)"
            reserved = "reserved" if self.as_recorded else "reserved in the replay"
            peak = f"Peak: {size(self.requested_peak_bytes)} allocated, {size(self.peak_bytes)} {reserved}."
            sentences = [f"{headline}. {peak}", self._minimum()]
        if self.failure:
            request, found = self.failure
            where = request.where or f"Event {request.event + 1:,}"
            sentences.append(f"{where}: {found.evidence}")
        if share := self._large_loss_share():
            sentences.append(f"The loss over the vocabulary (or classes) takes {share:.0%} of the peak.")
        return sentences + [
            f"{leak.where} leaks {size(leak.bytes_per_step)} a step: {size(leak.held_bytes)} after {leak.steps} steps."
            for leak in self.leaks[:MOST_NAMED]
        ]

    def _minimum(self) -> str:
        conditions = filter(None, [*self.allocators, self.pytorch_settings.text])
        needs = f"{size(self.least_bytes)} ({', '.join(conditions)})"
        gpu = size(self.least_bytes + self.overhead.total_bytes)
        if self.trace.died:
            return f"To get past the failure it needs {needs}, so a GPU of {gpu}, and it may need more after that."
        return f"It runs in {needs}, so on a GPU of {gpu}."

    def _large_loss_share(self) -> float:
        """The loss's share of the peak, or 0 where that is too small to mention."""
        if not self.kinds:
            return 0
        blocks = self.source.at_peak
        in_loss = blocks.origin.str.contains("cross_entropy|log_softmax|LMLoss")
        share = blocks.bytes[in_loss & blocks.kind.isin([ACTIVATIONS, TEMPORARIES])].sum() / self.requested_peak_bytes
        return share if share >= LOSS_SHARE else 0

    def tables(self) -> list[Table]:
        found = [*usage_tables(self), self.ranking.table]
        if len(self.every_gpu) > 1:
            found = self._gpu_tables() + found
        return [table for table in found if table.rows or table.note]

    def _gpu_tables(self) -> list[Table]:
        rows = [
            {
                "file": job.source.name,
                "GPU": job.source.gpu,
                "allocated_bytes": job.requested_peak_bytes,
                "minimum_bytes": job.least_bytes,
                "verdict": job.outcome,
            }
            for job in self.every_gpu
        ]
        others = [job.source for job in self.every_gpu if job is not self]
        others.sort(key=lambda source: source.peak_bytes)
        beyond = Difference(others[len(others) // 2], self.source, "Against the median of the others")
        return [Table(rows, "Each GPU", most=len(rows)), *beyond.tables()]

    def advice(self) -> list[str]:
        sentences = self.measured.advice
        has_ranked_fix = self.cause in OF_THE_POOL and self.ranking.table.rows
        if self.cause == "leak":
            sentences.append(LEAK_FIX)
        elif self.failure and not has_ranked_fix:
            # PyTorch's own fix for fragmentation is a setting, which the ranking has tried.
            library = "torch" if self.is_pytorch and self.cause == "shortage" else ""
            if fix := advice_for(library, "").get(self.cause):
                sentences.append(fix)
        if self._large_loss_share():
            sentences.append(LOSS_FIX)
        if not self.rules.caches:  # in a pool, one flat block would not save what its blocks strand
            sentences += [
                f"{row['line']} makes {row['blocks']:,} blocks: one flat block would save {size(row['saved'])}."
                for row in self.waste.flat_savings()[:MOST_NAMED]
            ]
        return sentences

    @property
    def notes(self) -> list[str]:
        return self.source.notes + self.assumptions + self.pytorch_settings.notes + self.ranking.notes

    @property
    def basis(self) -> str:
        """How far the figures can be trusted."""
        if self.doubt:
            return "The replay cannot be checked against this job."
        if self.replay_error is not None:
            return f"Replayed as it ran, the job's reserved peak is {self.replay_error:+z.2%} from the recorded one."
        profiled = [name for name in self.allocators if name in self.profile.allocators]
        if profiled:
            least_exact = min(profiled, key=self.profile.exact)
            return self.profile.accuracy(least_exact)
        return "Predicted from assumed rules; not checked on hardware."

    def caveats(self) -> list[str]:
        overhead = [self.overhead.note] if self.gpu_memory else []
        return [*self.notes, *overhead, self.basis]
