"""Loops that fill a GPU, and what they are given to do it with."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ...device.blocks import Block, blocks_to_free, positive_size
from ...device.steps.holding import Holding
from ...model.errors import OutOfMemory, Skipped
from ...model.sizes import round_up
from .definition import Row

MAX_REQUESTS = 100_000
TOO_LONG = f"the loop would make over {MAX_REQUESTS:,} allocations"


class Filling:
    """The `gpu` that a loop is given. It keeps a row for each block size that the loop tries."""

    def __init__(self, held: Holding, page: int) -> None:
        self.page = page
        self.rows: list[Row] = []
        self.live: set[Block] = set()
        self._held = held
        self._requests = 0

    def free_memory(self) -> int:
        return self._held.device.free_memory()

    def allocate(self, size: float | str) -> Block:
        """Raises OutOfMemory on a refusal."""
        size = positive_size(size)
        self._requests += 1
        if self._requests > MAX_REQUESTS:
            raise Skipped(TOO_LONG)
        if not self.rows or self.rows[-1]["block_bytes"] != size:
            self.rows.append({"step": len(self.rows), "block_bytes": size, "blocks": 0})
        address = self._held.try_take(size)
        row = self.rows[-1]
        row.update(refused=address is None, free_bytes=self.free_memory())
        if address is None:
            raise OutOfMemory(size)
        row["blocks"] += 1
        block = Block(address, size, self._held.allocator)
        self.live.add(block)
        return block

    def free(self, blocks: Block | Iterable[Block]) -> None:
        for block in blocks_to_free(blocks, self.live):
            self.live.remove(block)
            self._held.give(block.address)

    def take(self, size: int) -> bool:
        """Whether the block could be allocated."""
        try:
            self.allocate(size)
        except OutOfMemory:
            return False
        return True


def classic(gpu: Filling, block: int) -> None:
    """Halve the block only while it exceeds free memory, and stop at the first refusal."""
    if gpu.free_memory() // block > MAX_REQUESTS:
        raise Skipped(TOO_LONG)
    while block:
        if block > gpu.free_memory():
            block //= 2
        elif not gpu.take(block):
            return


def fill(gpu: Filling, block: int) -> None:
    """Whole pages, doubled until the first refusal and halved after each one, down to a single byte."""
    block = round_up(block, gpu.page)
    while gpu.take(block):
        block *= 2
    while block > 1:
        block = round_up(block // 2, gpu.page) if block > gpu.page else block // 2
        while gpu.take(block):
            pass


LOOPS: dict[str, Callable[[Filling, int], None]] = {"classic": classic, "fill": fill}
