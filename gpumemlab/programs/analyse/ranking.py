"""Which of PyTorch's allocator settings lets a trace run in the least memory."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ...model.replay import least_memory
from ...model.rules import Rules
from ...model.settings import ASYNC_BACKEND, VARIABLE, Settings
from ...model.sizes import format_size
from ...model.trace import Trace
from ...plots.answer import Answer, Row

CANDIDATES = (
    "",
    "expandable_segments:True",
    "max_split_size_mb:128",
    "max_split_size_mb:512",
    "roundup_power2_divisions:4",
    f"backend:{ASYNC_BACKEND}",
)
WORTHWHILE = 0.02  # a smaller saving is within the error of the prediction


@dataclass(frozen=True)
class Ranked:
    settings: Settings
    least_bytes: int

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def text(self) -> str:
        return self.settings.text


@dataclass(repr=False)
class Ranking(Answer):
    rows: list[Ranked]  # best first
    current: Ranked
    room_bytes: int | None = None  # the capacity asked about, or what the job had when it was refused

    @property
    def best(self) -> Ranked:
        return self.rows[0]

    @property
    def helps(self) -> bool:
        """Whether the best setting saves enough to trust, or at least gets the job past its refusal."""
        return self._saving(self.best) >= WORTHWHILE or (self._fits(self.best) and not self._fits(self.current))

    def sentences(self) -> list[str]:
        now = format_size(self.current.least_bytes)
        if not self.helps:
            return [f"No allocator setting helps: none takes {WORTHWHILE:.0%} off the {now} that it needs now."]
        best = self.best
        remedy = best.text or "Going back to PyTorch's default settings"
        lines = [f"{remedy} lowers the least memory from {now} to {format_size(best.least_bytes)}."]
        if self.room_bytes is not None:
            outcome = "within" if self._fits(best) else "still over"
            lines.append(f"That is {outcome} its room of {format_size(self.room_bytes)}.")
        if best.settings.expandable_segments:
            lines.append("PyTorch ignores that setting on Windows.")
        return [*lines, *best.settings.notes]

    def snippet(self) -> str:
        if not self.helps:
            return ""
        if not self.best.text:
            return f"unset {VARIABLE}"
        return f"export {VARIABLE}={shlex.quote(self.best.text)}"

    def listings(self) -> list[list[Row]]:
        return [
            [{"setting": row.name, "least_bytes": row.least_bytes, "change": self._change(row)} for row in self.rows]
        ]

    def to_dict(self) -> dict[str, Any]:
        return {"settings": [{"name": row.name, "least_bytes": row.least_bytes, "text": row.text} for row in self.rows]}

    def _saving(self, row: Ranked) -> float:
        return 1 - row.least_bytes / self.current.least_bytes if self.current.least_bytes else 0

    def _fits(self, row: Ranked) -> bool:
        return self.room_bytes is not None and row.least_bytes <= self.room_bytes

    def _change(self, row: Ranked) -> str:
        return "current" if row is self.current else f"{-self._saving(row):+z.1%}"


def rank_settings(
    trace: Trace, allocators: Mapping[str, Rules], current: Settings, room_bytes: int | None = None
) -> Ranking:
    """Among equals, the settings that it ran with come first."""
    others = (replace(current.changed_to(text), others=current.others) for text in CANDIDATES)
    tried = dict.fromkeys([current, *others])
    rows = [Ranked(settings, least_memory(trace, allocators, "torch", settings)) for settings in tried]
    return Ranking(sorted(rows, key=lambda row: row.least_bytes), rows[0], room_bytes)
