"""Blocks as a user's code sees them: on the handle, in a pattern and in a filling loop."""

from __future__ import annotations

from collections.abc import Container, Iterable
from dataclasses import dataclass

from ..model.errors import InputError
from ..model.sizes import format_size, parse_size


@dataclass(frozen=True, eq=False, slots=True)
class Block:
    address: int
    size: int
    allocator: str


def positive_size(value: object) -> int:
    size = parse_size(value)
    if not size:
        raise InputError("the size must be at least 1 byte")
    return size


def blocks_to_free(blocks: Block | Iterable[Block], live: Container[Block]) -> list[Block]:
    """All are checked before any is freed."""
    chosen = list(blocks) if isinstance(blocks, Iterable) else [blocks]
    for block in chosen:
        if not isinstance(block, Block):
            raise InputError(f"free takes the blocks that allocate gave, not {block!r:.60}")
        if block not in live:
            raise InputError(f"the block of {format_size(block.size)} is already freed, or is another handle's")
    if len(set(chosen)) < len(chosen):
        raise InputError("a block is listed twice, and can be freed only once")
    return chosen
