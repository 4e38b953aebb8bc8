"""What a trace needs and costs, whether it fits, and which lines are to blame."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy

from ...model.pytorch import with_pytorch
from ...model.replay import Replay, least_memory, replay
from ...model.rules import Rules
from ...model.settings import Settings
from ...model.sizes import format_size
from ...model.trace import Refusal, Trace
from ...plots import markup
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from . import verdict, wording
from .card import PricedOn
from .plots import plot_lines
from .readers.traces import write_trace
from .refusals import Refused, is_impossible
from .sources import Source
from .usage import Array
from .waste import Waste
from .wording import MOST_ROWS

if TYPE_CHECKING:
    from ...plots.style import Picture

SMALL_SHARE = 0.001


@dataclass(repr=False)
class Cost(Answer):
    """Each figure is worked out when it is first asked for: the peak and its lines need no search."""

    source: Source
    trace: Trace  # the source's, or a copy for another allocator
    allocators: list[str]  # those in the trace, the busiest first
    unnamed: str  # the allocator of the blocks that name none
    card: PricedOn
    settings: Settings | None = None
    regions: list[int] | None = None  # the memory that it may have
    as_recorded: bool = False  # a snapshot, of which nothing was asked to be different
    asked_about_room: bool = False  # by naming a capacity or a device
    has_capacity: bool = False

    @property
    def allocator(self) -> str:
        return self.allocators[0]

    @cached_property
    def _rules_of(self) -> dict[str, Rules]:
        return with_pytorch(self.card.allocators, self.settings)

    @property
    def rules(self) -> Rules:
        return self._rules_of[self.allocator]

    @property
    def origin(self) -> str:
        return "recorded" if self.as_recorded else "predicted"

    @cached_property
    def played(self) -> Replay:
        if self.source.snapshot and self.as_recorded:
            return self.source.snapshot.recorded
        return replay(self.trace, self.card.allocators, self.unnamed, self.regions, self.settings)

    @cached_property
    def _decisive(self) -> Replay:
        """Up to the last request. The frees after it, which may be half of a trace, change no figure."""
        after_last_allocation = self.trace.allocates.rfind(True) + 1
        end = max([after_last_allocation, *(refusal.event for refusal in self.source.trace.refused)])
        if self.as_recorded or end == len(self.trace):
            return self.played
        return replay(self.trace.first(end), self.card.allocators, self.unnamed, self.regions, self.settings)

    @cached_property
    def least_bytes(self) -> int:
        """The least memory in which the trace runs, with the requests that were refused when it was recorded."""
        if not self._has_cache:
            return max(self.peak_bytes, self._decisive.peak_between_events)  # nothing is given back under pressure
        return least_memory(self.trace, self.card.allocators, self.unnamed, self.settings)

    @property
    def _has_cache(self) -> bool:
        return any(self._rules_of[name].caches for name in self.allocators)

    @property
    def used(self) -> Array:
        """What the allocator holds after each event."""
        return numpy.asarray(self.played.used)

    @property
    def requested(self) -> Array:
        return self.source.usage.requested

    @cached_property
    def peak_bytes(self) -> int:
        return int(numpy.asarray(self._decisive.used).max(initial=0))

    @property
    def requested_peak_bytes(self) -> int:
        return self.source.usage.peak_bytes

    @property
    def peak_event(self) -> int:
        """A cache stays at its peak for long; the fullest such moment explains it best."""
        at_peak = numpy.flatnonzero(numpy.asarray(self._decisive.used) == self.peak_bytes)
        return int(at_peak[self.requested[at_peak].argmax()]) if self.trace else 0

    @property
    def room_bytes(self) -> int | None:
        return None if self.regions is None else sum(self.regions)

    @property
    def context_bytes(self) -> int:
        return self.card.context_bytes

    @property
    def fits(self) -> bool:
        """A refusal in the recording stands, unless the user asks about other room.

        Of a job that died, only a part is known. That is enough for a capacity, which asks whether this part stays
        within it. It is not enough to say that a device runs the job.
        """
        recorded = self.source.trace
        if any(map(is_impossible, recorded.refused)):
            return False
        if recorded.died and not self.has_capacity:
            return False
        if recorded.refused and not self.asked_about_room:
            return False
        return self.first_misfit is None

    @property
    def first_misfit(self) -> Refusal | None:
        """The first request that would not fit."""
        return None if self.as_recorded else self._decisive.refused

    @property
    def first_refused(self) -> dict[str, Any] | None:
        """The same, with its event counted from 1."""
        request = self.first_misfit
        if request is None:
            return None
        name = None if request in self.trace.refused else self.trace.ids[self.trace.blocks[request.event]]
        return {"event": request.event + 1, "id": name, "size_bytes": request.size}

    @cached_property
    def refused(self) -> list[Refused]:
        """The requests that failed when the trace was recorded."""
        snapshot = self.source.snapshot
        used = (snapshot.recorded if snapshot else self._decisive).used
        found = []
        for request in self.source.trace.refused:
            live = int(self.requested[request.event - 1]) if request.event else 0
            held = used[request.event - 1] if request.event else 0
            found.append(Refused(request, live, held, held_is_recorded=bool(snapshot)))
        return found

    @cached_property
    def lines(self) -> list[Row]:
        """What each source line holds at the peak of the request, largest first."""
        return self.source.usage.lines_after(self.source.usage.peak_event)

    @cached_property
    def never_freed(self) -> list[Row]:
        return self.source.usage.never_freed() if self.source.whole_program else []

    def waste_after(self, event: int) -> Waste:
        rules = {name: self._rules_of[name] for name in self.allocators}
        if self.unnamed in rules:
            rules[""] = rules[self.unnamed]
        played = self._decisive if event < len(self._decisive.used) else self.played
        return Waste(self.source.usage, played, event, rules, self.card.allocators["malloc"])

    @cached_property
    def waste(self) -> Waste:
        return self.waste_after(self.peak_event)

    @property
    def parts(self) -> dict[str, int]:
        """The peak cost, split."""
        return self.waste.parts

    @cached_property
    def worst_lines(self) -> list[Row]:
        return self.waste.by_line()

    @cached_property
    def worst_sizes(self) -> list[Row]:
        return self.waste.by_size(MOST_ROWS)

    @property
    def recorded_peak_bytes(self) -> int | None:
        return self.source.snapshot.recorded.peak_bytes if self.source.snapshot else None

    @cached_property
    def replayed_peak_bytes(self) -> int | None:
        """For a snapshot, the model's peak under the conditions of the recording."""
        snapshot = self.source.snapshot
        return snapshot.replayed(self.card.allocators).peak_bytes if snapshot else None

    @property
    def exact(self) -> bool:
        profile = self.card.profile
        return not self.source.snapshot and all(n in profile.allocators and profile.exact(n) for n in self.allocators)

    @property
    def basis(self) -> str:
        """How far the figures can be trusted."""
        return verdict.basis(self)

    @property
    def notes(self) -> list[str]:
        notes = [*self.source.notes, *self.card.notes, *verdict.work_area(self)]
        if self.settings:
            notes += self.settings.notes
        return notes

    @property
    def verdict(self) -> str:
        """What it needs, and whether it fits."""
        return " ".join([verdict.need(self), *verdict.fit(self)])

    def sentences(self) -> list[str]:
        leaks = self.source.leaks if self.lines else []
        return [
            self.verdict,
            verdict.context(self),
            *verdict.refusals(self),
            *wording.leaks(leaks),
            verdict.peak(self),
            *self.waste_sentences(self.waste),
            *wording.never_freed(self.never_freed, self.source.could_clean_up),
            *self.notes,
            self.basis,
        ]

    def waste_sentences(self, waste: Waste) -> list[str]:
        """In a pool, one flat block would not save what its blocks strand."""
        savings = [] if self.rules.caches else wording.flat_blocks(waste)
        return savings or wording.pins(waste)

    def plot(self) -> Picture:
        needs = "needs at least" if self.source.trace.died else "needs"
        title = f"With {wording.joined(self.allocators)} it {needs} {format_size(self.least_bytes)}"
        if self.peak_bytes > self.least_bytes:
            title += f", and holds up to {format_size(self.peak_bytes)} while there is room"
        return self.timeline(title)

    def timeline(self, title: str) -> Picture:
        """The request, stacked by line, under its cost."""
        refusals = [self.first_misfit] if self.first_misfit else self.trace.refused
        refused = refusals[-1].event if refusals else None
        return plot_lines(self.source.usage, title, f"{self.origin.capitalize()}: {self.gpu}", self.used, refused)

    @property
    def gpu(self) -> str:
        return self.card.profile.name if self.card.named else "a PyTorch snapshot"

    def figure(self) -> Html:
        if not self.trace:
            return Html()
        picture = self.plot()
        parts = {name.replace("_", " "): size for name, size in self.parts.items()}
        return markup.joined(markup.image(picture.png(), picture.alt), markup.bar(parts, "When most is held"))

    def listings(self) -> list[list[Row]]:
        """Without the rows that are too small to matter; `to_dict` has them all."""
        parts = [
            {"when most is held": name.replace("_", " "), "size_bytes": size}
            for name, size in self.parts.items()
            if size
        ]
        least_waste = wording.NOTABLE_SHARE * self.peak_bytes
        if not self.lines:
            return [parts, [row for row in self.worst_sizes if row["wasted_bytes"] >= least_waste]]
        tables = [parts, self.holders()]
        if not self.waste_sentences(self.waste):
            tables.append(wording.line_table("wastes most", self.worst_lines, least_waste, "wasted_bytes"))
        if len(self.never_freed) > wording.MOST_NAMED + 1:  # more than its sentence names
            heading = wording.unfreed_heading(self.source.could_clean_up).lower()
            tables.append(wording.line_table(heading, self.never_freed))
        return tables

    def holders(self) -> list[Row]:
        return wording.line_table("holds the peak request", self.lines, SMALL_SHARE * self.requested_peak_bytes)

    def to_dict(self) -> dict[str, Any]:
        return {
            "least_bytes": self.least_bytes,
            "context_bytes": self.context_bytes,
            "fits": self.fits,
            "room_bytes": self.room_bytes,
            "first_refused": self.first_refused,
            "refused": [refused.to_dict() for refused in self.refused],
            "peak_bytes": self.peak_bytes,
            "requested_peak_bytes": self.requested_peak_bytes,
            "recorded_peak_bytes": self.recorded_peak_bytes,
            "replayed_peak_bytes": self.replayed_peak_bytes,
            "lines": self.lines,
            "parts": self.parts,
            "worst_sizes": self.worst_sizes,
            "worst_lines": self.worst_lines,
            "never_freed": self.never_freed,
            "events": len(self.trace),
            "allocator": self.allocator,
            "origin": self.origin,
            "simulated": self.card.simulated,
            "exact": self.exact,
            "basis": self.basis,
            "notes": self.notes,
        }

    def save_timeline(self, path: str | Path) -> None:
        """A CSV with a row for each event; it is a trace too."""
        origin = [self.origin] * len(self.trace)
        write_trace(Path(path), self.trace, requested=self.requested.tolist(), used=self.played.used, origin=origin)
