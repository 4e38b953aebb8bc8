"""The sentences and tables of the answer for one GPU."""

from __future__ import annotations

from ...model.sizes import MiB
from ...model.sizes import format_size as size
from ...plots.answer import Row, Table
from ...plots.text import counted, heading
from ..errors.advice import advice_for
from .changes import ACCUMULATION, CHECKPOINTING, FUSED
from .diagnosis import NO_HISTORY, NO_WHOLE_STEP, Diagnosis
from .kinds import ACTIVATIONS, TEMPORARIES
from .leaks import LEAK_STEPS
from .ranking import Ranking

MOST_NAMED, MOST_ROWS = 3, 8
NOTABLE_SHARE, SMALL_SHARE, SMALL_BYTES = 0.02, 0.002, 2 * MiB
WASTE_SHARE = 0.08  # a pool usually needs less than this beyond what is allocated
LOSS_SHARE = 0.25  # of the peak
OF_THE_POOL = "shortage", "fragmentation"  # the causes that a ranked change can fix

# What to call each change, and the code to write.
CHANGES = {
    CHECKPOINTING: ("activation checkpointing", "x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)"),
    ACCUMULATION: ("2 micro-batches of half the size", "for half in batch.chunk(2): (loss_of(half) / 2).backward()"),
    FUSED: ("a fused optimizer", "torch.optim.AdamW(parameters, fused=True), or likewise Adam, SGD and Adagrad"),
}
LEAK_FIX = "Free those blocks, or drop the references that keep them (in PyTorch, keep .item() or .detach().cpu())."
LOSS_FIX = (
    "For the loss, compute the logits in chunks, or use a fused linear cross-entropy (Liger Kernel, Cut "
    "Cross-Entropy), which never stores them all."
)
RECORD_FIX = (
    "Record a few whole steps: call torch.cuda.memory._record_memory_history() before the job starts, "
    "with max_entries large enough."
)


def outcome(job: Diagnosis) -> str:
    """The verdict, as a clause."""
    budget = size(job.room_bytes or 0) if job.gpu_memory is None else f"a GPU of {size(job.gpu_memory)}"
    if job.doubt and job.fits is None:
        question = f"whether it fits in {budget}" if job.has_budget else "how much memory it needs"
        return f"cannot tell {question}: {job.doubt}"
    if job.is_too_large:
        return f"does not fit in {budget} ({job.cause})"
    if job.leaks and job.has_budget:
        return f"leaks, and will not fit in {budget} after about {counted(job.steps_left, 'more step')}"
    if job.died and job.fits is not False:
        return f"cannot tell whether the whole job fits in {budget}: the part up to its failed allocation does"
    if job.has_budget and job.fits:
        return f"fits in {budget}, with {size(max((job.room_bytes or 0) - job.least_bytes, 0))} to spare"
    if job.failure or job.died:
        event = "out of memory" if job.died else "survived a failed allocation"
        return f"{event} ({job.cause})"
    if job.leaks:
        return f"no out-of-memory error, but a leak at {job.leaks[0].where}"
    if len(job.source.steps) >= LEAK_STEPS:
        return "no out-of-memory error and no leak"
    return "no out-of-memory error, and too few steps to show a leak" if job.is_pytorch else "no out-of-memory error"


