"""Allocation patterns that fragment memory, written down so that each allocator gets the same one."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterable

from ...device.blocks import Block, blocks_to_free, positive_size
from ...model.errors import InputError
from ...model.sizes import ceil_div
from ...model.trace import Trace

MIN_BLOCKS, MAX_BLOCKS = 16, 8192
MAX_OWN_BLOCKS = 100_000


class Script:
    """The `gpu` that a pattern is given. It allocates nothing, and keeps the calls as a trace."""

    def __init__(self) -> None:
        self.trace = Trace()
        self._live: dict[Block, int] = {}  # with each one's id in the trace

    def allocate(self, size: float | str) -> Block:
        """Only its size means anything, as each allocator will place it anew."""
        number = len(self.trace.ids)
        if number == MAX_OWN_BLOCKS:
            raise InputError(f"it is over the limit of {MAX_OWN_BLOCKS:,} blocks")
        block = Block(address=0, size=positive_size(size), allocator="")
        self._live[block] = number
        self.trace.allocate(number, block.size)
        return block

    def free(self, blocks: Block | Iterable[Block]) -> None:
        for block in blocks_to_free(blocks, self._live):
            self.trace.free(self._live.pop(block))


def _every_other(gpu: Script, size: int, count: int, draw: random.Random) -> None:
    blocks = [gpu.allocate(size) for _ in range(count)]
    gpu.free(blocks[::2])


def _churn(gpu: Script, size: int, count: int, draw: random.Random) -> None:
    """Fill with random sizes, replace them at random, then free half."""
    live: list[Block] = []
    for step in range(count // 2):
        if step >= count // 4:
            gpu.free(live.pop(draw.randrange(len(live))))
        live.append(gpu.allocate(draw.randint(1, 8 * size)))
    gpu.free(draw.sample(live, len(live) // 2))


def _pinning(gpu: Script, size: int, count: int, draw: random.Random) -> None:
    """Small blocks that stay, among large ones that come and go, in two rounds."""
    for _ in range(2):
        large = []
        for _ in range(count // 9):  # a large and a small block come to about nine of `size`
            large.append(gpu.allocate(draw.randint(4 * size, 12 * size)))
            gpu.allocate(draw.randint(ceil_div(size, 4), size))
        gpu.free(large)


PATTERNS: dict[str, Callable[[Script, int, int, random.Random], None]] = {
    "every-other": _every_other,
    "whole-pages": _every_other,
    "churn": _churn,
    "pinning": _pinning,
}


def pattern_trace(name: str, size: int, page: int, arena: int, seed: int) -> Trace:
    """About `arena` bytes of blocks; `whole-pages` makes each block a page."""
    fewest = MIN_BLOCKS
    if name == "whole-pages":
        size, fewest = page, 2
    pairs = arena // size // 2
    gpu = Script()
    PATTERNS[name](gpu, size, max(fewest, min(MAX_BLOCKS, 2 * pairs)), random.Random(seed))
    return gpu.trace


def own_trace(name: str, pattern: Callable[[Script], object]) -> Trace:
    gpu = Script()
    try:
        pattern(gpu)
    except (InputError, TypeError, AttributeError) as error:
        raise InputError(
            f"the pattern {name} cannot be used: {error}. A pattern is a function of one argument, gpu, "
            "that calls only gpu.allocate(size) and gpu.free(block)"
        ) from None
    if not gpu.trace:
        raise InputError(f"the pattern {name} allocates nothing")
    return gpu.trace
