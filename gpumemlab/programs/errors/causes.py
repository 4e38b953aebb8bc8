"""From a failure's figures to its cause."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...model.sizes import GiB, MiB, round_up
from ...model.sizes import format_size as size
from .account import CACHED, CONTEXT_BYTES, NOT_LIVE, OTHERS, OUTSIDE, OUTSIDE_OR_OTHERS, Account, account_of
from .failures import Failure

ABSURD_BYTES = 1 << 40
ABSURD_HOST_BYTES = 1 << 50  # a host can have terabytes
ABSURD_CARDS = 100
LIMIT_SHARE = 0.99  # this near counts as equal: figures are rounded, and pools grow in steps
CLEARLY_MORE = 1.05
CACHE_SHARE = 0.01  # of the pool; less is the waste of any pool
LARGE_SHARE = 0.05  # of the card
CAUSES = {
    CACHED: "fragmentation",
    OUTSIDE: "outside-pool",
    OTHERS: "other-process",
    OUTSIDE_OR_OTHERS: "other-process",
    NOT_LIVE: "other-process",
}


@dataclass(frozen=True)
class Verdict:
    cause: str
    evidence: str
    also: list[str] = field(default_factory=list)  # further causes, whose cures would help too


def judge(failure: Failure) -> Verdict:
    """The first rule that holds."""
    form, request, account = failure.form, failure.request, account_of(failure)
    if request is not None and _absurd(request, account.total, form.cause == "host-memory"):
        return Verdict("bad-size", f"A request for {size(request)} comes from a wrong size, not from a full card.")
    if form.cause:
        return Verdict(form.cause, form.why + _asked_and_available(failure))
    if request is None:
        return Verdict("unknown", "The message says that an allocation failed, but not of what size.")
    if contradiction := account.contradiction():
        return Verdict("unknown", f"{size(request)} was refused, but the figures cannot be right: {contradiction}.")
    if account.total and account.pool > account.total:
        held = f"The pool holds {size(account.pool)} on a card of {size(account.total)}"
        return Verdict("spill", f"{held}: the rest is in host memory.", also=["shortage"])
    if account.total and request > account.total:
        return Verdict("shortage", f"The {size(request)} requested is more than the card's {size(account.total)}.")
    needed = _torch_segment(request) if form.library == "torch" else request
    only_a_pool = account.total is None and account.reserved is None
    if only_a_pool and account.limit and account.live is not None:
        return _in_fixed_pool(request, account.live, account.limit)
    if capped := _at_limit(needed, account):
        return capped
    if account.free is None:
        held = f" with {size(account.pool)} in the pool" if account.pool else ""
        unsaid = "the message does not say what was free or who held the rest"
        return Verdict("unknown", f"{size(request)} was refused{held}; {unsaid}.")
    if _has_room(needed, account.free, account.total):
        room = f"{size(account.free)} was free, ample for the {size(request)} requested"
        return Verdict("refused-with-room", f"{room}: the card's memory is not what ran out.")
    verdict = _by_parts(request, needed, account.free, account)
    usually_says_live = any("{live}" in detail for detail in form.details)
    if usually_says_live and account.live is None and verdict.cause == "shortage":
        return Verdict("unknown", f"{size(request)} was refused; the message ends before it says what the pool held.")
    return verdict


def _absurd(request: int, total: int | None, on_host: bool) -> bool:
    if request < 0 or request >= (ABSURD_HOST_BYTES if on_host else ABSURD_BYTES):
        return True
    return request > ABSURD_CARDS * total if total else False


def _asked_and_available(failure: Failure) -> str:
    if failure.request is None:
        return ""
    if "available" in failure.figures:
        return f" {size(failure.request)} was needed, and {size(failure.figures['available'])} available."
    return f" {size(failure.request)} was requested."


def _torch_segment(request: int) -> int:
    """What PyTorch asks the driver for. Importing `TORCH` for this would slow the command by half."""
    if MiB < request < 10 * MiB:
        return 20 * MiB
    return round_up(request, 2 * MiB)


def _in_fixed_pool(request: int, live: int, limit: int) -> Verdict:
    """XLA prints only its pool, which by default is what it could get of the card."""
    figures = f"{size(request)} was refused with {size(live)} live in a pool of at most {size(limit)}"
    if live + request < limit / 2:
        return Verdict("unknown", f"{figures}; the message does not say why the pool could not grow.")
    if live + request < limit * LIMIT_SHARE:
        return Verdict("fragmentation", f"{figures}: the room is there, but not in one piece.")
    set_by_hand = limit % (128 * MiB) == 0 or limit % (100 * MiB) == 0
    return Verdict("cap" if set_by_hand else "shortage", f"{figures}.")


def _at_limit(needed: int, account: Account) -> Verdict | None:
    limit = account.limit
    held = account.pool or account.own or 0  # a message may be cut before the pool's figures
    wanted = held + needed
    if limit is None or wanted < limit * LIMIT_SHARE:
        return None
    if account.total and limit > account.total * LIMIT_SHARE:
        return None
    asked = f"{size(held)} held + {size(needed)} requested = {size(wanted)}"
    evidence = f"{asked}, against a limit of {size(limit)}."
    if account.free is not None and account.free < needed:
        return Verdict(
            "cap", f"{evidence} Raising it is not enough: only {size(account.free)} was free.", also=["shortage"]
        )
    return Verdict("cap", evidence)


def _has_room(needed: int, free: int, total: int | None) -> bool:
    """The last of a card's free memory cannot be allocated, least of all on Windows."""
    nearly_full_below = min(total / 10, 2 * GiB) if total else GiB
    return free >= nearly_full_below and free >= needed * CLEARLY_MORE


