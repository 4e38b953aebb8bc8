"""An allocator's rules, found by asking it."""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from typing import Any

from ...model.errors import Disturbed, InputError, Skipped
from ...model.pytorch import TORCH_EXPANDABLE
from ...model.replay import replay
from ...model.rules import Check, Rules
from ...model.sizes import MiB, round_up
from ...model.trace import random_trace
from ..base import Device
from .holding import MOVED, Holding, steady

CHECK_EVENTS = 1000
SETTLE_BLOCKS = 256
LARGE_PAGES = 16  # a block of this many pages is past any medium size
Cost = Callable[..., int]  # of blocks of the given sizes, held together


def measure_rules(device: Device, allocator: str, known: dict[str, Rules]) -> Rules:
    """Adds the allocator's checked rules to `known`, and malloc's too where it draws on them."""
    if allocator not in known:
        rules = find_rules(device, allocator)
        if rules.draws_on_malloc:
            measure_rules(device, "malloc", known)
        known[allocator] = _checked(device, allocator, known | {allocator: rules})
    return known[allocator]


def find_rules(device: Device, allocator: str) -> Rules:
    device.require(allocator)
    device.free(allocator, device.allocate(allocator, 1))  # the first use may cost memory of its own
    device.trim(allocator)
    return steady(device, lambda: _probe(device, allocator))


def _cost(device: Device, allocator: str, *sizes: int) -> int:
    with Holding(device, allocator) as held:
        for size in sizes:
            held.take(size)
        return held.used


def _plug_gaps(device: Device, allocator: str) -> None:
    """Fill the pages that the context itself left part empty; the plugs stay until the process ends."""
    size = 4 * MiB
    for _ in range(SETTLE_BLOCKS):
        before = device.free_memory(allocator)
        address = device.allocate(allocator, size)
        if device.free_memory(allocator) != before:
            device.free(allocator, address)
            device.trim(allocator)
            size //= 2
            if not size:
                return
    raise Skipped(f"free memory does not respond to {allocator} allocations on this device")


def _last(low: int, high: int, step: int, holds: Callable[[int], bool]) -> int:
    """The last of low + step, low + 2 step ... below high for which `holds` is true, or low."""
    return low + step * bisect_left(range(low + step, high, step), True, key=lambda size: not holds(size))


def _probe(device: Device, allocator: str) -> Rules:
    cost = partial(_cost, device, allocator)
    if not cost(1):
        _plug_gaps(device, allocator)
    with Holding(device, allocator) as held:
        first = held.take(1)
        page = held.used
        second = held.take(1)
        granule = abs(second - first) if held.used == page else page
        held.give(first)
        held.give(second)
        caches = held.used > 0
    if not 0 < granule <= page:
        raise Disturbed(MOVED)
    found: dict[str, Any] = {"granule_bytes": granule, "page_bytes": page}
    if not caches:
        found |= _driver_rules(cost, granule, page)
    elif _passes_through(device, allocator):
        found |= {"kind": "cache", "ties": "address", "shared_max_bytes": 0, "large_granule_bytes": granule}
    else:
        found |= {"ties": "address"} | _cache_rules(cost, granule, page)
    if found.get("shared_max_bytes", page) >= page - granule:  # these two follow from the page when left out
        found.pop("shared_max_bytes", None)
    if found.get("large_granule_bytes") == page:
        del found["large_granule_bytes"]
    try:
        return Rules.parse(found)
    except InputError:
        raise Disturbed(MOVED) from None


def _largest_shared(cost: Cost, granule: int, page: int) -> int:
    """The largest block that goes into a page which already holds another."""
    return _last(0, page, granule, lambda size: cost(1, size) == page)


def _driver_rules(cost: Cost, granule: int, page: int) -> dict[str, Any]:
    """Of an allocator that gives back an empty page at once."""
    tail_is_shared = granule < page and cost(page + granule, 1) == 2 * page == cost(page + granule)
    if tail_is_shared:
        return {"kind": "range"}
    large_granule = cost(2 * page + 1) - 2 * page
    return {"shared_max_bytes": _largest_shared(cost, granule, page), "large_granule_bytes": large_granule}


def _cache_rules(cost: Cost, granule: int, page: int) -> dict[str, Any]:
    """Of a pool that takes small pages, medium ones, and for the largest blocks a segment each."""
    shared = _largest_shared(cost, granule, page)
    smallest_medium = shared + granule
    medium_page = cost(smallest_medium)
    if medium_page > page and cost(medium_page + 1) == 2 * medium_page:  # even the largest take medium pages
        # The border of the medium blocks then matters only to a pool's limit, and shows in no cost.
        pages = {"medium_page_bytes": medium_page, "medium_max_bytes": TORCH_EXPANDABLE.medium_max_bytes}
        return {"kind": "expandable", "shared_max_bytes": shared, **pages}
    large_granule = cost(LARGE_PAGES * page + 1) - LARGE_PAGES * page
    found = {"kind": "cache", "shared_max_bytes": shared, "large_granule_bytes": large_granule}
    if large_granule > 0 and medium_page > round_up(smallest_medium, large_granule):
        largest = _last(smallest_medium, medium_page - large_granule, granule, lambda size: cost(size) == medium_page)
        found |= {"medium_page_bytes": medium_page, "medium_max_bytes": largest}
    return found


def _passes_through(device: Device, allocator: str) -> bool:
    """Whether a pool takes from malloc just what it is asked for, leaving the rest of the page to others."""
    with Holding(device, allocator) as held:
        held.take(1)
        return not _cost(device, "malloc", 1)


def _checked(device: Device, allocator: str, allocators: dict[str, Rules]) -> Rules:
    """The rules, with how far they are from the device on a new random trace."""
    rules = allocators[allocator]
    budget = min(device.free_memory(allocator) // 16, 64 * rules.page_bytes)
    largest = min(budget // 2, 2 * max(rules.page_bytes, rules.medium_page_bytes))
    trace = random_trace(random.getrandbits(32), CHECK_EVENTS, max(2, largest), budget)

    def play() -> list[int]:
        with Holding(device, allocator) as held:
            return held.play(trace)[1]

    def check(candidate: Rules) -> Check:
        predicted = replay(trace, allocators | {allocator: candidate}, allocator).used
        error = max(abs(ours - real) for ours, real in zip(predicted, used, strict=True))
        return Check(events=len(used), max_error_bytes=error, peak_error=max(predicted) / max(*used, 1) - 1)

    used = steady(device, play, key=max if rules.caches else list)  # a cache's ties vary from run to run
    outcome = check(rules)
    if outcome.max_error_bytes and not rules.caches:
        by_address = rules.model_copy(update={"ties": "address"})
        other = check(by_address)
        if other.max_error_bytes < outcome.max_error_bytes:
            rules, outcome = by_address, other
    return rules.model_copy(update={"check": outcome})
