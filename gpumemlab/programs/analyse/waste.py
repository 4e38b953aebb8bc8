"""Where the memory goes that a trace holds beyond its request, and which blocks are to blame."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy

from ...model.replay import Replay
from ...model.rules import Rules
from ...model.sizes import MiB, round_up
from ...plots.answer import Row
from .usage import Array, Usage

# A flat block is worth proposing if it saves this much, and this share of what its blocks cost.
LEAST_SAVING_BYTES, LEAST_SAVING_SHARE = MiB, 0.05
MOST_LINES_TRIED = 100


@dataclass(frozen=True)
class Saving:
    """From making some blocks of one line as one."""

    where: str
    blocks: int
    smallest: int
    largest: int
    bytes: int


class Waste:
    """After one event. Each array has an entry for each live block."""

    def __init__(self, usage: Usage, played: Replay, event: int, rules: Mapping[str, Rules], malloc: Rules) -> None:
        """`rules` are by the names in the trace's `allocators`; `malloc` is what a caching pool draws on."""
        self.usage, self.malloc = usage, malloc
        live = usage.live_after(event)
        # A block that only waits for its stream counts as cache: a pool that runs short takes it back.
        self.live = live[(usage.sizes[live] > 0) & (usage.dropped[live] > event)]
        self.sizes = usage.sizes[self.live]
        self.held = numpy.asarray(played.held)[self.live]
        self.addresses = numpy.asarray(played.addresses)[self.live]
        self.total_bytes = played.used[event] if usage.trace else 0
        self.rounding, self.tails, self.gaps = numpy.zeros((3, len(self.live)))
        self.cache_bytes = 0

        segments = _segments_after(played, event)
        names = numpy.array([usage.trace.allocators[block] for block in self.live.tolist()], object)
        in_segments = numpy.zeros(len(self.live), bool)
        for name, own in rules.items():
            blocks = numpy.flatnonzero(names == name)
            rounded = numpy.minimum(round_up(self.sizes[blocks], own.granule_bytes), self.held[blocks])
            self.rounding[blocks] = rounded - self.sizes[blocks]
            self.tails[blocks] = self.held[blocks] - rounded
            if own.straddles:
                self._blame_neighbours(blocks, own, sorted(segments))
            else:
                in_segments[blocks] = True
        if any(own.straddles and own.caches for own in rules.values()):
            self.cache_bytes = self._beyond_blocks() - round(self.gaps.sum())  # the mapped pages that no block touches
        elif segments:
            on_malloc = all(own.draws_on_malloc for own in rules.values())
            self._blame_segments(numpy.flatnonzero(in_segments), segments, on_malloc)

    def _blame_segments(self, blocks: Array, segments: dict[int, int], on_malloc: bool) -> None:
        """What is empty in a segment is shared among the blocks that pin it, by their sizes."""
        starts, lengths = numpy.array(sorted(segments.items())).T
        costs = numpy.array([self.flat_cost(length) for length in lengths.tolist()]) if on_malloc else lengths
        home = (numpy.searchsorted(starts, self.addresses[blocks], "right") - 1).clip(0)
        filled = numpy.bincount(home, self.held[blocks], len(starts))
        share = self.held[blocks] / filled[home]
        self.tails[blocks] += (costs - lengths)[home] * share
        self.gaps[blocks] = (lengths - filled).clip(0)[home] * share
        # A small segment lies in one of malloc's pages, which goes back only if all in it are idle.
        in_a_page = on_malloc & (lengths <= self.malloc.shared_max)
        pages = starts // self.malloc.page_bytes
        idle_pages = numpy.setdiff1d(pages[in_a_page], pages[filled > 0])
        self.cache_bytes = int(costs[(filled == 0) & ~in_a_page].sum()) + len(idle_pages) * self.malloc.page_bytes

    def _blame_neighbours(self, blocks: Array, rules: Rules, page_starts: list[int]) -> None:
        """Where blocks cross pages, a block pins only the rest of its first and last page."""
        blocks = blocks[numpy.argsort(self.addresses[blocks])]
        starts, ends = self.addresses[blocks], self.addresses[blocks] + self.held[blocks]
        large_page = rules.medium_page_bytes or rules.page_bytes
        page = numpy.where(self.held[blocks] > rules.shared_max, large_page, rules.page_bytes)
        origins = numpy.array([0, *page_starts])
        origin = origins[numpy.searchsorted(origins, starts, "right") - 1]
        before, after = (starts - origin) % page, (origin - ends) % page
        between = starts[1:] - ends[:-1]
        share_a_page = between < after[:-1] + before[1:]
        after[:-1] = numpy.where(share_a_page, between // 2, after[:-1])
        before[1:] = numpy.where(share_a_page, between - between // 2, before[1:])
        self.gaps[blocks] = before + after

    def flat_cost(self, size: int) -> int:
        """Of one block from malloc. One that shares a page is charged only its own size."""
        return self.malloc.segment(size) if size > self.malloc.shared_max else size

    def _beyond_blocks(self) -> int:
        return self.total_bytes - int(self.sizes.sum()) - round(self.rounding.sum()) - round(self.tails.sum())

    @property
    def parts(self) -> dict[str, int]:
        """They add up to what is held."""
        beyond_blocks = self._beyond_blocks()
        cache = max(0, min(self.cache_bytes, beyond_blocks))
        return {
            "requested": int(self.sizes.sum()),
            "rounding": round(self.rounding.sum()),
            "page_tails": round(self.tails.sum()),
            "stranded_gaps": beyond_blocks - cache,
            "pool_cache": cache,
        }

    @property
    def wasted(self) -> Array:
        return self.rounding + self.tails + self.gaps

    def savings(self) -> list[Saving]:
        """Largest first. A line's commonest size stands for the line where it gives most of the saving."""
        found, wasted, lines = [], self.wasted, self.usage.line_of[self.live]
        wasted_by_line = numpy.bincount(lines, wasted)
        for line in numpy.argsort(-wasted_by_line)[:MOST_LINES_TRIED].tolist():
            where, own = self.usage.line_names[line], lines == line
            if where and wasted_by_line[line] >= LEAST_SAVING_BYTES:
                sizes, counts = numpy.unique(self.sizes[own], return_counts=True)
                alike = own & (self.sizes == sizes[counts.argmax()])
                of_all = self._saving(where, self.sizes[own], wasted[own])
                of_alike = self._saving(where, self.sizes[alike], wasted[alike])
                alike_give_most = of_alike and (not of_all or 2 * of_alike.bytes >= of_all.bytes)
                found.append(of_alike if alike_give_most else of_all)
        return sorted(filter(None, found), key=lambda saving: saving.bytes, reverse=True)

    def _saving(self, where: str, sizes: Array, wasted: Array) -> Saving | None:
        cost_now = int(sizes.sum()) + round(wasted.sum())
        saved = cost_now - max(self.flat_cost(int(sizes.sum())), self.malloc.page_bytes)
        if len(sizes) < 2 or saved < max(LEAST_SAVING_BYTES, LEAST_SAVING_SHARE * cost_now):
            return None
        return Saving(where, len(sizes), int(sizes.min()), int(sizes.max()), saved)

    def by_size(self, most: int) -> list[Row]:
        rows = self.usage.by_size(self.live, most, wasted_bytes=self.wasted)
        return [row for row in rows if row["wasted_bytes"]]

    def by_line(self) -> list[Row]:
        if not self.usage.has_lines:
            return []
        rows = self.usage.by_line(self.live, wasted_bytes=self.wasted, held_bytes=self.sizes, pinned_bytes=self.gaps)
        return [row for row in rows if row["wasted_bytes"]]


def _segments_after(played: Replay, event: int) -> dict[int, int]:
    """The length of each, by its address."""
    log = numpy.asarray(played.segments).reshape(-1, 3)
    _, addresses, lengths = log[log[:, 0] <= event].T
    addresses, latest = numpy.unique(addresses[::-1], return_index=True)
    lengths = lengths[::-1][latest]
    return dict(zip(addresses[lengths > 0].tolist(), lengths[lengths > 0].tolist(), strict=True))
