"""A sequence of allocations and frees."""

from __future__ import annotations

import random
from array import array
from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

from .errors import InputError

MAX_EVENTS = 20_000_000


@dataclass(frozen=True)
class FailedAllocation:
    """A request that failed: when the trace was recorded, or in a replay."""

    event: int  # how many events came before it
    size: int
    where: str = ""
    allocator: str = ""
    stream: int = 0
    free_bytes: int | None = None  # what the driver had free, where that was recorded


class AccountRow(NamedTuple):
    """A part of a process's measured peak."""

    cause: str
    size: int
    where: str = ""  # the source line or kernel


def integers() -> array[int]:
    return array("q")


@dataclass(repr=False)
class Trace:
    """What one GPU was asked for, in columns. Blocks are numbered as they are allocated."""

    # One entry for each event.
    blocks: array[int] = field(default_factory=integers)
    allocates: bytearray = field(default_factory=bytearray)  # 0 for a free

    # One entry for each block.
    ids: list[Hashable] = field(default_factory=list)
    sizes: array[int] = field(default_factory=integers)
    where: list[str] = field(default_factory=list)  # file:line, or empty
    allocators: list[str] = field(default_factory=list)  # empty: whichever the trace is replayed with
    streams: list[int] = field(default_factory=list)
    pools: list[int] = field(default_factory=list)  # 0, or the number of a private pool

    # What happened between events, each placed by how many events came before it.
    failures: list[FailedAllocation] = field(default_factory=list)
    trims: list[int] = field(default_factory=list)  # the pools were told to give back their caches
    steps: list[int] = field(default_factory=list)  # an optimizer step ended
    deleted_pools: dict[int, int] = field(default_factory=dict)  # by private pool

    # For the blocks that the program freed while another stream still used them: how many events came before that.
    # The free follows when the stream is done. A pool that runs out of memory waits for it.
    free_requested: dict[int, int] = field(default_factory=dict)

    # The addresses that the driver gave a pool's segments, by size, in order. They decide ties between equal gaps.
    placed: dict[int, list[int]] = field(default_factory=dict)

    unfreed: dict[Hashable, int] = field(default_factory=dict)  # the blocks that are not freed, by id

    account: list[AccountRow] = field(default_factory=list)  # what `trace` measured, pools or not

    device: str | None = None  # the one that it was made on in this process, which a prediction takes by default

    def __len__(self) -> int:
        return len(self.blocks)

    def allocate(
        self, name: Hashable, size: int, where: str = "", allocator: str = "", stream: int = 0, pool: int = 0
    ) -> None:
        if name in self.unfreed:
            raise InputError(f"id {name!r:.60} is allocated again before it is freed")
        if len(self.blocks) >= MAX_EVENTS:
            raise InputError(f"the trace is over the limit of {MAX_EVENTS:,} events")
        block = self.unfreed[name] = len(self.ids)
        self.blocks.append(block)
        self.allocates.append(True)
        self.ids.append(name)
        self.sizes.append(size)
        self.where.append(where)
        self.allocators.append(allocator)
        self.streams.append(stream)
        self.pools.append(pool)

    def free(self, name: Hashable) -> None:
        if name not in self.unfreed:
            raise InputError(f"free of id {name!r:.60}, which is not allocated")
        self.blocks.append(self.unfreed.pop(name))
        self.allocates.append(False)

    def fail(
        self, size: int, where: str = "", allocator: str = "", stream: int = 0, free_bytes: int | None = None
    ) -> None:
        self.failures.append(FailedAllocation(len(self), size, where, allocator, stream, free_bytes))

    @property
    def is_empty(self) -> bool:
        return not (self.blocks or self.failures or self.account)

    @property
    def died(self) -> bool:
        """Whether an allocation failed and nothing was allocated after it."""
        return bool(self.failures) and not any(self.allocates[self.failures[-1].event :])

    def request(self, block: int, event: int) -> FailedAllocation:
        """A block's request, for a replay in which it fails."""
        return FailedAllocation(
            event, self.sizes[block], self.where[block], self.allocators[block], self.streams[block]
        )

    def copy(self) -> Trace:
        """A trace that stays as it is while this one grows."""
        return Trace(**{name: copy(column) for name, column in vars(self).items()})

    def events(self) -> Iterator[tuple[int, int]]:
        """For each event, whether it allocates, and its block."""
        return zip(self.allocates, self.blocks, strict=True)

    def rows(self) -> Iterator[tuple[str, Hashable, int]]:
        """For each event, "alloc" or "free", and the block's id and size."""
        for allocates, block in self.events():
            yield "alloc" if allocates else "free", self.ids[block], self.sizes[block]

    def peak_with(self, sizes: Sequence[int]) -> int:
        """The most that would be allocated at once if the blocks had these sizes."""
        changes = (sizes[block] if allocates else -sizes[block] for allocates, block in self.events())
        return max(accumulate(changes), default=0)

    def lifetimes(self) -> tuple[Any, Any]:
        """As NumPy arrays: each block's first event, and the event that frees it (the trace's length if none does)."""
        import numpy  # which a worker that only plays a trace does not need

        allocates = numpy.array(self.allocates, bool)
        died = numpy.full(len(self.ids), len(self))
        died[numpy.array(self.blocks)[~allocates]] = numpy.flatnonzero(~allocates)
        return numpy.flatnonzero(allocates), died


def random_trace(seed: int, events: int, largest: int, budget: int) -> Trace:
    """Log-uniform sizes, freed in random order, with at most `budget` bytes requested at once."""
    draw = random.Random(seed)
    trace = Trace()
    requested = 0
    unfreed: list[int] = []
    for _ in range(events):
        size = int(largest ** draw.random())
        if unfreed and (draw.random() < 0.45 or requested + size > budget):
            block = unfreed.pop(draw.randrange(len(unfreed)))
            requested -= trace.sizes[block]
            trace.free(block)
        else:
            block = len(trace.ids)
            unfreed.append(block)
            trace.allocate(block, size)
            requested += size
    return trace
