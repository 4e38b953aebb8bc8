"""The largest n whose buffers fit."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from ...device import driver
from ...device.allocators import ALLOCATORS
from ...device.backends.base import SHARED_FRACTION
from ...device.devices import DeviceInfo
from ...device.profiles import profile
from ...device.sharing import require_alone
from ...device.workers import Session
from ...model.errors import InputError, RunError
from ...model.pytorch import with_pytorch
from ...model.reading import paused_collector
from ...model.sizes import exact_size, format_size, parse_count, round_up
from ...plots import markup
from ...plots.answer import Answer, Row, Table
from .allocate import allocates, buffers, require_few
from .memory import Memory
from .plan_file import Demand, Request
from .pricing import Outcome, Pricing

NAMED_BUFFERS = 5  # in the bar
SIZES = "cost_bytes", "left_bytes", "short_bytes", "host_bytes", "overhead_bytes"
JSON_ATTRIBUTES = "n", "fits", *SIZES, "allocator", "buffers", "flat", "notes"


class Plan(Answer):
    """`n` is None for a plan with nothing per item, and 0 where no n fits. The sizes are those at `shown_n`."""

    def __init__(
        self, target: DeviceInfo, demand: Demand, memory: Memory, pricing: Pricing, n: int | None, overhead_bytes: int
    ) -> None:
        self.target, self._demand, self._memory, self.pricing = target, demand, memory, pricing
        self.spec, self.profile, self.notes = demand.spec, memory.profile, memory.notes
        self.allocator, self.available_bytes = self.spec.allocator, pricing.available_bytes
        self.n, self.shown_n, self.overhead_bytes = n, n or self.spec.multiple_of, overhead_bytes
        self._requests, self._outcome = pricing.requests(self.shown_n), pricing.at(self.shown_n)
        self.fits, self.cost_bytes = self._outcome.fits, self._outcome.cost_bytes
        self.left_bytes, self.short_bytes = self._outcome.left_bytes, self._outcome.short_bytes
        listed = zip(self.spec.buffers, self._requests, strict=False)
        self.host_bytes = sum(request.size * request.copies for buffer, request in listed if buffer.host_copy)
        self._limits = {name: getattr(self.spec, name) for name in pricing.limit_costs}
        self._proof: dict[str, bool | None] = {}

    def at(self, n: int | float | str) -> Outcome:
        """The cost at any n, and the reason where it does not fit."""
        n = parse_count(n)
        if n < 0:
            raise InputError(f"n must be 0 or more, not {n:,}")
        return self.pricing.at(n)

    @cached_property
    def buffers(self) -> list[Row]:
        """Each buffer's request and the drop in free memory that it causes."""
        requests = [Request(name, size) for name, size in self._limits.items()] + self._requests
        costs = [*self.pricing.limit_costs.values(), *self._outcome.costs]
        return [
            {"name": name, "size_bytes": size, "count": count, "requested_bytes": size * count, "cost_bytes": cost}
            for (name, size, count, *_), cost in zip(requests, costs, strict=True)
        ]

    @cached_property
    @paused_collector()
    def flat(self) -> dict[str, Any] | None:
        """One flat allocation's n, size and aligned offsets, where it would fit more."""
        pricing = Pricing(self.spec, self._memory, lambda n: [_side_by_side(self.pricing.requests(n))[0]])
        failing_n = (self.n or 0) + self.spec.multiple_of
        if self._demand.ffts_grow or self.pricing.fits(failing_n) or not pricing.fits(failing_n):
            return None
        n = pricing.largest_n() if self._demand.grows else None
        whole, offsets = _side_by_side(self.pricing.requests(n or failing_n))
        return {"n": n, "size_bytes": whole.padded_size, "offsets": offsets}

    def verify(self, allow_fill: bool = False) -> dict[str, bool | None]:
        """Allocate the plan in a worker process; with no reserve, show that the next n runs out of memory."""
        if not self.target.simulated and self.target.ordinal in driver.active_ordinals():
            raise InputError("this process has a CUDA context, so a worker's would not fit beside it: use allocate()")
        require_few(self._requests)
        fits = self.pricing.fits_without_pool_limit  # a worker's pool has none
        sizes, next_n = [self.shown_n], self.shown_n + self.spec.multiple_of
        if self.n and not self.spec.reserve and not fits(next_n):
            sizes.append(next_n)
        allocator = self._worker_allocator()
        with Session(self.target, allow_fill=allow_fill, processes=len(sizes), allocators=[allocator]) as session:
            found = {n: session.run(allocates, allocator, self._limits, self.pricing.requests(n)) for n in sizes}
        as_predicted = all(found[n] == fits(n) for n in sizes)
        self._proof = {
            "allocates": found[self.shown_n],
            "next_allocates": found.get(next_n),
            "as_predicted": as_predicted,
        }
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
            raise RunError(self.verdict()[0])
        require_few(self._requests)
        if not allow_fill and self.cost_bytes > self.available_bytes // SHARED_FRACTION:
            require_alone(self.target)
        return buffers(self.spec, self._requests, self.target.ordinal, self.cost_bytes)

    def _sentence(self, outcome: Outcome) -> str:
        subject = "The plan" if self.n is None else f"n = {outcome.n:,}"
        where = f"on {self.target.name} with {self.allocator}"
        if not outcome.fits:
            return f"{subject} does not fit {where}, by {exact_size(outcome.short_bytes)}: {outcome.reason}."
        cost, left = format_size(outcome.cost_bytes), format_size(outcome.left_bytes)
        return f"{subject} fits {where}: it costs {cost} and leaves {left}."

    def verdict(self) -> list[str]:
        lines = [self._sentence(self._outcome)]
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

    def bar(self, n: int, scale: int = 0, titled: bool = True) -> markup.Html:
        """The GPU filling up at this n. `scale` is the size that fills the width."""
        outcome, reserve = self.at(n), self.spec.reserve
        if outcome.fits:
            parts = dict(self.pricing.limit_costs)
            for request, cost in zip(self.pricing.requests(n)[:NAMED_BUFFERS], outcome.costs, strict=False):
                parts[f"“{request.name}”"] = cost
            parts["other buffers"] = sum(outcome.costs[NAMED_BUFFERS:])
            parts |= {"reserve": reserve, "left": outcome.left_bytes - reserve}
        else:
            parts = {"what fits": outcome.cost_bytes + reserve - outcome.short_bytes, "short": outcome.short_bytes}
        return markup.bar(parts, self._sentence(outcome) if titled else "", max(scale, sum(parts.values())))

    def figure(self) -> markup.Html:
        return self.bar(self.shown_n, titled=False)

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
        found = {name: getattr(self, name) for name in JSON_ATTRIBUTES} | {
            "reserve_bytes": self.spec.reserve,
            "origin": "predicted",
            "exact": self.profile.exact(self.allocator),
            "basis": self.profile.accuracy(self.allocator),
            "simulated": self.target.simulated,
        }
        if self._proof:
            found |= {"verified": self._proof["as_predicted"], "proof": self._proof}
        return found


def _side_by_side(requests: list[Request]) -> tuple[Request, list[Row]]:
    """One request that holds all the buffers and so wastes no page tails, and each buffer's place in it."""
    offsets, end = [], 0
    for request in requests:
        end, stride = round_up(end, request.alignment), round_up(request.size, request.alignment)
        offsets.append({"name": request.name, "offset_bytes": end, "stride_bytes": stride})
        end += stride * request.copies
    return Request("flat", end, 1, max(request.alignment for request in requests)), offsets
