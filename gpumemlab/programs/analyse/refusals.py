"""Why a request was refused: the memory was in use, or it was held and of no use."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ...model.sizes import MAX_BYTES, MiB, format_size
from ...model.trace import Refusal
from .wording import at_line

# Every pool has some slack. Below this share of what it holds, winning all of it back would only delay the refusal.
LEAST_SLACK_SHARE = 0.05

# The driver keeps back up to this much of what it calls free, and rounds a request up by up to this much.
DRIVER_MARGIN_BYTES = 24 * MiB


def is_impossible(request: Refusal) -> bool:
    return request.size > MAX_BYTES


@dataclass(frozen=True)
class Refused:
    request: Refusal
    live_bytes: int  # asked for and not yet freed, at that moment
    held_bytes: int  # by the allocator
    held_is_recorded: bool = False

    @property
    def slack_bytes(self) -> int:
        return max(0, self.held_bytes - self.live_bytes)

    @property
    def driver_had_room(self) -> bool:
        return (self.request.free_bytes or 0) >= self.request.size + DRIVER_MARGIN_BYTES

    @property
    def cause(self) -> str:
        if is_impossible(self.request):
            return "bad-size"
        free = 0 if self.driver_had_room else self.request.free_bytes or 0
        would_have_fitted = self.request.size <= self.slack_bytes + free
        much_slack = self.slack_bytes > LEAST_SLACK_SHARE * self.held_bytes
        return "fragmentation" if would_have_fitted and much_slack else "shortage"

    def why(self) -> str:
        """A clause to follow a colon."""
        if is_impossible(self.request):
            return "no GPU has that much, so the size is negative or has overflowed"
        figures = [f"{format_size(self.live_bytes)} was in use"]
        if self.slack_bytes >= MiB:
            origin = "" if self.held_is_recorded else "a predicted "
            figures.append(f"{origin}{format_size(self.slack_bytes)} more was held in gaps, rounding and cache")
        if self.request.free_bytes is not None:
            figures.append(f"{format_size(self.request.free_bytes)} was free")
        text = ", ".join(figures)
        if self.driver_had_room:
            return f"{text}. The driver had room, so a limit on the pool or on one block's size stopped it"
        if self.cause == "fragmentation":
            return f"{text}. That is room enough, but not in one piece"
        return text

    def sentence(self) -> str:
        request = f"Its request for {format_size(self.request.size)}{at_line(self.request.where)}"
        return f"{request} was refused: {self.why()}."

    def to_dict(self) -> dict[str, Any]:
        return {
            "size_bytes": self.request.size,
            "where": self.request.where,
            "after_events": self.request.event,
            "live_bytes": self.live_bytes,
            "held_bytes": self.held_bytes,
            "free_bytes": self.request.free_bytes,
            "cause": self.cause,
        }
