"""One class for each kind of allocator. A new kind is a file here and a row in `KINDS`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ..errors import Skipped
from .base import Pool
from .cache import CachePool
from .card import UNLIMITED, DeviceMemory
from .expandable import ExpandablePool
from .pages import PagePool
from .ranges import RangePool

if TYPE_CHECKING:
    from ..rules import Rules

__all__ = ["KINDS", "UNLIMITED", "DeviceMemory", "Pool", "build_pool"]

KINDS: dict[str, type[Pool]] = {
    "pages": PagePool,
    "range": RangePool,
    "cache": CachePool,
    "expandable": ExpandablePool,
}


def build_pool(allocators: Mapping[str, Rules], name: str, card: DeviceMemory, malloc: Pool | None = None) -> Pool:
    """An allocator over a card. One that draws on malloc is stacked on `malloc`, or on a malloc of its own."""
    rules = allocators[name]
    if not rules.draws_on_malloc:
        return KINDS[rules.kind](rules, card)
    if "malloc" not in allocators or allocators["malloc"].draws_on_malloc:
        raise Skipped(f"{name} draws on malloc, for which the profile has no figures")
    return KINDS[rules.kind](rules, card, malloc or build_pool(allocators, "malloc", card))


# OLD NAMES: these go once nothing uses them.
Card = DeviceMemory
DeviceMemory.room = property(lambda self: self.free)
