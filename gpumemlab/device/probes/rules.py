"""An allocator's rules, found by asking it."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

from ...model.errors import Disturbed, InputError, Skipped
from ...model.pytorch import TORCH
from ...model.replay import replay
from ...model.rules import Check, Rules
from ...model.search import largest
from ...model.sizes import MiB, round_up
from ...model.trace import random_trace
from ..allocators import Choice, allocator_class
from ..handle import GPU
from ..sharing import DISTURBED, retry_if_disturbed

CHECK_EVENTS = 1000
MAX_PLUGS = 256
SMALL_BLOCKS = 8
LARGE_PAGES = 16  # a block of this many pages is past any medium size
Cost = Callable[..., int]  # what blocks of the given sizes cost together


def measure_rules(gpu: GPU, allocator: Choice, known: dict[str, Rules]) -> Rules:
    """Return an allocator's rules. If it has a model they are checked and added to `known`, with malloc's if needed."""
    kind = allocator_class(allocator)
    if kind.name in known:
        return known[kind.name]
    rules = find_rules(gpu, kind)
    if kind.has_model:
        if rules.draws_on_malloc:
            measure_rules(gpu, "malloc", known)
        rules = known[kind.name] = _checked(gpu, kind.name, known | {kind.name: rules})
    return rules


def find_rules(gpu: GPU, allocator: Choice) -> Rules:
    """Of an allocator without a model, this finds only the granularity, the first page and whether it caches."""
    with gpu.scope(allocator, checked=False) as scope:
        scope.allocate(1)  # the first use may cost memory of its own
    return retry_if_disturbed(gpu, _probe, gpu, allocator)


def cost_of(gpu: GPU, allocator: Choice, *sizes: int) -> int:
    """Return the fall in free memory for blocks of these sizes, which are freed again."""
    with gpu.scope(allocator) as scope:
        for size in sizes:
            scope.allocate(size)
        return scope.used_memory()


def _plug_gaps(gpu: GPU, allocator: Choice) -> None:
    """Fill the pages that the context itself left part empty. The plugs stay until the process ends."""
    size = 4 * MiB
    for _ in range(MAX_PLUGS):
        before = gpu.free_memory(allocator)
        plug = gpu.allocate(size, allocator)
        if gpu.free_memory(allocator) != before:
            gpu.free(plug)
            gpu.trim()
            size //= 2
            if not size:
                return
    raise Skipped(f"free memory does not respond to {allocator_class(allocator).name} allocations on this GPU")


def _probe(gpu: GPU, allocator: Choice) -> Rules:
    cost = partial(cost_of, gpu, allocator)
    has_model = allocator_class(allocator).has_model
    if not cost(1):
        _plug_gaps(gpu, allocator if has_model else "malloc")  # the others take their memory from it
    with gpu.scope(allocator) as scope:
        scope.allocate(1)
        page = scope.used_memory()
        for _ in range(SMALL_BLOCKS):  # a pool that starts empty and doubles puts only the later ones side by side
            scope.allocate(1)
            if scope.used_memory() != page:
                break
        addresses = sorted(block.address for block in scope.blocks)
        shared_a_page = len(addresses) > 2
        granularity = min(after - before for before, after in pairwise(addresses)) if shared_a_page else page
        scope.free(scope.blocks)
        caches = scope.used_memory() > 0
    if not 0 < granularity <= page:
        raise Disturbed(DISTURBED)
    found: dict[str, Any] = {"granule_bytes": granularity, "page_bytes": page}
    if not has_model:
        found["kind"] = "cache" if caches else "pages"
    elif not caches:
        found |= _driver_rules(cost, granularity, page)
    elif _passes_through(gpu, allocator):
        found |= {"kind": "cache", "ties": "address", "shared_max_bytes": 0, "large_granule_bytes": granularity}
    else:
        found |= {"ties": "address"} | _cache_rules(cost, granularity, page)
    if found.get("shared_max_bytes", page) >= page - granularity:  # these two follow from the page when left out
        found.pop("shared_max_bytes", None)
    if found.get("large_granule_bytes") == page:
        del found["large_granule_bytes"]
    try:
        return Rules.parse(found)
    except InputError:
        raise Disturbed(DISTURBED) from None


def _largest_shared(cost: Cost, granularity: int, page: int) -> int:
    """Return the largest block that goes into a page which already holds another."""
    return largest(lambda size: cost(1, size) == page, guess=page, limit=page - 1, step=granularity)


def _driver_rules(cost: Cost, granularity: int, page: int) -> dict[str, Any]:
    """Find the rules of an allocator that gives back an empty page at once."""
    tail_is_shared = granularity < page and cost(page + granularity, 1) == 2 * page == cost(page + granularity)
    if tail_is_shared:
        return {"kind": "range"}
    large_granularity = cost(2 * page + 1) - 2 * page
    return {"shared_max_bytes": _largest_shared(cost, granularity, page), "large_granule_bytes": large_granularity}


def _cache_rules(cost: Cost, granularity: int, page: int) -> dict[str, Any]:
    """Find the rules of a pool that takes small pages, medium ones, and a segment for each large block."""
    shared = _largest_shared(cost, granularity, page)
    smallest_medium = shared + granularity
    medium_page = cost(smallest_medium)
    if medium_page > page and cost(medium_page + 1) == 2 * medium_page:  # even the largest take medium pages
        # The border of the medium blocks then matters only to a pool's limit, and shows in no cost.
        return {
            "kind": "expandable",
            "shared_max_bytes": shared,
            "medium_page_bytes": medium_page,
            "medium_max_bytes": TORCH.medium_max_bytes,
        }
    large_granularity = cost(LARGE_PAGES * page + 1) - LARGE_PAGES * page
    found = {"kind": "cache", "shared_max_bytes": shared, "large_granule_bytes": large_granularity}
    if large_granularity > 0 and medium_page > round_up(smallest_medium, large_granularity):
        largest_medium = largest(
            lambda size: cost(size) == medium_page,
            guess=medium_page // 2,
            limit=medium_page - large_granularity,
            step=granularity,
        )
        found |= {"medium_page_bytes": medium_page, "medium_max_bytes": largest_medium}
    return found


def _passes_through(gpu: GPU, allocator: Choice) -> bool:
    """Return whether a pool takes from malloc just what it is asked for, leaving the rest of the page to others."""
    with gpu.scope(allocator) as scope:
        scope.allocate(1)
        return not cost_of(gpu, "malloc", 1)


def _checked(gpu: GPU, allocator: str, allocators: dict[str, Rules]) -> Rules:
    """Return the rules, with how far their replay is from the GPU on a new random trace."""
    rules = allocators[allocator]
    budget = min(gpu.free_memory(allocator) // 16, 64 * rules.page_bytes)
    largest_size = min(budget // 2, 2 * max(rules.page_bytes, rules.medium_page_bytes))
    trace = random_trace(random.getrandbits(32), CHECK_EVENTS, max(2, largest_size), budget)

    def play() -> list[int]:
        with gpu.scope(allocator) as scope:
            return scope.play(trace)[1]

    def checked(ties: str) -> Rules:
        candidate = rules.model_copy(update={"ties": ties})
        predicted = replay(trace, allocators | {allocator: candidate}, allocator).used
        error = max(abs(ours - real) for ours, real in zip(predicted, used, strict=True))
        outcome = Check(events=len(used), max_error_bytes=error, peak_error=max(predicted) / max(*used, 1) - 1)
        return candidate.model_copy(update={"check": outcome})

    used = retry_if_disturbed(gpu, play, key=max if rules.caches else list)  # a cache's ties vary from run to run
    return min(checked(rules.ties), checked("address"), key=attrgetter("check.max_error_bytes"))
