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
from .sizes import round_up

__all__ = ["UNLIMITED", "DeviceMemory", "Pool", "build_pool"]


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
        # Every event needs these, and a pydantic model is slow to ask.
        step = self._granularity = rules.granule_bytes
        self._rounded = cache(rules.rounded) if rules.divisions else lambda size: (size + step - 1) // step * step
        self._limits = cache(rules.split_limits)
        self._shared_max = rules.shared_max

    @abstractmethod
    def take(self, size: int, lists: FreeLists) -> Span:
        """A block for a request of at least one byte, or OutOfMemory."""

    @abstractmethod
    def give(self, block: Span) -> object:
        """Take a block back."""

    def trim(self) -> None:
        """Give back what the cache can."""
        for small, large in self.lists.values():
            if self.rules.caches and not small.private:
                self._trim(small, self.rules.page_bytes)
                # A large segment can have any size, but an address range goes back in whole pages.
                self._trim(large, self.rules.large_page if self.rules.straddles else 0)

    def _trim(self, free_list: FreeList, page: int) -> None:
        """Give back what one free list of a cache can. No gap smaller than `page` can go."""
        raise NotImplementedError

    def restore(self, start: int, size: int, free_list: FreeList) -> Span:
        """Reserve a cache's recorded segment again, as one gap."""
        raise NotImplementedError

    @property
    def reserved_bytes(self) -> int:
        """What a limit on the pool is tested against."""
        return self.segments.total_bytes

    def free_lists(self, stream: int = 0, private_pool: int = 0) -> FreeLists:
        key = (stream, private_pool) if self.rules.caches else (0, 0)
        if key not in self.lists:
            by_age, private = self.rules.ties == "oldest", bool(private_pool)
            self.lists[key] = FreeLists(FreeList(by_age, private), FreeList(by_age, private))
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
        self._caches = rules.caches
        self._source_addresses: dict[int, int] = {}  # by segment
        self._next_start = memory.place_range(rules.page_bytes)

    def take(self, size: int, lists: FreeLists) -> Span:
        size = self._rounded(size)
        if size <= self._shared_max:
            free_list, unsplit, too_large = lists.small, 0, UNLIMITED
        elif self._caches:
            free_list = lists.large
            unsplit, too_large = self._limits(size)
        else:  # it has its pages to itself
            return self._new_segment(self.rules.segment(size), lists.large)
        block = free_list.take(size, too_large) or self._grow(size, free_list)
        if block.size - size > unsplit:
            free_list.add(block.split(size))
        return block

    def give(self, block: Span) -> None:
        block = block.joined_with_gaps()
        if self._caches or block.before or block.after:
            block.free_list.add(block)
        else:
            self._release(block)

    def restore(self, start: int, size: int, free_list: FreeList) -> Span:
        gap = self._new_segment(size, free_list, start)
        self.give(gap)
        return gap

    def _grow(self, size: int, free_list: FreeList) -> Span:
        segment = self.rules.segment(size)
        try:
            return self._new_segment(segment, free_list)
        except OutOfMemory:
            if self._release_oversize(size, free_list):
                with suppress(OutOfMemory):
                    return self._new_segment(segment, free_list)
            if not free_list.private:  # nothing can be freed while a graph is being captured
                self.trim()
            return self._new_segment(segment, free_list)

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

    def _trim(self, free_list: FreeList, page: int) -> None:
        for gap in free_list.gaps(page):
            if gap.is_whole_segment:
                self._release(gap)

    def _new_segment(self, size: int, free_list: FreeList, recorded_start: int = 0) -> Span:
        address = self._source.allocate(size)
        start = recorded_start or address
        if self.rules.ties == "segment age" and not recorded_start:  # then the lowest gap is in the oldest segment
            start = self._next_start
            self._next_start += size
        self._source_addresses[start] = address
        self.segments.add(start, size)
        return Span(start, size, free_list)

    def _release(self, segment: Span) -> None:
        if segment.free:
            segment.free_list.remove(segment)
        self.segments.remove(segment.start)
        self._source.release(self._source_addresses.pop(segment.start))