def verdict(job: Diagnosis, name: str) -> list[str]:
    snapshot = job.source.snapshot
    part = " (in the recorded part: the history starts mid-run)" if snapshot and snapshot.starts_mid_run else ""
    peak = f"{size(job.requested_peak_bytes)} allocated, {size(job.peak_bytes)} reserved"
    if not job.as_recorded:
        peak += " in the replay"
    if job.doubt:
        sentences = [f"{name}: {outcome(job)}."]
    elif job.least_bytes:
        sentences = [f"{name}: {outcome(job)}{part}. Peak: {peak}.", _minimum(job)]
    else:
        sentences = [f"{name}: {outcome(job)}. It needs a GPU of {size(job.overhead.total_bytes)}."]
    if job.source.trace.account:
        sentences[0] = f"{job.measured.headline} {sentences[0]}"
    if job.failure:
        request = job.failure[0]
        sentences.append(f"{request.where or f'Event {request.event + 1:,}'}: {job.finding.evidence}")
    share = _loss_share(job)
    if share >= LOSS_SHARE:
        sentences.append(f"The loss over the vocabulary (or classes) takes {share:.0%} of the peak.")
    return sentences + [
        f"{leak.where} leaks {size(leak.bytes_per_step)} a step: {size(leak.held_bytes)} after {leak.steps} steps."
        for leak in job.leaks[:MOST_NAMED]
    ]


def _minimum(job: Diagnosis) -> str:
    setting = f", {job.pytorch_settings.text}" if job.pytorch_settings and job.pytorch_settings.text else ""
    needs = f"{size(job.least_bytes)} ({' and '.join(job.allocators)}{setting})"
    gpu = f"a GPU of {size(job.least_bytes + job.overhead.total_bytes)}"
    if job.trace.died:
        return f"To get past the failure it needs {needs}, so {gpu}, and it may need more after that."
    return f"It runs in {needs}, so on {gpu}."


def _loss_share(job: Diagnosis) -> float:
    if not job.source.kinds:
        return 0
    blocks = job.source.at_peak
    in_loss = blocks.origin.str.contains("cross_entropy|log_softmax|LMLoss")
    return blocks.bytes[in_loss & blocks.kind.isin([ACTIVATIONS, TEMPORARIES])].sum() / job.requested_peak_bytes


def tables(job: Diagnosis) -> list[Table]:
    found = [Table(job.measured.rows, "The process at its peak", header=False)]
    if job.source.kinds:
        found += _kind_tables(job, job.source.kinds)
    else:
        found.append(_lines(job.lines, "held_bytes", "Allocated at the peak"))
    wastes = job.least_bytes > (1 + WASTE_SHARE) * job.requested_peak_bytes + SMALL_BYTES
    if job.cause == "fragmentation" or (wastes and not job.source.kinds):
        waste = job.waste_after(job.failure[0].event - 1) if job.failure else job.waste
        parts = [{"part": heading(part), "size_bytes": amount} for part, amount in waste.parts.items() if amount]
        found.append(Table(parts, f"Reserved at the {'failure' if job.failure else 'peak'}", header=False))
        found.append(_lines(waste.by_line() or waste.by_size(), "wasted_bytes", "Waste, by the blocks that cause it"))
    found.append(_lines(job.never_freed, "held_bytes", "Not freed at the end"))
    if job.ranking:
        found.append(_changes(job, job.ranking))
    return [table for table in found if table.rows or table.note]


def _lines(rows: list[Row], amount: str, title: str) -> Table:
    shown = [
        {
            "where": row.get("where") or f"{row['size_bytes']:,} B each",
            "size_bytes": row[amount],
            "blocks": counted(row["blocks"], "block"),
        }
        for row in rows
        if row[amount] >= SMALL_SHARE * rows[0][amount]
    ]
    return Table(shown, title, header=False, most=MOST_ROWS)


def _kind_tables(job: Diagnosis, kinds: dict[str, int]) -> list[Table]:
    peak = job.requested_peak_bytes
    rows = [
        {"kind": heading(kind), "size_bytes": amount, "share": amount / peak}
        for kind, amount in sorted(kinds.items(), key=lambda item: -item[1])
        if amount >= SMALL_SHARE * peak
    ]
    note = (
        ""
        if job.source.trains or job.died or job.doubt
        else "No backward pass was recorded: this is inference, with no gradients or optimizer state."
    )
    groups = job.source.at_peak.groupby(["kind", "origin"]).bytes.agg(["sum", "size", "max"])
    largest = [
        {"kind": heading(kind), "size_bytes": amount, "blocks": count, "largest_bytes": block, "from": origin}
        for (kind, origin), amount, count, block in groups.nlargest(MOST_ROWS, "sum").itertuples()
        if amount >= NOTABLE_SHARE * peak
    ]
    return [Table(rows, "At the peak", header=False, note=note), Table(largest, "The largest parts")]


