"""The tables that say what one GPU's memory is made of."""

from __future__ import annotations

from collections import Counter

from ...model.pytorch import PAGE
from ...plots.answer import Row, Table
from ...plots.text import counted, heading
from .diagnosis import Diagnosis

MOST_ROWS = 8
USUAL_MINIMUM = 1.08  # a pool usually needs less than this many times what is allocated, and a page
INFERENCE = "No backward pass was recorded: this is inference, with no gradients or optimizer state."


def usage_tables(job: Diagnosis) -> list[Table]:
    found = [Table(job.measured.rows, "The process at its peak", header=False)]
    if job.kinds:
        found += _kinds(job), _largest_parts(job)
    else:
        found.append(_lines(job.lines, "held_bytes", "Allocated at the peak"))
    wastes = job.least_bytes > USUAL_MINIMUM * job.requested_peak_bytes + PAGE
    if job.cause == "fragmentation" or (wastes and not job.kinds):
        waste = job.waste_after(job.failure[0].event - 1) if job.failure else job.waste
        parts = [{"part": heading(part), "size_bytes": amount} for part, amount in waste.parts.items() if amount]
        found.append(Table(parts, "Reserved at the failure" if job.failure else "Reserved at the peak", header=False))
        culprits = waste.by_line() or waste.by_size()
        found.append(_lines(culprits, "wasted_bytes", "Waste, by the blocks that cause it"))
    return [*found, _lines(job.never_freed, "held_bytes", "Not freed at the end")]


def _lines(rows: list[Row], amount: str, title: str) -> Table:
    shown = [
        {
            "where": row.get("where") or f"{row['size_bytes']:,} B each",
            "size_bytes": row[amount],
            "blocks": counted(row["blocks"], "block"),
        }
        for row in rows
    ]
    return Table(shown, title, header=False, most=MOST_ROWS)


def _kinds(job: Diagnosis) -> Table:
    rows = [
        {"kind": heading(kind), "size_bytes": amount, "share": amount / job.requested_peak_bytes}
        for kind, amount in Counter(job.kinds).most_common()
        if amount
    ]
    may_train = job.source.trains or job.died or job.doubt
    return Table(rows, "At the peak", header=False, note="" if may_train else INFERENCE)


def _largest_parts(job: Diagnosis) -> Table:
    groups = job.source.at_peak.groupby(["kind", "origin"], as_index=False)
    parts = groups.bytes.agg(size_bytes="sum", blocks="size", largest_bytes="max").nlargest(MOST_ROWS, "size_bytes")
    parts["kind"] = parts.kind.map(heading)
    parts["from"] = parts.pop("origin")  # as the last column
    return Table(parts.to_dict("records"), "The largest parts")
