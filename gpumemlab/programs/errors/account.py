"""Who held the card's memory when a request was refused."""

from __future__ import annotations

from dataclasses import dataclass

from ...model.sizes import GiB, MiB
from ...model.sizes import format_size as size
from .failures import Failure

BOGUS_BYTES = 1 << 60  # WSL prints 2⁶⁴ B as a process's use, and pools print it for "no limit"
SMALLEST_CONTEXT_BYTES = 128 * MiB
CONTEXT_BYTES = GiB  # with the kernels of cuBLAS and cuDNN loaded
TOLERANCE = 0.02  # figures are rounded, and read at different moments

LIVE = "live"
CACHED = "cached"
OUTSIDE = "this process outside the pool"
OTHERS = "other processes"
OUTSIDE_OR_OTHERS = "other processes or outside the pool"
NOT_LIVE = "cached, other processes or outside the pool"
THIS_PROCESS = "this process"
IN_USE = "in use"
FREE = "free"


@dataclass(frozen=True)
class Account:
    """What a message says and implies; None where it does neither."""

    total: int | None
    free: int | None
    live: int | None
    reserved: int | None  # the pool: live and cached
    graphs: int  # idle in private pools, which PyTorch counts as live
    limit: int | None
    own: int | None  # held by this process

    @property
    def pool(self) -> int:
        """The least that the pool holds."""
        return self.reserved or self.live or 0

    def contradiction(self) -> str:
        """Which figures cannot both be true."""
        if self.own is not None and self.own < self.pool * (1 - TOLERANCE):
            return f"the pool holds {size(self.pool)} in a process of {size(self.own)}"
        if self.live and self.reserved is not None and self.live > self.reserved * (1 + TOLERANCE):
            return f"{size(self.live)} is live in a pool of {size(self.reserved)}"
        if self.total is None or self.free is None:
            return ""
        most = self.total * (1 + TOLERANCE)
        held = max(self.pool, self.own or 0)
        if self.free > most:
            return f"{size(self.free)} is free on a card of {size(self.total)}"
        spilled = self.pool > self.total and self.free < self.total / 10
        if self.free + held > most and not spilled:
            return f"{size(self.free)} is free and {size(held)} is held, on a card of {size(self.total)}"
        return ""

    def parts(self) -> dict[str, int]:
        """The card's total, split as finely as the figures allow; empty if they do not add up to it."""
        if not self.total or self.free is None or self.pool > self.total or self.contradiction():
            return {}
        rest = max(0, self.total - self.free - self.pool)
        if self.live is None and self.own is not None:
            own = min(rest, self.own)
            return {THIS_PROCESS: own, OTHERS: rest - own, FREE: self.free}
        if self.live is None:
            return {IN_USE: self.total - self.free, FREE: self.free}
        if self.reserved is None:
            return {LIVE: self.live, NOT_LIVE: rest, FREE: self.free}
        parts = {LIVE: max(0, self.live - self.graphs), CACHED: max(0, self.reserved - self.live)}
        if self.own is not None:
            outside = min(rest, max(0, self.own - self.pool))
            return parts | {OUTSIDE: outside + self.graphs, OTHERS: rest - outside, FREE: self.free}
        if self.graphs:
            parts[OUTSIDE] = self.graphs
        return parts | {OUTSIDE_OR_OTHERS: rest, FREE: self.free}


def account_of(failure: Failure) -> Account:
    figures = failure.form.implied | believable(failure.figures)
    total, free, used = figures.get("total"), figures.get("free"), figures.get("used")
    if used is not None and total is not None:
        free = max(0, total - used)
    elif used is not None and free is not None:
        total = used + free
    live, reserved = figures.get("live"), figures.get("reserved")
    if live is not None and "cached" in figures:
        reserved = live + figures["cached"]
    own = figures.get("own") or None  # a container may show 0
    pool = live if reserved is None else reserved
    if own is None and total is not None and free is not None and pool is not None:
        own = _own_among(failure.processes, total - free, pool)
    return Account(total, free, live, reserved, figures.get("graphs", 0), figures.get("limit"), own)


def believable(figures: dict[str, int]) -> dict[str, int]:
    """An absurd request is evidence; any other absurd figure stands for "unknown" or "no limit"."""
    return {name: value for name, value in figures.items() if name == "request" or 0 <= value < BOGUS_BYTES}


def _own_among(processes: list[int], used: int, pool: int) -> int | None:
    """In a container PyTorch does not know its own pid, and lists itself as "Process N"."""
    listed = [held for held in processes if 0 < held < BOGUS_BYTES]
    could_be_unlisted = used - sum(listed) >= pool + SMALLEST_CONTEXT_BYTES
    if not listed or could_be_unlisted:
        return None
    large_enough = [held for held in listed if held >= pool * (1 - TOLERANCE)]
    return min(large_enough, default=max(listed))
