"""The page map of a fragmentation result or of a trace, with what is known of its blocks."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy

from ..device.allocators import ALLOCATORS, allocator_name
from ..experiments.common.result import Result
from ..model.errors import InputError
from ..model.pytorch import with_pytorch
from ..model.sizes import format_size
from ..plots.answer import Row
from ..plots.page_map import WHOLE_SEGMENT, Array, PageMap, Spans
from ..plots.pages import measured_maps
from ..programs.analyse.answer import Cost
from ..programs.analyse.costing import cost


@dataclass
class PageSource:
    pages: PageMap
    allocator: str
    subject: str  # a pattern's name, or "the trace"
    origin: str  # whether it was measured, and on what
    first_event: int  # the one to show first
    ids: Sequence[Hashable] = ()
    where: Sequence[str] = ()
    lines_after: Callable[[int], list[Row]] = lambda event: []
    notes: list[str] = field(default_factory=list)


def of_result(result: Result, allocator: str | None) -> list[PageSource]:
    """One for each allocator and pattern. An allocator that was not measured leaves the choice of those that were."""
    outcome = result.tables["outcome"]
    if allocator:
        chosen = outcome[outcome.allocator == allocator_name(allocator)]
        outcome = chosen if len(chosen) else outcome
    maps = measured_maps(result.tables["blocks"], outcome)
    origin = f"{result.record.origin}: {result.record.provenance.gpu}"
    sources = []
    for row in outcome.to_dict("records"):
        pages = maps[row["allocator"], row["pattern"]]
        source = PageSource(pages, row["allocator"], row["pattern"], origin, first_event=pages.events - 1)
        if row["caches"] and "taken_bytes" not in result.tables["blocks"]:
            source.notes.append(
                "This result does not record the pool's segments, so some cached pages may be stranded."
            )
        sources.append(source)
    return sources


def of_trace(trace: Any, allocator: str | None, device: object) -> PageSource:
    """`trace` is a Cost, or anything that `cost` takes."""
    as_it_is = isinstance(trace, Cost) and allocator is None and device is None
    priced = trace if as_it_is else cost(trace, allocator, device)
    if not any(priced.trace.sizes):
        raise InputError("the trace allocates nothing, so it has no pages to show")
    return PageSource(
        _page_map(priced),
        ", ".join(priced.allocators),
        "the trace",
        f"{priced.origin}: {priced.gpu}",
        first_event=len(priced.trace) - 1 if priced.trace.died else _most_telling_event(priced),
        ids=priced.trace.ids,
        where=priced.trace.where if priced.source.usage.has_lines else (),
        lines_after=partial(_lines_after, priced),
        notes=_notes(priced),
    )


def _most_telling_event(priced: Cost) -> int:
    """The last, unless all has been freed by then or a pool's peak says more."""
    last = len(priced.trace) - 1
    return last if priced.requested[last] and not priced.source.snapshot else priced.peak_event


def _notes(priced: Cost) -> list[str]:
    notes = list(priced.card.notes)
    if any(priced.trace.pools):
        notes.append("The cache of a private pool, such as a CUDA graph's, goes back only when that pool is deleted.")
    if priced.trace.died:
        refusal = f"After the last event, a request of {format_size(priced.trace.refused[-1].size)} was refused"
        notes.append(f"{refusal}, even with the cache given back." if priced.rules.caches else f"{refusal}.")
    elif priced.first_refused:
        notes.append(f"Event {priced.first_refused['event']:,} does not fit: from there on, the card is drawn larger.")
    return notes


def _lines_after(priced: Cost, event: int) -> list[Row]:
    if not priced.source.usage.has_lines:
        return []
    return [
        {
            "pinned by line": row["where"],
            "blocks": row["blocks"],
            "stranded_bytes": row["wasted_bytes"],
            "in_gaps_bytes": row["pinned_bytes"],
        }
        for row in priced.waste_after(event).by_line()
    ]


def _page_map(priced: Cost) -> PageMap:
    usage, events = priced.source.usage, len(priced.trace)
    blocks = Spans(numpy.asarray(priced.played.addresses), usage.sizes.copy(), usage.born, usage.died)
    segments = _logged_segments(numpy.asarray(priced.played.segments), events)
    units = numpy.full(len(usage.sizes), WHOLE_SEGMENT)
    every_rules = with_pytorch(priced.card.allocators, priced.settings)
    page_sizes = []
    for name in priced.allocators:
        rules, own = every_rules[name], _blocks_of(priced, name)
        if name != priced.unnamed and name in ALLOCATORS and ALLOCATORS[name].host:
            blocks.sizes[own] = 0  # they take nothing from the GPU
            continue
        page_sizes.append(rules.page_bytes)
        if rules.straddles:
            large_page = rules.medium_page_bytes or rules.page_bytes
            units[own] = numpy.where(blocks.sizes[own] > rules.shared_max, large_page, rules.page_bytes)
        if rules.straddles and not rules.caches:  # it has no segments: a page is held while a block touches it
            segments += blocks[own & (blocks.sizes > 0)].rounded_out(rules.page_bytes)
    malloc = every_rules["malloc"]
    shares_a_page = segments.sizes <= malloc.shared_max
    if any(every_rules[name].draws_on_malloc for name in priced.allocators):  # which holds whole pages for them
        large_unit = malloc.large_granule_bytes or malloc.page_bytes
        segments = segments.rounded_out(numpy.where(shares_a_page, malloc.page_bytes, large_unit))
    return PageMap(blocks, segments, units, min(page_sizes, default=malloc.page_bytes), events)


def _blocks_of(priced: Cost, allocator: str) -> Array:
    """For each block, whether it is that allocator's."""
    if len(priced.allocators) == 1:
        return numpy.ones(len(priced.trace.sizes), bool)
    return numpy.array([(name or priced.unnamed) == allocator for name in priced.trace.allocators])


def _logged_segments(log: Array, events: int) -> Spans:
    """From a replay's log, in which a segment lasts until the next entry for its address."""
    entries = log.reshape(-1, 3)
    born, starts, sizes = entries[numpy.argsort(entries[:, 1], kind="stable")].T
    segments = Spans(starts, sizes, born, died=numpy.full(len(born), events))
    followed = numpy.flatnonzero(starts[:-1] == starts[1:])
    segments.died[followed] = born[followed + 1]
    return segments[(sizes > 0) & (born < segments.died)]