def _by_parts(request: int, needed: int, free: int, account: Account) -> Verdict:
    """The cause is the largest part that is more than usual, and would have covered the shortfall."""
    shortfall = needed - free
    if shortfall > 0:
        rounded = f" (a segment of {size(needed)})" if needed > request * CLEARLY_MORE else ""
        sentences = [f"{size(request)} was requested{rounded} with {size(free)} free: {size(shortfall)} short."]
    else:
        sentences = [f"{size(request)} was requested with only {size(free)} free, not all of which can be allocated."]

    parts = {name: held for name, held in account.parts().items() if name in CAUSES and _notable(name, held, account)}
    covering = sorted((name for name in parts if parts[name] >= shortfall), key=parts.__getitem__, reverse=True)
    blamed = [name for name in covering if _large(name, parts[name], account, shortfall)]
    named = {name: f"{name} ({size(held)})" for name, held in parts.items()}
    if len(covering) > 1:
        sentences.append(f"Each of these would have covered it: {'; '.join(named[name] for name in covering)}.")
    elif covering:
        sentences.append(f"This would have covered it: {named[covering[0]]}.")
    elif parts and sum(parts.values()) >= shortfall:
        sentences.append(f"Only these together would have covered it: {'; '.join(named.values())}.")
    if account.graphs and OUTSIDE in covering:
        sentences.append(f"Outside the pool, {size(account.graphs)} lies idle in private pools such as CUDA graphs'.")

    if blamed == [NOT_LIVE] and account.total and parts[NOT_LIVE] < account.total / 2:
        return Verdict("unknown", " ".join([*sentences, "The message does not say which of the three it is."]))
    if covering and not blamed:
        sentences.append("That much overhead is normal, so the job itself is too large.")
    cause, *also = [CAUSES[name] for name in blamed] or ["shortage"]
    return Verdict(cause, " ".join(sentences), also)


def _notable(name: str, held: int, account: Account) -> bool:
    """Whether a part is worth naming: every process has a context, and the driver keeps a little of every card."""
    if name == CACHED:
        return held > 0
    if name == OTHERS:
        return held > (account.total or 0) / 100
    return held > CONTEXT_BYTES


def _large(name: str, held: int, account: Account, shortfall: int) -> bool:
    """Whether a part is large enough to be the cause."""
    if name == CACHED and shortfall > 0:
        return held >= account.pool * CACHE_SHARE
    beyond_context = held if name in (CACHED, OTHERS) else held - CONTEXT_BYTES
    return beyond_context >= max(GiB, (account.total or 0) * LARGE_SHARE)
