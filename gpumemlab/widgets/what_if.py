"""The what-if views: predictions from a GPU's profile, behind sliders."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ..device.allocators import ALLOCATORS
from ..device.devices import resolve
from ..device.profiles import profile
from ..experiments.plan.plan_file import Demand, Source
from ..experiments.plan.planning import plan
from ..model.errors import InputError
from ..model.packing import pack
from ..model.profile import Profile
from ..model.schema import as_list
from ..model.sizes import MiB, exact_size, format_size
from ..plots import markup
from ..plots.markup import Html
from ..plots.text import counted
from .controls import Scale, Sliders, is_live

STOPS_PER_DOUBLING = 4


def _doubling(name: str, doublings: int, start: int | str, is_size: bool = False) -> Scale:
    """Make a logarithmic scale from 1 to 2**doublings, on which each step reaches another whole number."""
    steps = range(doublings * STOPS_PER_DOUBLING + 1)
    return Scale(name, sorted({round(2 ** (step / STOPS_PER_DOUBLING)) for step in steps}), start, is_size)


def _with_sliders(view: Callable[..., Html], static: bool | None, scales: list[Scale]) -> Any:
    return Sliders(view, scales) if is_live(static) else view(*(scale.start for scale in scales))


def what_if_request(
    device: object = "auto", size: int | str = MiB + 1, count: int | str = 1000, static: bool | None = None
) -> Any:
    """Show what `count` blocks of `size` cost with each allocator, and whether they fit."""
    scales = [_doubling("size", 37, size, is_size=True), _doubling("count", 20, count)]
    return _with_sliders(partial(request_view, profile(device)), static, scales)


def what_if_heap(
    device: object = "auto", threads: int | str = 8, block_size: int | str = 3_686_400, static: bool | None = None
) -> Any:
    """Show the heap limit that lets each of `threads` allocate `block_size` in a kernel, and what that heap costs."""
    gpu = resolve(device)
    try:
        rules = profile(gpu, heap=True)
    except InputError as reason:
        return markup.paragraphs([f"This view {reason}. Try it on sim:h100."])
    scales = [_doubling("threads", 20, threads), _doubling("block_size", 26, block_size, is_size=True)]
    return _with_sliders(partial(heap_view, rules), static, scales)


def what_if_plan(
    source: Source, devices: Iterable[object] | str = ("auto",), static: bool | None = None, **options: Any
) -> Any:
    """Show each GPU filling up as a plan's n grows."""
    demand = Demand(source, options)
    named = {resolve(device).spec: device for device in as_list(devices)}  # two names may mean one GPU
    if not named:
        raise InputError("devices: name at least one, such as auto or sim:h100")
    plans = [plan(demand, device) for device in named.values()]
    scale_bytes = max(made.available_bytes for made in plans)

    def view(n: int) -> Html:
        bars = [made.bar(n, scale_bytes) for made in plans]
        return markup.joined(markup.paragraphs(["Predicted from each GPU's profile:"]), *bars)

    if not demand.grows:
        return view(1)
    answers = [made.n for made in plans if made.n] or [1]
    end = int(1.1 * max(answers)) + 2  # so that the slider reaches an n that fits no GPU
    return _with_sliders(view, static, [Scale("n", range(1, end), min(answers))])


def request_view(gpu: Profile, size: int, count: int) -> Html:
    requested = size * count
    regions = gpu.regions()
    request = f"A request for {counted(count, 'block')} of {exact_size(size)} is {_with_bytes(requested)}."
    pieces = [markup.paragraphs([f"{request} Its predicted cost on {gpu.name}:"])]
    packings = {name: pack(gpu.allocators, name, regions, [(size, count)]) for name in gpu.allocators}
    scale_bytes = max(packed.costs[0] for packed in packings.values())
    for name, packed in packings.items():
        (cost,) = packed.costs
        title = f"{name}: {_with_bytes(cost)}"
        if name in ALLOCATORS and ALLOCATORS[name].host:
            title += " of the host's memory"
        elif not packed.fits:
            title += f" does not fit. {_why_not(regions, cost)}"
        pieces.append(markup.bar({"requested": requested, "wasted": cost - requested}, title, scale_bytes))
    return markup.joined(*pieces)


def _why_not(regions: list[int], cost: int) -> str:
    free = sum(regions)
    if cost <= free:
        return f"Free memory lies in regions that no block can span, the largest of {_with_bytes(max(regions))}."
    return f"It is {cost - free:,} B more than the {format_size(free)} that can be allocated."


def heap_view(gpu: Profile, threads: int, block_size: int) -> Html:
    rules = gpu.heap_rules()
    requested = threads * block_size
    failed = max(0, threads - rules.capacity(rules.default_bytes, block_size))
    at_default = (
        f"Of {counted(threads, 'thread')} with {exact_size(block_size)} each, "
        f"{failed:,} would fail at the default heap limit on {gpu.name}."
    )
    limit = rules.minimum_limit(threads, block_size)
    cost = gpu.heap_cost(limit)
    available = max(gpu.regions()) - rules.module_bytes
    if cost > available:
        verdict = f"Their heap does not fit: it needs more than the {_with_bytes(available)} that can be allocated."
        return markup.paragraphs([at_default, verdict, "Allocate fewer or smaller blocks at once."])
    parts = {"your blocks": requested, "heap overhead": limit - requested, "page rounding": cost - limit}
    verdict = f"A heap for all of them costs {_with_bytes(cost)}, from the first kernel that calls malloc."
    return markup.joined(
        markup.paragraphs([at_default, verdict]),
        markup.bar(parts, f"Predicted minimum limit: {limit:,} B"),
        markup.code(f"cudaDeviceSetLimit(cudaLimitMallocHeapSize, {limit});"),
    )


def _with_bytes(size: int) -> str:
    """Write a size as `1.95 GiB (2,097,152,000 B)`."""
    return f"{format_size(size)} ({size:,} B)" if size >= 1024 else f"{size:,} B"
