"""The allocators. Each class follows the figures of a `Rules`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from .errors import OutOfMemory
from .memory import UNLIMITED, DeviceMemory, FreeList, Segments, Span
from .rules import Rules, malloc_rules
from .sizes import ceil_div, round_up


class FreeLists(NamedTuple):
    """What one stream may take from, in one private pool or outside them all."""

    small: FreeList
    large: FreeList


class Pool(ABC):
    def __init__(self, rules: Rules, memory: DeviceMemory) -> None:
        self.rules = rules
        self.memory = memory
        self.segments = Segments()
        self.lists: dict[tuple[int, int], FreeLists] = {}  # by stream and private pool
        self._blocks: dict[int, Span] = {}

    @abstractmethod
    def take(self, size: int, lists: FreeLists) -> Span:
        """A block for a request of at least one byte, or OutOfMemory."""

    @abstractmethod
    def give(self, block: Span) -> object:
        """Take a block back."""

    def trim(self) -> None:  # noqa: B027
        """Give back what is cached, if the allocator has a cache."""

    def free_lists(self, stream: int = 0, private_pool: int = 0) -> FreeLists:
        rules = self.rules
        key = (stream, private_pool) if rules.caches else (0, 0)
        if key not in self.lists:
            by_age = rules.ties == "oldest"
            private = bool(private_pool)
            small = FreeList(rules.page_bytes, by_age, private)
            self.lists[key] = FreeLists(small, FreeList(rules.large_page, by_age, private))
        return self.lists[key]

    def allocate(self, size: int, stream: int = 0) -> int:
        """`take`, for callers who know a block by its address."""
        block = self.take(size, self.free_lists(stream))
        self._blocks[block.start] = block
        return block.start

    def free(self, address: int) -> None:
        self.give(self._blocks.pop(address))

    release = free  # as a source of segments, like `DeviceMemory`


class SegmentPool(Pool):
    """Takes segments and splits them into blocks.

    cudaMalloc takes them from the GPU, and gives an empty one back at once. The pools of PyTorch and CuPy take them
    from `malloc`, and keep them until memory runs out.
    """

    def __init__(self, rules: Rules, memory: DeviceMemory, malloc: Pool | None = None) -> None:
        super().__init__(rules, memory)
        self._source = malloc or memory
        self._source_addresses: dict[int, int] = {}  # by segment
        self._caches = rules.caches
        self._shared_max = rules.shared_max
        self._split_limits = cache(rules.split_limits)

    def take(self, size: int, lists: FreeLists) -> Span:
        size = self.rules.rounded(size)
        free_list = lists.small if size <= self._shared_max else lists.large
        unsplit, too_large = self._split_limits(size)
        block = free_list.take(size, too_large)
        if block and block.after in free_list.holes:
            block = free_list.best_with_growth(block, too_large)
        block = block or self._grow(size, free_list)
        if block.size - size > unsplit:
            free_list.add(block.split(size))
        return block

    def give(self, block: Span) -> Span:
        gap = block.joined_with_gaps()
        if not self._caches and gap.is_whole_segment:
            self._release(gap)
        else:
            gap.free_list.add(gap)
        return gap

    def trim(self) -> None:
        for lists in self.lists.values():
            for free_list in lists:
                if not free_list.private:
                    self._trim(free_list)

    def restore(self, start: int, size: int, free_list: FreeList) -> Span:
        """Reserve a cache's recorded segment again, as one gap."""
        return self.give(self._new_segment(size, free_list, start))

    def _grow(self, size: int, free_list: FreeList) -> Span:
        """Reserve memory for a block. A full GPU makes the pool give back more and more of its cache."""
        try:
            return self._reserve(size, free_list)
        except OutOfMemory:
            if self._release_oversize(size, free_list):
                with suppress(OutOfMemory):
                    return self._reserve(size, free_list)
            if not free_list.private:  # nothing can be freed while a graph is being captured
                self.trim()
            return self._reserve(size, free_list)

    def _reserve(self, size: int, free_list: FreeList) -> Span:
        return self._new_segment(self.rules.segment(size), free_list)

    def _release_oversize(self, size: int, free_list: FreeList) -> bool:
        """Release one unsplit segment that is large enough, or else several. Says whether that came to enough."""
        max_split = self.rules.max_split_bytes or UNLIMITED
        missing = max(size, max_split)
        whole = [gap for gap in free_list.gaps(max_split) if gap.is_whole_segment]
        smallest_enough = [gap for gap in whole if gap.size >= missing][:1]
        for gap in smallest_enough or reversed(whole):
            self._release(gap)
            missing -= gap.size
            if missing <= 0:
                return True
        return False

    def _trim(self, free_list: FreeList) -> None:
        for gap in free_list.gaps(self._shared_max):  # no segment is smaller
            if gap.is_whole_segment:
                self._release(gap)

    def _new_segment(self, size: int, free_list: FreeList, recorded_start: int = 0) -> Span:
        start = address = self._source.allocate(size)
        if recorded_start:
            start = recorded_start
        elif self.rules.ties == "segment age":  # then the lowest gap is in the oldest segment
            start = self.memory.place_above(self.rules.page_bytes, size)
        self._source_addresses[start] = address
        self.segments.add(start, size)
        return Span(start, size, free_list)

    def _release(self, segment: Span) -> None:
        segment.unlist()
        self.segments.remove(segment.start)
        self._source.release(self._source_addresses.pop(segment.start))


