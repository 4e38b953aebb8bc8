"""A sequence of allocations and frees."""

from __future__ import annotations

import math
import random
from array import array
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from .errors import InputError

MAX_EVENTS = 20_000_000


@dataclass
class Trace:
    """Blocks are numbered as they are allocated. An event is a block's number, or its complement for a free."""

    ids: list[Hashable] = field(default_factory=list)
    sizes: array[int] = field(default_factory=lambda: array("q"))
    events: array[int] = field(default_factory=lambda: array("q"))
    live: dict[Hashable, int] = field(default_factory=dict)

    def allocate(self, name: Hashable, size: int) -> None:
        if name in self.live:
            raise InputError(f"id {name!r:.60} is allocated again before it is freed")
        if len(self.events) >= MAX_EVENTS:
            raise InputError(f"the trace is over the limit of {MAX_EVENTS:,} events")
        self.live[name] = block = len(self.ids)
        self.events.append(block)
        self.ids.append(name)
        self.sizes.append(size)

    def free(self, name: Hashable) -> None:
        if name not in self.live:
            raise InputError(f"free of id {name!r:.60}, which is not allocated")
        self.events.append(~self.live.pop(name))

    def rows(self) -> Iterator[tuple[str, Hashable, int]]:
        for event in self.events:
            block = max(event, ~event)
            yield "alloc" if event >= 0 else "free", self.ids[block], self.sizes[block]

    def lifetimes(self) -> tuple[list[int], list[int]]:
        """Each block's first event, and the event that frees it (the trace's length if none does)."""
        born, died = [], [len(self.events)] * len(self.ids)
        for index, event in enumerate(self.events):
            if event >= 0:
                born.append(index)
            else:
                died[~event] = index
        return born, died

    def __repr__(self) -> str:
        return f"<Trace of {len(self.events):,} events>"


def random_trace(seed: int, events: int, largest: int, budget: int, smallest: int = 1) -> Trace:
    """Log-uniform sizes, freed in random order, with at most `budget` bytes requested at once."""
    draw, trace, held = random.Random(seed), Trace(), 0
    live: list[int] = []
    for _ in range(events):
        size = int(math.exp(draw.uniform(math.log(smallest), math.log(largest))))
        if live and (draw.random() < 0.45 or held + size > budget):
            index = draw.randrange(len(live))
            live[index], live[-1] = live[-1], live[index]
            held -= trace.sizes[live[-1]]
            trace.free(live.pop())
        else:
            live.append(len(trace.ids))
            trace.allocate(live[-1], size)
            held += size
    return trace
