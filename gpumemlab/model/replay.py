"""A trace played through an allocator's rules."""

from __future__ import annotations

from array import array
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from operator import itemgetter
from typing import Any

from .errors import InputError, OutOfMemory
from .memory import UNLIMITED, DeviceMemory, Segments, Span
from .pool import FreeLists, Pool, SegmentPool, build_pool
from .reading import paused_collector
from .rules import Rules
from .trace import FailedAllocation, Trace, integers

HOST_ALLOCATOR = "pinned"
FIRST_STRIDE = 0.02
PRECISION = 0.002  # of the minimum memory


class Replay:
    """What an allocator did with a trace."""

    def __init__(self, blocks: int = 0) -> None:
        self.used = integers()  # for each event: the drop in free memory
        self.addresses = array("q", [0]) * blocks  # for each block
        self.block_bytes = self.addresses[:]  # for each block: what no other block can have
        self.segments = Segments(self.used)
        self.failure: FailedAllocation | None = None  # the first request that did not fit
        self.rules: dict[str, Rules] = {}  # of the GPU's allocators, by their names in the trace
        self.malloc: Rules | None = None  # where a pool draws on it
        self.peak_between_events = 0  # with a request that failed in the recording

    @property
    def peak_bytes(self) -> int:
        return max(max(self.used, default=0), self.peak_between_events)


@dataclass
class FirstSegment:
    """A segment that a pool had before a trace began. Its blocks are the trace's first ones, in address order."""

    address: int
    size: int
    small: bool  # it serves the requests that share pages
    stream: int = 0
    pool: int = 0
    blocks: list[tuple[int, int]] = field(default_factory=list)  # the address and size of each


def replay(
    trace: Trace,
    allocators: Mapping[str, Rules],
    name: str,
    regions: list[int] | None = None,
    first_segments: Sequence[FirstSegment] = (),
) -> Replay:
    """`name` is the allocator of the blocks that name none.

    After a failed allocation the GPU grows by what is missing, so the peak says about how much the trace needs.
    `first_segments` must fit in the regions.
    """
    player = _Player(trace, allocators, name, regions or [UNLIMITED], stretches=True)
    player.restore(first_segments)
    player.play()
    return player.played


def runs_in(capacity: int, trace: Trace, allocators: Mapping[str, Rules], name: str) -> bool:
    return _Player(trace, allocators, name, [capacity]).play()


