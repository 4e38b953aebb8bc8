"""A plan's buffers side by side in one allocation, which wastes no page tails."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...model.sizes import round_up
from .demand import BASE_ALIGNMENT, Blocks, padded
from .pricing import Pricing


@dataclass(frozen=True)
class Layout:
    offsets: list[int]
    strides: list[int]
    size_bytes: int


def lay_out(blocks: Blocks) -> Layout:
    strides = list(map(round_up, blocks.sizes, blocks.alignments))
    offsets, end = [], 0
    for stride, count, alignment in zip(strides, blocks.counts, blocks.alignments, strict=True):
        end = round_up(end, alignment)
        offsets.append(end)
        end += stride * count
    return Layout(offsets, strides, padded(end, max(blocks.alignments, default=BASE_ALIGNMENT)))


def flat_alternative(pricing: Pricing, failing_n: int) -> dict[str, Any] | None:
    """One flat allocation's n, size and offsets, if it fits at an n where the separate buffers do not."""
    layouts: dict[int, Layout] = {}

    def price(n: int) -> tuple[int, bool]:
        if n not in layouts:
            layouts[n] = lay_out(pricing.blocks(n))
        size = layouts[n].size_bytes
        return size, pricing.fits(pricing.pack([(size, 1)]))

    _, fits = price(failing_n)
    if not fits:
        return None
    grows = pricing.demand.grows
    n = pricing.largest(price, start=failing_n) if grows else failing_n
    layout = layouts[n]
    places = zip(pricing.blocks(n).names, layout.offsets, layout.strides, strict=True)
    return {
        "n": n if grows else None,
        "size_bytes": layout.size_bytes,
        "offsets": [{"name": name, "offset_bytes": offset, "stride_bytes": stride} for name, offset, stride in places],
    }
