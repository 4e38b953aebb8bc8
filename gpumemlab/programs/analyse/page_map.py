"""`page_map`: a recording, or a result of the fragmentation experiment, page by page."""

from __future__ import annotations

from typing import Any

from ...experiments.result import Result
from ...model.errors import InputError
from ...model.sizes import format_size
from ...plots.answer import Row
from ...plots.pages import PageMap
from ...widgets.page_map import PageSource, show_pages, sources_of
from .answer import Analysis, cost


def page_map(source: Any, allocator: str | None = None, device: object = None, static: bool | None = None) -> Any:
    """Show the pages over time, and the blocks and source lines that keep them reserved.

    `source` is a fragmentation result, a `cost` result, or anything that `cost` takes: a path, a snapshot, a
    recording, a Trace such as `gpu.trace`, a DataFrame or a list.
    """
    if isinstance(source, Result):
        return show_pages(sources_of(source, allocator), static) if source.tables else source.show("page-map")
    if allocator or device or not isinstance(source, Analysis):
        source = cost(source, allocator, device)
    return show_pages([source_of(source)], static)


def source_of(job: Analysis) -> PageSource:
    if not job.layout.blocks.sizes.any():
        raise InputError(f"{job.name} allocates nothing, so it has no pages to show")

    def lines_after(event: int) -> list[Row]:
        return [
            {
                "line": row["where"],
                "blocks": row["blocks"],
                "stranded_bytes": row["wasted_bytes"],
                "in_gaps_bytes": row["pinned_bytes"],
            }
            for row in job.waste_after(event).by_line()
        ]

    notes = list(job.assumptions)
    last = len(job.trace) - 1
    first_event = last if job.requested[last] and not job.snapshot else job.peak_event
    if job.failure:
        failed = job.failure[0]
        first_event = max(failed.event - 1, 0)  # the last before it: what is freed later could not have served it
        notes.append(f"After event {failed.event:,}, an allocation of {format_size(failed.size)} is out of memory.")
    if job.misfit:
        notes.append("From there on, the map is that of a larger GPU.")
    if any(job.trace.streams) or any(job.trace.pools):
        notes.append("A gap or a cached page serves only its own stream, or its own private pool (a CUDA graph's).")
    labels = {"block": list(map(str, job.trace.ids))}
    if job.source.has_lines:
        labels["line"] = job.trace.where
    page_bytes = min(rules.page_bytes for rules in job.played.rules.values())
    return PageSource(
        PageMap(job.layout, page_bytes, len(job.trace), job.peak_bytes),
        ", ".join(job.allocators),
        job.name,
        f"{job.origin}: {job.gpu}",
        first_event,
        notes,
        labels,
        lines_after,
    )