class ExpandablePool(Pool):
    """PyTorch's pool with `expandable_segments:True`. Each free list has one address range, mapped as it is needed."""

    def __init__(self, rules: Rules, memory: DeviceMemory) -> None:
        super().__init__(rules, memory)
        self._holes: dict[FreeList, set[Span]] = {}  # the last of each range has no end

    def take(self, size: int, lists: FreeLists) -> Span:
        size = self._rounded(size)
        free_list = lists.small if size <= self._shared_max else lists.large
        block = free_list.take(size)
        if block is not None and block.after in self._holes[free_list]:
            block = self._best_with_growth(block, free_list)
        _, too_large = self._limits(size)
        if block is not None and block.size >= too_large:
            free_list.add(block)
            block = None
        block = block or self._grow(size, free_list)
        if block.size - size >= self._granularity:
            free_list.add(block.split(size))
        return block

    def give(self, block: Span) -> Span:
        gap = block.joined_with_gaps()
        gap.free_list.add(gap)
        return gap

    def restore(self, start: int, size: int, free_list: FreeList) -> Span:
        holes = self._holes.setdefault(free_list, {Span(start, UNLIMITED, free_list)})
        self.memory.map(size)
        return self._map(max(holes, key=lambda hole: hole.start), start, size)

    def _best_with_growth(self, gap: Span, free_list: FreeList) -> Span:
        """A gap counts together with the hole after it, so the next gap by size may be the better fit."""
        passed = []
        rival = free_list.take(gap.size)
        while rival and self._reach(rival) < self._reach(gap):
            passed.append(gap)
            gap, rival = rival, free_list.take(rival.size)
        for other in filter(None, [*passed, rival]):
            free_list.add(other)
        return gap

    def _reach(self, gap: Span) -> int:
        if gap.after and gap.after in self._holes[gap.free_list]:
            return gap.size + gap.after.size
        return gap.size

    def _grow(self, size: int, free_list: FreeList) -> Span:
        page = self.rules.page_for(size)
        if free_list not in self._holes:
            self._holes[free_list] = {Span(self.memory.place_range(page), UNLIMITED, free_list)}
        with suppress(OutOfMemory):
            return self._map_lowest(size, free_list, page)
        if not free_list.private:  # nothing can be freed while a graph is being captured
            self.trim()
        return self._map_lowest(size, free_list, page)

    def _map_lowest(self, size: int, free_list: FreeList, page: int) -> Span:
        """Map the pages that are missing from the lowest run of holes and gaps that is long enough."""
        holes = self._holes[free_list]
        for hole in sorted(holes, key=lambda hole: hole.start):
            run = [hole.before if hole.before and hole.before.free else hole]
            end = run[0].start + size
            after = run[0].after
            while after and after.start < end and (after.free or after in holes):
                run.append(after)
                after = after.after
            if run[-1].end >= end:
                break
        missing = {span: min(span.size, round_up(end - span.start, page)) for span in run if span in holes}
        self.memory.map(sum(missing.values()))
        for hole, length in missing.items():
            gap = self._map(hole, hole.start, length)
        free_list.remove(gap)
        return gap

    def _map(self, hole: Span, start: int, size: int) -> Span:
        """Turn a part of a hole into a gap, joined with its neighbours."""
        holes = self._holes[hole.free_list]
        holes.remove(hole)
        self.segments.map(start, size)
        return self.give(hole.cut_out(start, size, leftover=holes.add))

    def _trim(self, free_list: FreeList, page: int) -> None:
        """Turn each gap's whole pages into a hole."""
        for gap in free_list.gaps(page):
            holes = self._holes[free_list]
            on_a_boundary = next(iter(holes)).start
            start = gap.start + (on_a_boundary - gap.start) % page
            size = (gap.end - start) // page * page
            if size <= 0:
                continue
            free_list.remove(gap)
            hole = gap.cut_out(start, size, leftover=free_list.add)
            self.memory.map(-size)
            self.segments.unmap(start, size)
            if hole.after and hole.after in holes:
                holes.remove(hole.after)
                hole.join(hole.after)
            if hole.before and hole.before in holes:
                hole = hole.before.join(hole)
            holes.add(hole)


class RangePool(Pool):
    """cudaMallocAsync. It has one address range, in which a page is mapped while a block touches it.

    Gaps that are mapped throughout are tried before those that would need a page.
    """

    def __init__(self, rules: Rules, memory: DeviceMemory) -> None:
        super().__init__(rules, memory)
        self._page = rules.page_bytes
        self._page_cost = rules.page_bytes * (100 + rules.allowance_percent) // 100
        self._mapped_gaps, self._other_gaps = self.free_lists()
        self._other_gaps.add(Span(memory.place_range(self._page), UNLIMITED, self._other_gaps))

    def take(self, size: int, lists: FreeLists) -> Span:
        size = self._rounded(size)
        block = self._mapped_gaps.take(size) or self._other_gaps.take(size)
        assert block, "the range has no end"
        unmapped = 0
        if block.free_list is self._other_gaps:
            unmapped = self._whole_pages(block.start + size, block.end)
            try:
                self._map(self._whole_pages(block.start, block.end) - unmapped)
            except OutOfMemory:
                self._other_gaps.add(block)
                raise
        if block.size > size:
            self._add(block.split(size), unmapped)
        return block

    def give(self, block: Span) -> None:
        start, end = block.start, block.end
        block = block.joined_with_gaps()
        unmapped = self._whole_pages(block.start, block.end)
        if unmapped:
            self._map(self._whole_pages(block.start, start) + self._whole_pages(end, block.end) - unmapped)
        self._add(block, unmapped)

    def _map(self, pages: int) -> None:
        self.memory.map(pages * self._page_cost)
        self.segments.total_bytes += pages * self._page  # it lists no segments

    def _add(self, gap: Span, unmapped_pages: int) -> None:
        gap.free_list = self._other_gaps if unmapped_pages else self._mapped_gaps
        gap.free_list.add(gap)

    def _whole_pages(self, start: int, end: int) -> int:
        if end - start < self._page:
            return 0
        return (end - round_up(start, self._page)) // self._page


def build_pool(allocators: Mapping[str, Rules], name: str, memory: DeviceMemory, malloc: Pool | None = None) -> Pool:
    """An allocator on a GPU's memory. One that draws on malloc is stacked on `malloc`, or on a malloc of its own."""
    rules = allocators[name]
    if rules.draws_on_malloc:
        return SegmentPool(rules, memory, malloc or SegmentPool(malloc_rules(allocators, name), memory))
    return {"pages": SegmentPool, "range": RangePool, "expandable": ExpandablePool}[rules.kind](rules, memory)
