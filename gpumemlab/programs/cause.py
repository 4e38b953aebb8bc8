"""The one rule that names the cause of a failed allocation, for messages and recordings alike."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ..model.sizes import GiB, MiB
from ..model.sizes import format_size as size

IMPOSSIBLE_BYTES = 1 << 40
IMPOSSIBLE_GPUS = 100  # a request for this many times the GPU's memory is a wrong size too
CONTEXT_BYTES = GiB  # the most that a context usually takes, with the kernels of cuBLAS and cuDNN loaded
TOLERANCE = 0.02  # figures are rounded, and read at different moments
LIMIT_SHARE = 0.99  # this near a limit counts as reaching it, since pools grow in steps
CLEARLY_MORE = 1.05
USUAL_CACHE_SHARE = 0.01  # of a pool: every pool has this much in gaps
LARGE_SHARE = 0.05  # of the GPU

# The parts of a GPU's memory. Figures that cannot tell two parts apart give them as one.
ALLOCATED = "allocated"
CACHED = "reserved but unallocated"
OUTSIDE = "this process outside the pool"
OTHERS = "other processes"
OUTSIDE_OR_OTHERS = "other processes or outside the pool"
NOT_ALLOCATED = "cached, other processes or outside the pool"
THIS_PROCESS = "this process"
IN_USE = "in use"
FREE = "free"

CAUSE_OF_PART = {
    CACHED: "fragmentation",
    OUTSIDE: "outside-pool",
    OTHERS: "other-process",
    OUTSIDE_OR_OTHERS: "other-process",
    NOT_ALLOCATED: "other-process",
}


@dataclass(frozen=True)
class Figures:
    """The state of a GPU when an allocation failed, in bytes. None stands for a figure that is not known."""

    request: int | None = None
    segment: int | None = None  # what a pool asks of the driver for this request, if that is more
    total: int | None = None
    free: int | None = None
    allocated: int | None = None
    reserved: int | None = None  # the whole pool, allocated or not
    limit: int | None = None  # the most that the pool may reserve
    process: int = 0  # all that this process uses, or 0 if that is not known
    private_pools: int = 0  # idle in PyTorch's private pools, and counted in `allocated`

    @property
    def pool(self) -> int:
        """The least that the pool has reserved."""
        return self.reserved or self.allocated or 0

    def contradiction(self) -> str:
        """Says which figures cannot both be true, if any."""
        if 0 < self.process < self.pool * (1 - TOLERANCE):
            return "the pool is larger than its process"
        if self.reserved is not None and (self.allocated or 0) > self.reserved * (1 + TOLERANCE):
            return "more is allocated than the pool has reserved"
        if self.total is None or self.free is None:
            return ""
        spilled = self.pool > self.total and self.free < self.total / 10
        if self.free + max(self.pool, self.process) > self.total * (1 + TOLERANCE) and not spilled:
            return "what is free and what is in use add up to more than the GPU has"
        return ""

    def parts(self) -> dict[str, int]:
        """The GPU's memory, split as finely as the figures allow. Without a total, only the pool's parts have sizes."""
        if self.free is None or self.contradiction() or self.pool > (self.total or self.pool):
            return {}
        rest = max(0, (self.total or 0) - self.free - self.pool)
        own_rest = min(rest, max(0, self.process - self.pool))
        if self.allocated is None and not self.process:
            parts = {IN_USE: rest + self.pool}
        elif self.allocated is None:
            parts = {THIS_PROCESS: own_rest, OTHERS: rest - own_rest}
        elif self.reserved is None:
            parts = {ALLOCATED: self.allocated, NOT_ALLOCATED: rest}
        else:
            parts = {
                ALLOCATED: max(0, self.allocated - self.private_pools),
                CACHED: max(0, self.reserved - self.allocated),
            }
            if self.process or self.private_pools:
                parts[OUTSIDE] = own_rest + self.private_pools
            parts[OTHERS if self.process else OUTSIDE_OR_OTHERS] = rest - own_rest
        return parts | {FREE: self.free}


@dataclass(frozen=True)
class Verdict:
    cause: str
    evidence: str  # whole sentences
    also: Sequence[str] = ()  # further causes, whose fixes would help too


def is_impossible(request: int, total: int | None = None) -> bool:
    """Whether a size is negative or has overflowed."""
    return not 0 <= request < IMPOSSIBLE_BYTES or bool(total and request > IMPOSSIBLE_GPUS * total)


def find_cause(figures: Figures) -> Verdict:
    """The first rule that holds gives the cause."""
    request, total, free, pool = figures.request, figures.total, figures.free, figures.pool
    if request is None:
        return Verdict("unknown", "An allocation failed, but neither its size nor the free memory is given.")
    asked = f"A request for {size(request)}"
    if is_impossible(request, total):
        return Verdict("bad-size", f"{asked} comes from a wrong size, not from a full GPU.")
    if contradiction := figures.contradiction():
        return Verdict("unknown", f"{asked} failed, but the figures cannot be right: {contradiction}.")
    if total and pool > total:
        evidence = f"The pool has {size(pool)} on a GPU of {size(total)}: the rest is in host memory."
        return Verdict("spill", evidence, also=["shortage"])
    if total and request > total:
        return Verdict("shortage", f"{asked} is more than the GPU's {size(total)}.")
    if figures.limit and figures.allocated is not None and total is None and figures.reserved is None:
        return _in_fixed_pool(request, figures.allocated, figures.limit)

    needed = figures.segment or request
    if capped := _at_limit(needed, figures):
        return capped
    if free is None:
        beside = f" with {size(pool)} in the pool" if pool else ""
        return Verdict("unknown", f"{asked} failed{beside}. Nothing shows what was free, or who used the rest.")
    # The last of a GPU's free memory cannot be allocated, least of all on Windows.
    nearly_full_below = min(total / 10, 2 * GiB) if total else GiB
    if free >= max(nearly_full_below, needed * CLEARLY_MORE):
        return Verdict("refused-with-room", f"{asked} failed although {size(free)} was free.")
    return _by_parts(request, needed, free, figures)


def _in_fixed_pool(request: int, allocated: int, limit: int) -> Verdict:
    """XLA prints only its pool, which by default is all that it could get of the GPU."""
    evidence = f"A request for {size(request)} failed with {size(allocated)} allocated in a pool of {size(limit)}."
    share = (allocated + request) / limit
    if share < 0.5:
        return Verdict("unknown", f"{evidence} Nothing shows why the pool could not grow to that size.")
    if share < LIMIT_SHARE:
        return Verdict("fragmentation", evidence)
    set_by_hand = limit % (128 * MiB) == 0 or limit % (100 * MiB) == 0
    return Verdict("cap" if set_by_hand else "shortage", evidence)


def _at_limit(needed: int, figures: Figures) -> Verdict | None:
    limit = figures.limit
    used = figures.pool or figures.process  # a message may be cut before the pool's figures
    if limit is None or used + needed < limit * LIMIT_SHARE:
        return None
    if figures.total and limit > figures.total * LIMIT_SHARE:
        return None
    evidence = f"{size(used)} was reserved and {size(needed)} more was needed, against a limit of {size(limit)}."
    if figures.free is not None and figures.free < needed:
        return Verdict("cap", f"{evidence} Raising it is not enough: {size(figures.free)} was free.", ["shortage"])
    return Verdict("cap", evidence)


def _by_parts(request: int, needed: int, free: int, figures: Figures) -> Verdict:
    """The cause is the largest part that is more than usual, and would have covered the shortfall."""
    shortfall = needed - free
    segment = f" (a segment of {size(needed)})" if needed > request * CLEARLY_MORE else ""
    outcome = f": {size(shortfall)} short" if shortfall > 0 else ", not all of which can be allocated"
    evidence = f"{size(request)} was requested{segment} with {size(free)} free{outcome}."

    parts = figures.parts()
    enough = {
        part: held
        for part, held in parts.items()
        if part in CAUSE_OF_PART and held >= shortfall and held > _usual_bytes(part, figures, shortfall)
    }
    if not enough:
        if figures.allocated:
            evidence += f" The program had {size(figures.allocated)} allocated."
        if parts.get(CACHED, 0) >= shortfall > 0:
            evidence += " What was reserved beyond that is only the usual gaps of a pool."
        return Verdict("shortage", evidence)

    blamed = sorted(enough, key=enough.__getitem__, reverse=True)
    named = "; or ".join(f"{part} ({size(enough[part])})" for part in blamed)
    evidence += f" This would have covered it: {named}."
    if blamed == [NOT_ALLOCATED] and enough[NOT_ALLOCATED] < (figures.total or 0) / 2:
        return Verdict("unknown", f"{evidence} Nothing shows which of the three it is.")
    cause, *also = [CAUSE_OF_PART[part] for part in blamed]
    return Verdict(cause, evidence, also)


def _usual_bytes(part: str, figures: Figures, shortfall: int) -> float:
    """How much of a part any job has. Winning that back would only put off the failure."""
    if part == CACHED and shortfall > 0:
        return figures.pool * USUAL_CACHE_SHARE
    large = max(GiB, (figures.total or 0) * LARGE_SHARE)
    return large if part in (CACHED, OTHERS) else large + CONTEXT_BYTES
