"""A plan as a bar."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...plots import markup
from ...plots.rendering import Html
from .outcome import Outcome

if TYPE_CHECKING:
    from .answer import Plan

NAMED_BUFFERS = 5


def plan_bar(plan: Plan, n: int, scale: int = 0) -> Html:
    """The card filling up at this n, with the exact bytes and the reason where it does not fit."""
    outcome = plan.at(n)
    subject = "the plan" if plan.n is None else f"n = {n:,} (at most {plan.n:,})"
    verdict = "fits" if outcome.fits else "does not fit"
    if outcome.fits:
        detail = f"It costs {outcome.cost_bytes:,} B and leaves {outcome.left_bytes:,} B."
    else:
        detail = f"It is {outcome.short_bytes:,} B short: {outcome.reason}."
    parts = _parts(plan, outcome)
    bar = markup.bar(parts, f"{plan.profile.name}: {subject} {verdict}", max(scale, sum(parts.values())))
    return markup.joined(bar, markup.paragraphs([detail]))


def _parts(plan: Plan, outcome: Outcome) -> dict[str, int]:
    if not outcome.fits:
        needed = outcome.cost_bytes + plan.spec.reserve
        return {"what there is room for": needed - outcome.short_bytes, "short": outcome.short_bytes}
    parts: dict[str, int] = {item.name: item.cost_bytes for item in plan.pricing.setup}
    names = plan.pricing.blocks(outcome.n).names[:NAMED_BUFFERS]
    for name, cost in zip(names, outcome.costs, strict=False):
        parts[f"“{name}”"] = cost
    parts["other buffers"] = sum(outcome.costs[NAMED_BUFFERS:])
    parts["reserve"] = plan.spec.reserve
    parts["left"] = outcome.left_bytes - plan.spec.reserve
    return parts