def _changes(job: Diagnosis, ranking: Ranking) -> Table:
    """The changes to the code and the best allocator setting, in one list."""
    rows, useless = [], []
    for row in ranking.rows:
        name, code = CHANGES.get(row["name"], (row["name"], ranking.paste))
        if not ranking.helps(row):
            useless.append(name if row["name"] in CHANGES else "other allocator settings")
            continue
        allocated = row.get("requested_peak_bytes", ranking.allocated_bytes) / ranking.allocated_bytes - 1
        shown = {"change": name, "allocated": f"{allocated:+z.0%}"}
        shown["minimum"] = f"{size(row['least_bytes'])} ({-ranking.saving(row):+z.0%})"
        if job.cause in OF_THE_POOL and ranking.available_bytes and not _is_too_short(job):
            shown["gets past the failure"] = row["least_bytes"] <= ranking.available_bytes
        rows.append(shown | {"write": code})
    return Table(rows, "What would help", note=f"Would not help: {'; '.join(useless)}." if useless else "")


def _is_too_short(job: Diagnosis) -> bool:
    return bool(job.source.kinds) and job.source.trace.died and not len(job.source.steps)


def advice(job: Diagnosis) -> list[str]:
    sentences = job.measured.advice
    has_ranked_fix = job.cause in OF_THE_POOL and job.ranking and job.ranking.helps(job.ranking.rows[0])
    if job.cause == "leak":
        sentences.append(LEAK_FIX)
    elif job.failure and not has_ranked_fix:
        # PyTorch's own fix for fragmentation is a setting, which the ranking has tried.
        library = "torch" if job.is_pytorch and job.cause == "shortage" else ""
        sentences.append(advice_for(library, "").get(job.cause, ""))
    if job.doubt in (NO_HISTORY, NO_WHOLE_STEP):
        sentences.append(RECORD_FIX)
    if _loss_share(job) >= LOSS_SHARE:
        sentences.append(LOSS_FIX)
    if not job.rules.caches:  # in a pool, one flat block would not save what its blocks strand
        sentences += [
            f"{row['line']} makes {row['blocks']:,} blocks of {size(row['total'] // row['blocks'])} on average: "
            f"one flat block would save {size(row['saved'])}."
            for row in job.waste.flat_savings()[:MOST_NAMED]
        ]
    return list(filter(None, sentences))


def notes(job: Diagnosis) -> list[str]:
    found = [*job.source.notes, *job.assumptions, *(job.pytorch_settings.notes if job.pytorch_settings else [])]
    if len(job.source.trace.failures) > 1:
        found.append(f"In all, {len(job.source.trace.failures):,} allocations failed.")
    if job.ranking and job.ranking.is_partial:
        found.append("The savings are those of the steps around the peak.")
    if _is_too_short(job):
        found.append(
            "The recording has no whole step, so it is too short to tell which change lets the job finish one."
        )
    if job.source.kinds and job.source.snapshot and job.source.snapshot.starts_mid_run:
        found.append("Blocks from before the history have no stack, so their kinds are told from their sizes.")
    return found


def basis(job: Diagnosis) -> str:
    """How far the figures can be trusted."""
    if job.doubt:
        return "The replay cannot be checked against this job."
    if job.replay_error is not None:
        return f"Replayed as it ran, the job's reserved peak is {job.replay_error:+z.2%} from the recorded one."
    profiled = [name for name in job.allocators if name in job.profile.allocators]
    if profiled:
        return job.profile.accuracy(min(profiled, key=job.profile.exact))  # the least exact of them
    return "Predicted from assumed rules; not checked on hardware."
