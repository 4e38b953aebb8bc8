"""The largest n whose buffers fit."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cached_property, partial
from itertools import starmap
from typing import Any

from ...device import driver
from ...device.allocators import ALLOCATORS
from ...device.backends import SHARED_FRACTION
from ...device.profiles import profile
from ...device.sharing import require_alone
from ...device.workers import Session
from ...model.errors import InputError, RunError
from ...model.packing import Packed
from ...model.pytorch import with_pytorch
from ...model.reading import paused_collector
from ...model.search import largest
from ...model.sizes import MiB, exact_size, format_size, parse_count, round_up
from ...plots import markup
from ...plots.answer import Answer, Row, Table
from .allocate import allocates, buffers, require_few
from .memory import Memory
from .plan_file import Request
from .pricing import Pricing

SIZES = "cost_bytes", "left_bytes", "short_bytes", "host_bytes", "overhead_bytes"


class Plan(Answer):
    """The buffers at `shown_n`. `n` is the same, but None for a plan with nothing per item, and 0 where no n fits."""

    json_keys = "n", "fits", *SIZES, "allocator", "buffers", "flat", "notes"

    def __init__(self, pricing: Pricing, n: int | None, shown_n: int, overhead_bytes: int) -> None:
        self.pricing = pricing
        self.n = n
        self.shown_n = shown_n
        self.overhead_bytes = overhead_bytes
        memory = pricing.memory
        self.spec = memory.spec
        self.allocator = memory.spec.allocator
        self.target = memory.gpu
        self.profile = memory.profile
        self.notes = memory.notes
        self.available_bytes = memory.available_bytes
        self._requests = pricing.requests(shown_n)
        self.costs = memory.limit_costs + pricing.packed(shown_n).costs  # the drops in free memory
        self.cost_bytes = sum(self.costs)
        self.left_bytes = max(0, self.available_bytes - self.cost_bytes)  # with the reserve
        self.short_bytes, self.reason = self._shortfall(memory, pricing.packed(shown_n))
        self.fits = not self.short_bytes
        listed = zip(self.spec.buffers, self._requests, strict=False)
        self.host_bytes = sum(request.size * request.copies for buffer, request in listed if buffer.host_copy)
        self._proof: dict[str, bool | None] = {}

    def _shortfall(self, memory: Memory, packed: Packed) -> tuple[int, str]:
        """How many bytes are missing, and why."""
        needs = f"it costs {format_size(self.cost_bytes)}"
        if reserve := self.spec.reserve:
            needs += f" beside the reserve of {format_size(reserve)}"
        short = max(0, self.cost_bytes + reserve - self.available_bytes)
        over_limit = packed.pool_bytes - memory.pool_headroom_bytes
        if over_limit > short:
            return over_limit, f"the pool would grow by {format_size(packed.pool_bytes)}, past its limit"
        if short:
            return short, f"{needs}, and {format_size(self.available_bytes)} can be allocated"
        if packed.fits:
            return 0, ""
        too_little = largest(lambda more_bytes: not self.pricing.pack(self.shown_n, more_bytes).fits, guess=MiB)
        sizes = " and ".join(map(format_size, memory.regions))
        return too_little + 1, f"{needs}, and the GPU has regions of {sizes} that no buffer can span"

    def at(self, n: int | float | str) -> Plan:
        """The same buffers at any n. Where they do not fit, `reason` says why."""
        n = parse_count(n)
        if n < 0:
            raise InputError(f"n must be 0 or more, not {n:,}")
        return Plan(self.pricing, n, n, self.overhead_bytes)

    @cached_property
    def buffers(self) -> list[Row]:
        """Each buffer's request and the drop in free memory that it causes."""
        limits = starmap(Request, self.spec.limits.items())
        return [
            {
                "name": request.name,
                "size_bytes": request.size,
                "count": request.copies,
                "requested_bytes": request.size * request.copies,
                "cost_bytes": cost,
            }
            for request, cost in zip([*limits, *self._requests], self.costs, strict=True)
        ]

    @cached_property
    @paused_collector()
    def flat(self) -> dict[str, Any] | None:
        """One flat allocation's n, size and aligned offsets, where it would fit more."""
        pricing = Pricing(self.pricing.memory, lambda n: [_side_by_side(self.pricing.requests(n))[0]])
        failing_n = (self.n or 0) + self.spec.multiple_of
        if self.spec.ffts_grow or self.pricing.fits(failing_n) or not pricing.fits(failing_n):
            return None
        n = None if self.n is None else pricing.largest_n()
        whole, places = _side_by_side(self.pricing.requests(n or failing_n))
        offsets = [{"name": each.name, "offset_bytes": start, "stride_bytes": stride} for each, start, stride in places]
        return {"n": n, "size_bytes": whole.padded_size, "offsets": offsets}

    def verify(self, allow_fill: bool = False) -> dict[str, bool | None]:
        """Allocate the plan in a worker process; with no reserve, show that the next n runs out of memory."""
        if not self.target.simulated and self.target.ordinal in driver.active_ordinals():
            raise InputError("this process has a CUDA context, so a worker's would not fit beside it: use allocate()")
        require_few(self._requests)
        packed = self.pricing.packed  # and not `fits`, as a worker's pool has no limit
        next_n = self.shown_n + self.spec.multiple_of
        allocator = self._worker_allocator()
        with Session(self.target, allow_fill=allow_fill, processes=2, allocators=[allocator]) as session:
            attempt = partial(session.run, allocates, allocator, self.spec.limits)
            allocated = attempt(self._requests)
            next_allocated = None
            if self.n and not self.spec.reserve and not packed(next_n).fits:
                next_allocated = attempt(self.pricing.requests(next_n))
        as_predicted = allocated == packed(self.shown_n).fits and not next_allocated
        self._proof = {"allocates": allocated, "next_allocates": next_allocated, "as_predicted": as_predicted}
        return self._proof

    def _worker_allocator(self) -> str:
        """A worker takes none of the caller's settings, so it needs an allocator that has the plan's rules as it is."""
        untuned = with_pytorch(profile(self.target, self.allocator).allocators)
        for name in self.allocator, *ALLOCATORS:
            if untuned.get(name) == self.profile.rules(self.allocator):
                return name
        raise InputError("a worker cannot take this process's allocator settings: unset them, or use allocate()")

    def allocate(self, allow_fill: bool = False) -> AbstractContextManager[dict[str, Any]]:
        """The buffers by name, as CuPy byte arrays (a list of them for a counted buffer): all of them or none."""
        if self.target.simulated:
            raise InputError("this plan is for a simulated GPU: to allocate it, plan for a real one as it is")
        if not self.fits:
            raise RunError(self._sentence())
        require_few(self._requests)
        if not allow_fill and self.cost_bytes > self.available_bytes // SHARED_FRACTION:
            require_alone(self.target)
        return buffers(self.spec, self._requests, self.target.ordinal, self.cost_bytes)

    def _sentence(self) -> str:
        subject = "The plan" if self.n is None else f"n = {self.shown_n:,}"
        where = f"on {self.target.name} with {self.allocator}"
        if not self.fits:
            return f"{subject} does not fit {where}, by {exact_size(self.short_bytes)}: {self.reason}."
        cost = format_size(self.cost_bytes)
        left = format_size(self.left_bytes)
        return f"{subject} fits {where}: it costs {cost} and leaves {left}."

    def verdict(self) -> list[str]:
        lines = [self._sentence()]
        if proof := self._proof:
            verdict = "Verified" if proof["as_predicted"] else "NOT as predicted"
            outcome = "the plan allocates" if proof["allocates"] else "the plan runs out of memory"
            if proof["next_allocates"] is not None:
                outcome += ", and the next n allocates" if proof["next_allocates"] else ", and the next n does not"
            where = "simulator" if self.target.simulated else "GPU"
            lines.append(f"{verdict} on the {where}: {outcome}.")
        if self.host_bytes:
            lines.append(f"The host copies need {format_size(self.host_bytes)} of host memory.")
        return lines

    def bar(self, n: int, scale: int = 0) -> markup.Html:
        """The GPU filling up at any n, under its verdict. `scale` is the size that fills the width."""
        at_n = self if self.n is None else self.at(n)
        parts = {
            "the plan": at_n.cost_bytes - at_n.short_bytes,
            "reserve": self.spec.reserve,
            "left": at_n.left_bytes - self.spec.reserve if at_n.fits else 0,
            "short": at_n.short_bytes,
        }
        return markup.bar(parts, at_n._sentence(), max(scale, sum(parts.values())))

    def tables(self) -> list[Table]:
        tables = [Table(self.buffers)]
        if flat := self.flat:
            more = f" n = {flat['n']:,}" if flat["n"] else ""
            title = f"One flat allocation of {flat['size_bytes']:,} B would fit{more}, at these offsets"
            tables.append(Table(flat["offsets"], title, exact=True))
        return tables

    def caveats(self) -> list[str]:
        return [*self.notes, self.profile.accuracy(self.allocator)]

    def to_dict(self) -> dict[str, Any]:
        found = super().to_dict() | {
            "reserve_bytes": self.spec.reserve,
            "origin": "predicted",
            "exact": self.profile.exact(self.allocator),
            "basis": self.profile.accuracy(self.allocator),
            "simulated": self.target.simulated,
        }
        if self._proof:
            found |= {"verified": self._proof["as_predicted"], "proof": self._proof}
        return found


def _side_by_side(requests: list[Request]) -> tuple[Request, list[tuple[Request, int, int]]]:
    """One request that holds all the buffers and so wastes no page tails, and each buffer's offset and stride in it."""
    places = []
    end = 0
    for request in requests:
        start = round_up(end, request.alignment)
        stride = round_up(request.size, request.alignment)
        places.append((request, start, stride))
        end = start + stride * request.copies
    return Request("flat", end, 1, max(request.alignment for request in requests)), places
