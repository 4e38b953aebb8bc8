"""What `trace` says when the program has ended."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...plots import markup
from ...plots.answer import Answer
from ...plots.rendering import Html
from ..analyse.answer import Cost
from ..analyse.diagnosis import CURES, Diagnosis


@dataclass
class Verdict:
    """On one GPU of one process."""

    heading: str
    cost: Cost

    def opening(self) -> list[str]:
        """The heading and, after a refusal, the cause and cure that `explain` gives."""
        if not self.cost.refused:
            return [self.heading]
        cause = Diagnosis(self.cost).cause
        return [self.heading, f"Cause of the refusal: {cause}. {CURES[cause]}"]


@dataclass(repr=False)
class Traced(Answer):
    program: str
    return_code: int  # negative for a signal
    files: list[Path] = field(default_factory=list)  # one for each process that allocated, the largest first
    verdicts: list[Verdict] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def exit_code(self) -> int:
        """As a shell reports it."""
        return self.return_code if self.return_code >= 0 else 128 - self.return_code

    def sentences(self) -> list[str]:
        if self.return_code >= 0 or not self.files:
            return self.notes
        ending = f"{self.program} was ended by signal {-self.return_code} ({signal.strsignal(-self.return_code)})"
        return [f"{ending}, so blocks that it never freed may be no leak.", *self.notes]

    def to_dict(self) -> dict[str, Any]:
        costs = [verdict.cost.to_dict() for verdict in self.verdicts]
        return super().to_dict() | {"exit_code": self.exit_code, "files": list(map(str, self.files)), "costs": costs}

    def __repr__(self) -> str:
        parts = ["\n".join([*verdict.opening(), repr(verdict.cost)]) for verdict in self.verdicts]
        return "\n\n".join([*parts, super().__repr__()])

    def _repr_html_(self) -> str:
        pieces = []
        for verdict in self.verdicts:
            pieces += [markup.paragraphs(verdict.opening()), Html(verdict.cost._repr_html_())]
        return markup.joined(*pieces, markup.paragraphs(self.sentences()))._repr_html_()
