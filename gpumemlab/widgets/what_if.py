"""Predictions from a profile, as HTML: each is a widget's face and its own static twin."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from ..device.allocators import ALLOCATORS
from ..experiments.plan.answer import Plan
from ..experiments.plan.bar import plan_bar
from ..model.packing import Packed, pack
from ..model.profile import Profile
from ..model.sizes import MAX_BYTES, exact_size, format_size
from ..plots import markup
from ..plots.rendering import Html
from ..plots.text import counted


def request_view(profile: Profile, size: int, count: int) -> Html:
    asked = size * count
    request = f"A request for {counted(count, 'block')} of {exact_size(size)}"
    if asked > MAX_BYTES:
        return _beyond_any_card(request, profile)
    packed = {name: _packed(profile, name, size, count) for name in profile.allocators}
    dearest = max(each.costs[0] for each in packed.values())
    intro = f"{request} is {_with_bytes(asked)}. Its predicted cost on {profile.name}:"
    pieces = [markup.paragraphs([intro])]
    for name, each in packed.items():
        cost = each.costs[0]
        title, reasons = f"{name}: {_with_bytes(cost)}", []
        if name in ALLOCATORS and ALLOCATORS[name].host:
            title += " of the host's memory"
        elif not each.fits:
            title += " does not fit"
            reasons = [f"{_why_not(profile, size, count, cost)} {_how_many_fit(profile, name, size, count)}"]
        pieces += [markup.bar({"requested": asked, "wasted": cost - asked}, title, dearest), markup.paragraphs(reasons)]
    return markup.joined(*pieces)


def _packed(profile: Profile, allocator: str, size: int, count: int) -> Packed:
    return pack(profile.allocators, allocator, profile.regions(), [(size, count)])


def _why_not(profile: Profile, size: int, count: int, cost: int) -> str:
    regions = profile.regions()
    room = sum(regions)
    if cost <= room:
        return f"This card's memory lies in regions that no block can span, the largest of {_with_bytes(max(regions))}."
    if size * count > room:
        return f"It is {cost - room:,} B short: the request alone is more than the {format_size(room)} that can be had."
    return f"It is {cost - room:,} B short: the request would fit in {format_size(room)}, but not with what is wasted."


def _how_many_fit(profile: Profile, allocator: str, size: int, count: int) -> str:
    def refused(blocks: int) -> bool:
        return not _packed(profile, allocator, size, blocks).fits

    most = bisect_left(range(1, count), True, key=refused)
    return f"There is room for {counted(most, 'such block')}." if most else "Not even one such block fits."


def heap_view(profile: Profile, threads: int, block_size: int) -> Html:
    rules = profile.heap_rules()
    request = f"{counted(threads, 'thread')} with {exact_size(block_size)} each"
    if threads * rules.stride(block_size) > MAX_BYTES // 2:
        return _beyond_any_card(f"A heap for {request}", profile)
    limit = rules.least_limit(threads, block_size)
    cost = profile.heap_cost(limit)
    failed = max(0, threads - rules.capacity(rules.default_bytes, block_size))
    intro = f"Of {request}, {failed:,} would fail at the default limit on {profile.name}."
    parts = {
        "your blocks": threads * block_size,
        "heap overhead": limit - threads * block_size,
        "page rounding": cost - limit,
    }
    bar = markup.bar(parts, f"Predicted least limit: {limit:,} B")
    room = max(profile.regions()) - rules.module_bytes
    if cost > room:
        verdict = (
            f"That heap does not fit: it costs {_with_bytes(cost)}, and {_with_bytes(room)} can be had once the kernel "
            "is loaded. Hold fewer or smaller blocks at once."
        )
        return markup.joined(markup.paragraphs([intro]), bar, markup.paragraphs([verdict]))
    verdict = f"That heap costs {_with_bytes(cost)}, from the first kernel that calls malloc."
    snippet = markup.code(f"cudaDeviceSetLimit(cudaLimitMallocHeapSize, {limit});")
    return markup.joined(markup.paragraphs([intro]), bar, markup.paragraphs([verdict]), snippet)


def plans_view(plans: Sequence[Plan], n: int) -> Html:
    largest_card = max(plan.room_bytes for plan in plans)
    bars = [plan_bar(plan, n, largest_card) for plan in plans]
    return markup.joined(markup.paragraphs(["Predicted from each GPU's profile:"]), *bars)


def _beyond_any_card(request: str, profile: Profile) -> Html:
    room = _with_bytes(sum(profile.regions()))
    return markup.paragraphs([f"{request} does not fit: it is far more than the {room} that {profile.name} can give."])


def _with_bytes(size: int) -> str:
    """`1.95 GiB (2,097,152,000 B)`."""
    readable, exact = format_size(size), f"{size:,} B"
    return exact if readable.endswith(" B") else f"{readable} ({exact})"
