"""What every allocator is built from: the GPU's memory, segments of it, and the blocks and gaps in those."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Mapping, Sized
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count

from .errors import OutOfMemory
from .sizes import MiB, round_up

UNLIMITED = 1 << 61

# The driver reserves addresses downwards, 32 MiB at a time, and first tries the unused ends of the newest reservations.
ALIGNMENT = 2 * MiB
RESERVATION = 32 * MiB
ENDS_TRIED = 32
RANGE_BYTES = 1 << 44

_entry_numbers = count(1)


class DeviceMemory:
    """A GPU's physical memory, in regions that no segment spans. Pages are remapped, so a region never fragments."""

    def __init__(self, regions: list[int], placed: Mapping[int, list[int]] | None = None) -> None:
        """`placed` has addresses that the driver really gave, by size; they are handed out first."""
        self.free = list(regions)
        self.used = 0
        self.smallest_failed = UNLIMITED  # the smallest GPU on which one of the failed requests would have succeeded
        self._segments: dict[int, tuple[int, int]] = {}  # the size and region of each, by address
        self._placed = {size: deque(addresses) for size, addresses in (placed or {}).items()}
        self._highest = 1 << 60
        self._lowest = min(map(min, self._placed.values()), default=self._highest) // RESERVATION * RESERVATION
        self._unused_ends: deque[tuple[int, int]] = deque(maxlen=ENDS_TRIED)  # the start and size of each

    def allocate(self, size: int) -> int:
        """The address of a new segment."""
        region = self.take(size)
        address = self._place(size)
        self._segments[address] = size, region
        return address

    def release(self, address: int) -> None:
        self.give(*self._segments.pop(address))

    def take(self, size: int, count: int = 1) -> int:
        """Charge equal segments, each to the first region that has enough free. Returns the last region used."""
        for region, free in enumerate(self.free):
            here = min(count, free // size)
            self.give(-here * size, region)
            count -= here
            if not count:
                return region
        raise self._failure(size)

    def give(self, size: int, region: int) -> None:
        self.free[region] += size
        self.used -= size

    def map(self, size: int) -> None:
        """Charge loose pages, which can come from several regions. A negative size gives pages back to the first."""
        if size > sum(self.free):
            raise self._failure(size)
        self.take(1, count=size)  # no region is too small for a byte

    def stretch(self, size: int) -> None:
        """Grow by as little as lets a segment in."""
        self.free[0] = max(self.free[0], size)

    def _place(self, size: int) -> int:
        """Where the driver would put a segment, which matters to the pools that break ties by address."""
        if self._placed.get(size):
            return self._placed[size].popleft()
        size = round_up(size, ALIGNMENT)
        for index, (start, unused) in enumerate(self._unused_ends):
            if size <= unused:
                self._unused_ends[index] = start + size, unused - size
                if size == unused:
                    del self._unused_ends[index]
                return start
        unused = -size % RESERVATION
        self._lowest -= size + unused
        if unused:
            self._unused_ends.appendleft((self._lowest + size, unused))
        return self._lowest

    def place_above(self, page: int, size: int = RANGE_BYTES) -> int:
        """The start of new addresses, on a page boundary. They lie above all others, and touch none of them."""
        start = round_up(self._highest + 1, page)
        self._highest = start + size
        return start

    def _failure(self, size: int) -> OutOfMemory:
        self.smallest_failed = min(self.smallest_failed, self.used + size)
        return OutOfMemory(size)


class Segments:
    """The segments that are reserved, and a log of all that ever were."""

    def __init__(self, events: Sized = ()) -> None:
        """`events` has an item for each event so far, and so tells the time."""
        self.log: list[list[int]] = []  # the start and size of each, and the events at which it came and went
        self.reserved: dict[int, list[int]] = {}  # rows of the log, by start
        self.total_bytes = 0
        self._events = events

    def add(self, start: int, size: int) -> None:
        row = self.reserved[start] = [start, size, len(self._events), UNLIMITED]
        self.log.append(row)
        self.total_bytes += size

    def remove(self, start: int) -> int:
        """Returns its size."""
        _, size, _, _ = row = self.reserved.pop(start)
        row[-1] = len(self._events)
        self.total_bytes -= size
        return size

    def map(self, start: int, size: int) -> None:
        """Add pages, which make one segment with those that they touch."""
        if start + size in self.reserved:
            size += self.remove(start + size)
        below = self.around(start - 1)
        if below is not None:
            start = below
            size = self.remove(below) + size
        self.add(start, size)

    def unmap(self, start: int, size: int) -> None:
        """Remove pages, which may cut their segment in two."""
        first = self.around(start)
        if first is None:  # a history may leave out the entry that made it
            return
        end = first + self.remove(first)
        if first < start:
            self.add(first, start - first)
        if start + size < end:
            self.add(start + size, end - start - size)

    def around(self, address: int) -> int | None:
        """The start of the segment in which an address lies."""
        if address in self.reserved:  # the usual case, and there may be thousands
            return address
        return next((start for start, size, _, _ in self.reserved.values() if start <= address < start + size), None)


@dataclass(slots=True, eq=False)
class Span:
    """An allocated block, a free gap or a hole of unmapped addresses, linked to its neighbours in the segment."""

    start: int
    size: int
    free_list: FreeList
    before: Span | None = None
    after: Span | None = None
    entry: int = 0  # for a gap, the number of its entry in the free list; 0 for any other span

    @property
    def end(self) -> int:
        return self.start + self.size

    @property
    def is_whole_segment(self) -> bool:
        return not (self.before or self.after)

    def split(self, size: int) -> Span:
        """Keep the first `size` bytes, and return the rest."""
        after = self.after
        rest = self.after = Span(self.start + size, self.size - size, self.free_list, self, after)
        if after:
            after.before = rest
        self.size = size
        return rest

    def cut_out(self, start: int, size: int, leftover: Callable[[Span], object]) -> Span:
        """The part at `start`. What lies on either side of it goes to `leftover`."""
        part = self
        if self.start < start:
            part = self.split(start - self.start)
            leftover(self)
        if size < part.size:
            leftover(part.split(size))
        return part

    def join(self, after: Span) -> Span:
        """Grow over the next span, which leaves its free list if it is in one."""
        after.entry = 0
        self.size += after.size
        self.after = after.after
        if self.after:
            self.after.before = self
        return self

    def joined_with_gaps(self) -> Span:
        """One span for this and the gap on either side, which must then be listed again or released."""
        before = self.before
        after = self.after
        if after and after.entry:
            self.join(after)
        if before and before.entry:
            return before.join(self)
        return self

    def unlist(self) -> Span:
        """Take a gap out of its free list."""
        self.entry = 0
        return self


class FreeList:
    """The gaps that one class of requests may take, searched by best fit."""

    def __init__(self, page: int, by_age: bool, private: bool) -> None:
        self.page = page
        self.private = private  # a CUDA graph's pool, which gives nothing back while it exists
        self.holes: set[Span] = set()  # what is not mapped of an expandable range; the last hole has no end
        self._by_age = by_age
        # For each size, a heap of entries: a rank, a number and a gap. An entry counts while the gap has its number.
        # Those that no longer count stay until a search meets them, which is cheaper than looking for them.
        self._entries: dict[int, list[tuple[int, int, Span]]] = {}
        self._sizes: list[int] = []  # in order

    def add(self, gap: Span) -> None:
        gap.entry = number = next(_entry_numbers)
        entry = number if self._by_age else gap.start, number, gap
        if gap.size in self._entries:
            heappush(self._entries[gap.size], entry)
        else:
            self._entries[gap.size] = [entry]
            insort(self._sizes, gap.size)

    def take(self, minimum: int, below: int = UNLIMITED * 2) -> Span | None:
        """Remove and return the smallest gap of at least `minimum` bytes, if it is smaller than `below`."""
        sizes = self._sizes
        index = bisect_left(sizes, minimum)
        while index < len(sizes) and (size := sizes[index]) < below:
            entries = self._entries[size]
            _, number, gap = heappop(entries)
            if not entries:
                del self._entries[size], sizes[index]
            if gap.entry == number:
                gap.entry = 0
                return gap
        return None

    def best_with_growth(self, gap: Span, below: int) -> Span | None:
        """The gap that `take` gave, or a larger one that is the better fit as each counts with the hole after it."""
        passed = []
        while (rival := self.take(gap.size)) and self._reach(rival) < self._reach(gap):
            passed.append(gap)
            gap = rival
        for other in filter(None, [*passed, rival]):
            self.add(other)
        if gap.size < below:
            return gap
        self.add(gap)
        return None

    def _reach(self, gap: Span) -> int:
        if gap.after in self.holes:
            return gap.size + gap.after.size
        return gap.size

    def gaps(self, minimum: int) -> list[Span]:
        """Every gap of at least `minimum` bytes, smallest first."""
        found = list(iter(lambda: self.take(minimum), None))
        for gap in found:
            self.add(gap)
        return found
