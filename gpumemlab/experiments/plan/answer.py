"""The largest n whose buffers fit."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import asdict
from functools import cached_property
from typing import Any

from ...device.base import SHARED_FRACTION
from ...device.sharing import require_alone
from ...device.targets import Target
from ...model.errors import InputError, RunError
from ...model.sizes import format_size, parse_count
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from .allocate import buffers
from .bar import plan_bar
from .flat import flat_alternative
from .outcome import Outcome, outcome_at
from .pricing import Pricing
from .verify import Proof, prove, require_few


class Plan(Answer):
    """`n` is None for a plan with nothing per item, and 0 where no n fits. The sizes are those at `shown_n`."""

    def __init__(self, target: Target, pricing: Pricing) -> None:
        self.target, self.pricing = target, pricing
        self.spec, self.profile, self.notes = pricing.spec, pricing.room.profile, pricing.room.notes
        self.allocator = pricing.room.allocator
        self.room_bytes = sum(self.profile.regions(pricing.room.free_bytes))

        self.n = pricing.solve() if pricing.demand.grows else None
        self.shown_n = self.n or self.spec.multiple_of
        self._outcome = self.at(self.shown_n)
        self.fits = self._outcome.fits
        self.cost_bytes = self._outcome.cost_bytes
        self.left_bytes = self._outcome.left_bytes
        self.short_bytes = self._outcome.short_bytes
        self.host_bytes = pricing.demand.host_bytes(self.shown_n)
        self._proof: Proof | None = None

    def at(self, n: int | float | str) -> Outcome:
        """The cost at any n, and the reason where it does not fit."""
        n = parse_count(n)
        if n < 0:
            raise InputError(f"n must be 0 or more, not {n:,}")
        return outcome_at(self.pricing, n)

    @cached_property
    def buffers(self) -> list[Row]:
        """Each buffer's request and the drop in free memory that it causes."""
        blocks = self.pricing.blocks(self.shown_n)
        rows = [_row(item.name, item.limit_bytes, 1, item.cost_bytes) for item in self.pricing.setup]
        return rows + list(map(_row, blocks.names, blocks.sizes, blocks.counts, self._outcome.costs))

    @cached_property
    def flat(self) -> dict[str, Any] | None:
        """One flat allocation's n, size and aligned offsets, where it would fit more."""
        if self.pricing.ffts_grow or (self.n is None and self.fits):
            return None
        return flat_alternative(self.pricing, failing_n=(self.n or 0) + self.spec.multiple_of)

    def verify(self, allow_fill: bool = False) -> dict[str, bool | None]:
        """Allocate the plan in a worker process; with no reserve, show that the next n is refused too."""
        next_n = self.n + self.spec.multiple_of if self.n and not self.spec.reserve else None
        self._proof = prove(self.target, self.pricing, self.shown_n, next_n, allow_fill)
        return asdict(self._proof)

    def allocate(self, allow_fill: bool = False) -> AbstractContextManager[dict[str, Any]]:
        """The buffers by name, as CuPy byte arrays (a list of them for a counted buffer): all of them or none."""
        if self.target.simulated:
            raise InputError(f"this plan is for {self.target.spec}; plan for a real GPU to allocate it")
        if not self.fits:
            raise RunError(self._verdict())
        require_few(self.pricing.blocks(self.shown_n))
        if not allow_fill and self.cost_bytes > self.room_bytes // SHARED_FRACTION:
            require_alone(self.target)
        return buffers(self.pricing, self.shown_n, self.target.ordinal)

    def _verdict(self) -> str:
        where = f"on {self.profile.name} with {self.allocator}"
        if not self.fits:
            subject = "The plan does not fit" if self.n is None else f"Not even n = {self.shown_n:,} fits"
            return f"{subject} {where}, by {format_size(self.short_bytes)}: {self._outcome.reason}."
        subject = "The plan" if self.n is None else f"n = {self.n:,}"
        verdict = f"{subject} fits {where}: it costs {format_size(self.cost_bytes)}"
        verdict += f" and leaves {format_size(self.left_bytes)}"
        if self.spec.reserve:
            verdict += f", of which {format_size(self.spec.reserve)} is the reserve"
        return f"{verdict}."

    def sentences(self) -> list[str]:
        lines = [self._verdict()]
        if self._proof:
            lines.append(self._proof.sentence(self.target.simulated))
        if self.host_bytes:
            lines.append(f"The host copies need {format_size(self.host_bytes)} of host memory.")
        if self.flat:
            more = "" if self.n is None else f" n = {self.flat['n']:,}"
            lines.append(f"One flat allocation of {self.flat['size_bytes']:,} B would fit{more}, at the offsets below.")
        return [*lines, *self.notes, self.profile.accuracy(self.allocator)]

    def figure(self) -> Html:
        return plan_bar(self, self.shown_n)

    def listings(self) -> list[list[Row]]:
        return [self.buffers, self.flat["offsets"] if self.flat else []]

    def to_dict(self) -> dict[str, Any]:
        found = {
            "n": self.n,
            "fits": self.fits,
            "cost_bytes": self.cost_bytes,
            "left_bytes": self.left_bytes,
            "short_bytes": self.short_bytes,
            "host_bytes": self.host_bytes,
            "reserve_bytes": self.spec.reserve,
            "allocator": self.allocator,
            "buffers": self.buffers,
            "flat": self.flat,
            "notes": self.notes,
            "origin": "predicted",
            "exact": self.profile.exact(self.allocator),
            "basis": self.profile.accuracy(self.allocator),
            "simulated": self.target.simulated,
        }
        if self._proof:
            found |= {"verified": self._proof.as_predicted, "proof": asdict(self._proof)}
        return found


def _row(name: str, size: int, count: int, cost: int) -> Row:
    return {"name": name, "size_bytes": size, "count": count, "requested_bytes": size * count, "cost_bytes": cost}