def minimum_memory(trace: Trace, allocators: Mapping[str, Rules], name: str) -> int:
    """An amount of memory in which the trace runs, within 0.2% of one in which it does not.

    A cache takes what it can get, and gives it back when the GPU is full. So its peak on an empty GPU can be
    many times this, and only replays on smaller GPUs tell.
    """
    unlimited = replay(trace, allocators, name)
    runs = unlimited.peak_bytes
    if not any(rules.caches for rules in unlimited.rules.values()):
        return runs
    # Blocks on the host cost nothing, and a full GPU can take back one that only waits for its stream.
    blocks = zip(trace.sizes, trace.allocators, strict=True)
    sizes = [size if allocator in unlimited.rules else 0 for size, allocator in blocks]
    for block in trace.free_requested:
        sizes[block] = 0
    fails = trace.peak_with(sizes) - 1
    stride = max(1, int(fails * FIRST_STRIDE))  # the answer is usually far nearer to `fails` than to `runs`
    # This is not `search.largest`, as each replay also settles every capacity that would have treated it alike.
    while runs - fails > max(1, runs * PRECISION):
        player = _Player(trace, allocators, name, [min(fails + stride, (runs + fails) // 2)])
        if player.play():
            runs = player.played.peak_bytes
        else:
            fails = player.memory.smallest_failed - 1
            stride *= 3
    return runs


class _Player:
    """One replay. Unless its GPU stretches, it stops at the first failed allocation."""

    def __init__(
        self,
        trace: Trace,
        allocators: Mapping[str, Rules],
        name: str,
        regions: list[int],
        stretches: bool = False,
    ) -> None:
        if sum(trace.sizes) >= UNLIMITED // 4:
            raise InputError("the sizes in the trace add up to over the limit of 512 PiB")
        self.trace = trace
        self.allocators = allocators
        self.name = name
        self.stretches = stretches
        self.memory = DeviceMemory(regions, trace.placed)
        self.played = Replay(len(trace.sizes))
        self._pools: dict[str, Pool] = {}
        # For each block, its pool and the free lists that it may take from.
        self._sources = list(map(cache(self._source), trace.allocators, trace.streams, trace.pools))
        self._allocated: list[Span | None] = [None] * len(trace.sizes)
        self._waiting = deque(sorted((event, block) for block, event in trace.free_requested.items()))

    def restore(self, segments: Sequence[FirstSegment]) -> None:
        """Stands in for the trace's first events. Their blocks get no entry in `addresses` or `block_bytes`."""
        blocks = []
        for segment in segments:
            pool, lists = self._source("", segment.stream, segment.pool)
            assert isinstance(pool, SegmentPool)
            free_list = lists.small if segment.small else lists.large
            gap: Any = pool.restore(segment.address, segment.size, free_list)
            for address, size in segment.blocks:
                block = gap.unlist().cut_out(address, size, leftover=free_list.add)
                blocks.append(block)
                gap = block.after
        self._allocated[: len(blocks)] = blocks
        self.played.used.extend([self.memory.used] * len(blocks))

    @paused_collector()
    def play(self) -> bool:
        """Says whether it reached the end."""
        trace = self.trace
        between_events: list[tuple[int, Callable[[], None]]] = [
            *((event, partial(self._delete, private_pool)) for private_pool, event in trace.deleted_pools.items()),
            *((event, self._trim) for event in trace.trims),
            *((failure.event, partial(self._try_again, failure)) for failure in trace.failures),
        ]
        try:
            for event, happen in sorted(between_events, key=itemgetter(0)):
                self._play_until(event)
                happen()
            self._play_until(len(trace))
        except OutOfMemory:
            return False
        return True

    def _play_until(self, end: int) -> None:
        trace = self.trace
        played = self.played
        start = len(played.used)
        for allocates, number in zip(trace.allocates[start:end], trace.blocks[start:end], strict=True):
            if not allocates:
                self._free(number)
            elif size := trace.sizes[number]:
                pool, lists = self._sources[number]
                try:
                    block = pool.take(size, lists)
                except OutOfMemory:
                    block = self._take_under_pressure(trace.request(number, len(played.used)), pool, lists)
                self._allocated[number] = block
                played.addresses[number] = block.start
                played.block_bytes[number] = block.size
            played.used.append(self.memory.used)

    def _free(self, number: int) -> None:
        if block := self._allocated[number]:  # unless it has no bytes, or was freed early for a full GPU
            self._allocated[number] = None
            pool, _ = self._sources[number]
            pool.give(block)

    def _trim(self) -> None:
        for pool in self._pools.values():
            pool.trim()

    def _delete(self, private_pool: int) -> None:
        """From here on, its segments can go back like any others."""
        for pool in self._pools.values():
            for (_, number), lists in pool.lists.items():
                if number == private_pool:
                    lists.small.private = lists.large.private = False

    def _try_again(self, request: FailedAllocation) -> None:
        """A request that failed in the recording still needs its memory; for how long, nobody knows."""
        if request.size:
            pool, lists = self._source(request.allocator, request.stream, 0)
            block = self._take_under_pressure(request, pool, lists)
            self.played.peak_between_events = max(self.played.peak_between_events, self.memory.used)
            pool.give(block)

    def _take_under_pressure(self, request: FailedAllocation, pool: Pool, lists: FreeLists) -> Span:
        """Short of memory, a pool waits for the blocks that other streams still use. Then the GPU must stretch."""
        with suppress(OutOfMemory):
            return pool.take(request.size, lists)
        while self._waiting and self._waiting[0][0] <= len(self.played.used):
            _, number = self._waiting.popleft()
            self._free(number)
        while True:
            try:
                return pool.take(request.size, lists)
            except OutOfMemory as error:
                if not self.stretches:
                    raise
                self.played.failure = self.played.failure or request
                self.memory.stretch(error.requested_bytes)

    def _source(self, allocator: str, stream: int, private_pool: int) -> tuple[Pool, FreeLists]:
        name = allocator or self.name
        # Pinned blocks take nothing from the GPU, unless they are all that is asked about.
        on_host = name == HOST_ALLOCATOR and self.name != HOST_ALLOCATOR
        if name not in self._pools:
            self._pools[name] = build_pool(self.allocators, name, DeviceMemory([UNLIMITED]) if on_host else self.memory)
        pool = self._pools[name]
        if not on_host:
            pool.segments = self.played.segments
            self.played.rules[allocator] = pool.rules
        if pool.rules.draws_on_malloc:
            self.played.malloc = self.allocators["malloc"]
        return pool, pool.free_lists(stream, private_pool)
