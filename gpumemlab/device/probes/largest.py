"""The largest block, and how to take all of a GPU. The handle imports this, so `scope` is typed loosely."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...model.errors import Disturbed
from ...model.search import largest
from ...model.sizes import MiB
from ..sharing import ATTEMPTS, DISTURBED, retry_if_disturbed

MAX_REGIONS = 64


@dataclass(frozen=True)
class Largest:
    size: int
    tries: int


def take_largest(scope: Any, page: int = 2 * MiB) -> Largest:
    """Allocate the largest block there is, to the byte. A wrong `page` only costs more tries.

    A failed allocation is quick and a huge successful one is not, so the search steps down from free memory.
    """
    tried = []

    def fits(size: int) -> bool:
        tried.append(size)
        with scope.scope(scope.allocator, checked=False) as trial:  # so that a pool keeps nothing from try to try
            return bool(trial.try_allocate(size))

    def search() -> int:
        pages = largest(fits, guess=free, step=page)
        return pages + largest(lambda rest: fits(pages + rest), limit=page)

    free = scope.free_memory()
    for _ in range(ATTEMPTS):
        size = search()
        tries = len(tried)
        # A driver now and then fails an allocation that works a moment later, and another process may come and go.
        confirmed = not fits(size + 1) and scope.free_memory() >= free
        if confirmed and (not size or scope.try_allocate(size)):
            return Largest(size, tries)
    raise Disturbed(DISTURBED)


def take_regions(scope: Any, page: int) -> list[Largest]:
    """Allocate the largest block again and again, while it is a page or more."""
    scope.require_fill()
    regions: list[Largest] = []
    for _ in range(MAX_REGIONS):
        region = take_largest(scope, page)
        if region.size < page:
            break
        regions.append(region)
    return regions


def measure_regions(gpu: Any, page: int) -> tuple[list[Largest], dict[str, Any]]:
    """Return the regions that no block spans, and the fields of a profile that describe them."""
    return retry_if_disturbed(gpu, _regions, gpu, page)


def _regions(gpu: Any, page: int) -> tuple[list[Largest], dict[str, Any]]:
    with gpu.scope() as scope:
        free = scope.free_memory()
        regions = take_regions(scope, page)
    sizes = [region.size for region in regions]
    return regions, {"withheld_bytes": free - sum(sizes), "region_bytes": sizes if len(sizes) > 1 else []}
