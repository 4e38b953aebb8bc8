"""What one block costs, when many of its size are allocated."""

from __future__ import annotations

from ...device.base import Device
from ...device.steps.holding import MOVED, Holding
from ...model.errors import Disturbed
from ...model.rules import Rules
from .definition import Row

BALLAST_BLOCKS = 4


def price(device: Device, allocator: str, rules: Rules, size: int) -> Row:
    """One block's share of a drop in free memory."""
    if rules.straddles:
        return _price_by_distance(device, allocator, size)
    return _price_by_count(device, allocator, size, with_ballast=True)


def _first_block(held: Holding, size: int) -> tuple[int, int]:
    """Its address, and the drop in free memory that it caused."""
    address = held.take(size)
    step = held.used
    if step <= 0:
        raise Disturbed(MOVED)
    return address, step


def _price_by_distance(device: Device, allocator: str, size: int) -> Row:
    """Where blocks straddle pages, a block costs the distance to the next one."""
    with Holding(device, allocator) as held:
        first, step = _first_block(held, size)
        cost = abs(held.take(size) - first)
    return {"cost_bytes": cost, "step_bytes": step, "blocks_per_step": max(1, step // cost)}


def _price_by_count(device: Device, allocator: str, size: int, with_ballast: bool) -> Row:
    """Count the blocks between two drops in free memory. A few ballast blocks stand in for most of a long count."""
    with Holding(device, allocator) as held:
        first, step = _first_block(held, size)
        blocks = 1
        while (blocks + 1) * size <= step:
            address = held.take(size)
            if held.used != step:
                break
            blocks += 1
            if with_ballast and blocks == 2:
                blocks += _take_ballast(held, step, stride=abs(address - first))
                if held.used != step:  # the ballast did not go into the same page
                    held.clear()
                    return _price_by_count(device, allocator, size, with_ballast=False)
    return {"cost_bytes": round(step / blocks), "step_bytes": step, "blocks_per_step": blocks}


def _take_ballast(held: Holding, page: int, stride: int) -> int:
    """Nearly fills the page, and returns how many blocks of that stride would have done so."""
    blocks_each = page // stride // BALLAST_BLOCKS - 1
    if blocks_each <= BALLAST_BLOCKS:
        return 0
    for _ in range(BALLAST_BLOCKS):
        held.take(blocks_each * stride)
    return BALLAST_BLOCKS * blocks_each