class ExpandablePool(SegmentPool):
    """PyTorch's pool with `expandable_segments:True`.

    Each free list has one address range, mapped as it is needed. Its segments are the runs of mapped pages.
    """

    def restore(self, start: int, size: int, free_list: FreeList) -> Span:
        holes = free_list.holes
        if not holes:
            holes.add(Span(start, UNLIMITED, free_list))
        self.memory.map(size)
        return self._map(max(holes, key=lambda hole: hole.start), start, size)

    def _reserve(self, size: int, free_list: FreeList) -> Span:
        """Map the pages that are missing from the lowest run of holes and gaps that is long enough."""
        holes = free_list.holes
        page = free_list.page
        if not holes:
            holes.add(Span(self.memory.place_above(page), UNLIMITED, free_list))
        for hole in sorted(holes, key=lambda hole: hole.start):
            gap = hole.before if hole.before and hole.before.entry else hole
            run = [gap]
            end = gap.start + size
            after = gap.after
            while after and after.start < end and (after.entry or after in holes):
                run.append(after)
                after = after.after
            if run[-1].end >= end:
                break
        missing = {span: min(span.size, round_up(end - span.start, page)) for span in run if span in holes}
        self.memory.map(sum(missing.values()))
        for hole, length in missing.items():
            gap = self._map(hole, hole.start, length)
        return gap.unlist()

    def _map(self, hole: Span, start: int, size: int) -> Span:
        """Turn a part of a hole into a gap, joined with its neighbours."""
        holes = hole.free_list.holes
        holes.remove(hole)
        self.segments.map(start, size)
        return self.give(hole.cut_out(start, size, leftover=holes.add))

    def _trim(self, free_list: FreeList) -> None:
        """Turn each gap's whole pages into a hole."""
        holes = free_list.holes
        page = free_list.page
        for gap in free_list.gaps(page):
            on_a_boundary = next(iter(holes)).start
            start = gap.start + (on_a_boundary - gap.start) % page
            size = (gap.end - start) // page * page
            if not size:  # it lies across a boundary, and covers no page
                continue
            hole = gap.unlist().cut_out(start, size, leftover=free_list.add)
            self.memory.map(-size)
            self.segments.unmap(start, size)
            if hole.after in holes:
                holes.remove(hole.after)
                hole.join(hole.after)
            if hole.before in holes:
                hole = hole.before.join(hole)
            holes.add(hole)


class RangePool(Pool):
    """cudaMallocAsync. It has one address range and no segments: a page is mapped while a block touches it.

    Gaps that are mapped throughout are tried before those that would need a page.
    """

    def __init__(self, rules: Rules, memory: DeviceMemory) -> None:
        super().__init__(rules, memory)
        self._page = rules.page_bytes
        self._page_cost = rules.page_bytes * (100 + rules.allowance_percent) // 100
        self._mapped_gaps, self._other_gaps = self.free_lists()
        self._other_gaps.add(Span(memory.place_above(self._page), UNLIMITED, self._other_gaps))

    def take(self, size: int, lists: FreeLists) -> Span:
        size = self.rules.rounded(size)
        block = self._mapped_gaps.take(size) or self._other_gaps.take(size)
        assert block, "the range has no end"
        unmapped = 0
        if block.free_list is self._other_gaps:
            unmapped = self._whole_pages(block.start + size, block.end)
            try:
                self.memory.map((self._whole_pages(block.start, block.end) - unmapped) * self._page_cost)
            except OutOfMemory:
                self._other_gaps.add(block)
                raise
        if block.size > size:
            self._add(block.split(size), unmapped)
        return block

    def give(self, block: Span) -> None:
        start = block.start
        end = block.end
        gap = block.joined_with_gaps()
        unmapped = self._whole_pages(gap.start, gap.end)
        if unmapped:
            unmapped_before = self._whole_pages(gap.start, start) + self._whole_pages(end, gap.end)
            self.memory.map((unmapped_before - unmapped) * self._page_cost)
        self._add(gap, unmapped)

    def _add(self, gap: Span, unmapped_pages: int) -> None:
        gap.free_list = self._other_gaps if unmapped_pages else self._mapped_gaps
        gap.free_list.add(gap)

    def _whole_pages(self, start: int, end: int) -> int:
        return max(0, end // self._page - ceil_div(start, self._page))


def build_pool(allocators: Mapping[str, Rules], name: str, memory: DeviceMemory, malloc: Pool | None = None) -> Pool:
    """An allocator on a GPU's memory. One that draws on malloc is stacked on `malloc`, or on a malloc of its own."""
    rules = allocators[name]
    if rules.draws_on_malloc:
        return SegmentPool(rules, memory, malloc or SegmentPool(malloc_rules(allocators, name), memory))
    return {"pages": SegmentPool, "range": RangePool, "expandable": ExpandablePool}[rules.kind](rules, memory)
