"""`explain` for a snapshot or a trace: the cause, the lines behind it, and the setting that helps."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ...model.settings import Settings
from ...model.sizes import format_size
from ...model.trace import Refusal
from ...plots import markup
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from . import verdict, wording
from .answer import Cost
from .card import follows_settings
from .costing import cost
from .leaks import LEAST_STEPS, Leak
from .ranking import Ranking, rank_settings
from .refusals import is_impossible

if TYPE_CHECKING:
    from ...plots.style import Picture

# Leaks are the cause of a refusal if they hold this share of the peak, or enough for the request.
LEAK_SHARE = 0.05

CURES = {
    "bad-size": "Check how that size is computed.",
    "leak": "Free those blocks, or drop the references that keep them; copy what you need of them to the host.",
    "fragmentation": "Make long-lived blocks first, and reuse buffers or round their sizes up, so that gaps fit again.",
    "shortage": "Ask for less at once, as with a smaller batch, or shrink what the largest lines hold.",
}


@dataclass(repr=False)
class Diagnosis(Answer):
    cost: Cost

    @property
    def leaks(self) -> list[Leak]:
        return self.cost.source.leaks

    @property
    def lines(self) -> list[Row]:
        return self.cost.lines

    @property
    def _is_prediction(self) -> bool:
        """Whether the request to explain is one that would not fit, rather than one that was refused."""
        return bool(self.cost.first_misfit) and (self.cost.asked_about_room or not self.cost.refused)

    @property
    def request(self) -> Refusal | None:
        """The one to explain."""
        if self._is_prediction:
            return self.cost.first_misfit
        return self.cost.refused[-1].request if self.cost.refused else None

    @cached_property
    def cause(self) -> str:
        """`leak`, `fragmentation`, `shortage`, `bad-size` or `none`."""
        cost = self.cost
        if not self.request:
            return "leak" if self.leaks else "none"
        if is_impossible(self.request):
            return "bad-size"
        leaked = sum(leak.held_bytes for leak in self.leaks)
        if self.leaks and leaked >= min(LEAK_SHARE * cost.requested_peak_bytes, self.request.size):
            return "leak"
        if not self._is_prediction:
            return cost.refused[-1].cause
        # A prediction knows the whole trace, so it need not judge by one moment.
        most_asked = max([cost.requested_peak_bytes, *(past.live_bytes + past.request.size for past in cost.refused)])
        return "shortage" if most_asked > (cost.room_bytes or 0) else "fragmentation"

    @cached_property
    def ranking(self) -> Ranking | None:
        """PyTorch's settings, by the least memory in which the trace runs."""
        cost, snapshot = self.cost, self.cost.source.snapshot
        if not follows_settings(cost.allocator) or (snapshot and not snapshot.has_history):
            return None
        room = snapshot.room_bytes if snapshot and not cost.asked_about_room else cost.room_bytes
        return rank_settings(cost.trace, cost.card.allocators, cost.settings or Settings(), room)

    @property
    def settings(self) -> list[Row]:
        return self.ranking.to_dict()["settings"] if self.ranking else []

    def _cause_sentence(self) -> str:
        if self.cause == "fragmentation":
            return "Cause: fragmentation. The allocator holds memory that it cannot use."
        if self.cause == "shortage" and not self._is_prediction and self.cost.refused[-1].driver_had_room:
            return "Cause: shortage, under a limit and not on the card. Raise that limit if you can."
        if self.cause == "shortage":
            return "Cause: shortage. What it has in use leaves too little room."
        if self.cause != "none":
            return f"Cause: {self.cause}."
        if len(self.cost.source.steps) >= LEAST_STEPS:
            return "Cause: none. No request is refused, and nothing keeps more from step to step."
        return "Cause: none. No request is refused. The trace has too few steps of a loop to show a leak."

    def sentences(self) -> list[str]:
        cost = self.cost
        sentences = [self._cause_sentence(), *wording.leaks(self.leaks), *verdict.refusals(cost)]
        setting_cures = self.cause == "fragmentation" and self.ranking and self.ranking.helps
        if self.cause in CURES and not setting_cures:
            sentences.append(f"Fix: {CURES[self.cause]}")
        sentences += [cost.verdict, verdict.context(cost)]
        if self.request and self.cause == "fragmentation":
            waste = cost.waste_after(max(self.request.event - 1, 0))
            sentences += cost.waste_sentences(waste)
        else:
            sentences += cost.waste_sentences(cost.waste)
        sentences += wording.never_freed(cost.never_freed, cost.source.could_clean_up)
        sentences += [*cost.notes, cost.basis]
        if self.ranking:
            sentences.append(" ".join(self.ranking.sentences()))  # last, beside the line to paste
        return sentences

    def snippet(self) -> str:
        return self.ranking.snippet() if self.ranking else ""

    def plot(self) -> Picture:
        if self.cause == "leak":
            leak = self.leaks[0]
            return self.cost.timeline(f"{leak.where} keeps {format_size(leak.bytes_per_step)} more in every step")
        return self.cost.plot()

    def figure(self) -> Html:
        if not self.cost.trace:
            return Html()
        picture = self.plot()
        return markup.image(picture.png(), picture.alt)

    def listings(self) -> list[list[Row]]:
        leaks = [
            {"leak": leak.where, "held_bytes": leak.held_bytes, "per_step_bytes": leak.bytes_per_step}
            for leak in self.leaks
        ]
        tables = [self.cost.holders()]
        if len(leaks) > wording.MOST_NAMED:  # more than the sentences name
            tables.append(leaks)
        return tables + self.ranking.listings() if self.ranking else tables

    def to_dict(self) -> dict[str, Any]:
        found = {"cause": self.cause, "leaks": [asdict(leak) for leak in self.leaks], "settings": self.settings}
        return found | {"paste": self.snippet(), "summary": self.sentences()} | self.cost.to_dict()


def diagnose(source: Any, settings: str | None = None, capacity: object = None, device: object = None) -> Diagnosis:
    """For anything that `cost` takes."""
    return Diagnosis(cost(source, device=device, settings=settings, capacity=capacity))
