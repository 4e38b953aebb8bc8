"""Seeded allocation patterns that fragment memory."""

from __future__ import annotations

import random
from collections.abc import Callable

from ...model.trace import Trace

MIN_BLOCKS, MAX_BLOCKS = 16, 8192


def _every_other(trace: Trace, block: int, count: int, draw: random.Random) -> None:
    for name in range(count):
        trace.allocate(name, block)
    for name in range(0, count, 2):
        trace.free(name)


def _churn(trace: Trace, block: int, count: int, draw: random.Random) -> None:
    """Fill with random sizes, replace them at random, then free half."""
    live: list[int] = []
    for step in range(count // 2):
        if step >= count // 4:
            trace.free(live.pop(draw.randrange(len(live))))
        live.append(step)
        trace.allocate(step, draw.randint(1, 8 * block))
    for name in draw.sample(live, len(live) // 2):
        trace.free(name)


def _pinning(trace: Trace, block: int, count: int, draw: random.Random) -> None:
    """Small blocks that stay, among large ones that come and go, in two rounds."""
    for _ in range(2):
        large = []
        for _ in range(count // 9):
            large.append(len(trace.ids))
            trace.allocate(len(trace.ids), draw.randint(4 * block, 12 * block))
            trace.allocate(len(trace.ids), draw.randint(-(-block // 4), block))
        for name in large:
            trace.free(name)


PATTERNS: dict[str, Callable[[Trace, int, int, random.Random], None]] = {
    "every-other": _every_other,
    "whole-pages": _every_other,
    "churn": _churn,
    "pinning": _pinning,
}


def pattern_trace(name: str, block: int, page: int, arena: int, seed: int) -> Trace:
    """About `arena` bytes of blocks; `whole-pages` makes each block a page."""
    block = page if name == "whole-pages" else block
    trace = Trace()
    count = max(2 if name == "whole-pages" else MIN_BLOCKS, min(MAX_BLOCKS, arena // block // 2 * 2))
    PATTERNS[name](trace, block, count, random.Random(seed))
    return trace
