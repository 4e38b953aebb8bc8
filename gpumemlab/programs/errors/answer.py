"""The cause of an out-of-memory error, and its cure."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Any

from ...model.errors import InputError
from ...model.sizes import format_size
from ...plots import markup
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from . import sources
from .account import account_of, believable
from .causes import Verdict, judge
from .excerpts import excerpt
from .failures import Failure, find_failures
from .libraries import FIXES, Library, library_in_use

MOST_EARLIER = 5
# The experiment that shows each cause at work.
EXPERIMENTS = {
    "shortage": "buffer-sizing",
    "cap": "buffer-sizing",
    "fragmentation": "fragmentation",
    "outside-pool": "launch-cost",
    "refused-with-room": "decreasing-block",
    "spill": "decreasing-block",
    "device-heap": "device-heap",
}
SYMPTOMS = {
    "small allocations use far more than their size": "allocation-sweep",
    "a block smaller than free memory is refused": "decreasing-block",
    "freeing does not give memory back": "fragmentation",
    "malloc, new or Thrust fails inside a kernel": "device-heap",
    "memory is gone before the first array": "launch-cost",
    "allocating on one GPU takes memory from another": "multi-gpu",
    "you need the largest buffers that fit": "buffer-sizing",
}


@dataclass(frozen=True, repr=False)
class Explanation(Answer):
    cause: str
    evidence: str
    fix: str
    experiment: str | None = None
    figures: dict[str, int] = field(default_factory=dict)
    account: dict[str, int] = field(default_factory=dict)  # the card's total, by who held it
    earlier: list[str] = field(default_factory=list)  # the errors before the one explained
    found: bool = True  # whether the text holds an error at all

    def sentences(self) -> list[str]:
        lines = [f"Cause: {self.cause}", f"Why:   {self.evidence}", f"Fix:   {self.fix}"]
        if self.earlier:
            lines.append(f"Also:  This is the log's last error. Before it came: {'; '.join(self.earlier)}.")
        if self.experiment:
            lines.append(f"Next:  gpumemlab run {self.experiment}")
        return lines

    def figure(self) -> Html:
        return markup.bar(self.account) if self.account else Html()

    def listings(self) -> list[list[Row]]:
        if not self.found:
            return [[{"symptom": symptom, "run": f"gpumemlab run {name}"} for symptom, name in SYMPTOMS.items()]]
        total = sum(self.account.values())
        rows: list[Row] = [
            {"part": part, "size": format_size(held), "share": held / total} for part, held in self.account.items()
        ]
        return [rows] if rows else []

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def explain(error: object, **options: Any) -> Answer:
    """Name the cause of an out-of-memory error.

    `error` is a message, an exception, a file or binary stream (a log, a PyTorch snapshot or a trace), or a
    recording. `settings`, `capacity` and `device` say how to replay a snapshot, trace or recording.
    """
    with sources.opened(error) as content:
        if not isinstance(content, str):
            from ..analyse.diagnosis import diagnose

            return diagnose(content, **options)
    if any(value is not None for value in options.values()):
        raise InputError("settings, capacity and device apply to a snapshot or trace, and this is text: leave them out")
    return explain_text(content)


def explain_text(log: str) -> Explanation:
    """The last error counts, since the program outlived the others."""
    text = excerpt(log)
    failures = find_failures(text)
    if not failures:
        fix = "Give the whole error or log, or choose an experiment by its symptom."
        return Explanation("unknown", "The text holds no out-of-memory message.", fix, found=False)
    errors = [failure for failure in failures if not failure.form.warning]
    *earlier, last = errors or failures[-1:]
    verdict, library = judge(last), library_in_use(last.form.library, text)
    caveat = " This is a warning, after which the program can carry on." if last.form.warning else ""
    return Explanation(
        cause=verdict.cause,
        evidence=verdict.evidence + caveat,
        fix=_fix(last, verdict, library),
        experiment=None if library.ready_made else EXPERIMENTS.get(verdict.cause),
        figures={f"{name}_bytes": value for name, value in believable(last.figures).items()},
        account=account_of(last).parts(),
        earlier=_summaries(earlier),
    )


def _fix(failure: Failure, verdict: Verdict, library: Library) -> str:
    if failure.form.fix and verdict.cause != "bad-size":
        return failure.form.fix
    if verdict.cause != "unknown":
        fixes = [library.fixes.get(cause, FIXES[cause]) for cause in (verdict.cause, *verdict.also)]
        return " ".join(dict.fromkeys(fixes))
    if "shortage" not in library.fixes:
        return f"To find the cause, {library.proof}"
    return f"To find the cause, {library.proof} If it is a shortage: {library.fixes['shortage']}"


def _summaries(failures: list[Failure]) -> list[str]:
    counts = Counter(map(_summary, failures))
    summaries = [summary if count == 1 else f"{summary}, repeatedly" for summary, count in counts.items()]
    if len(summaries) > MOST_EARLIER:
        return ["others", *summaries[-MOST_EARLIER:]]
    return summaries


def _summary(failure: Failure) -> str:
    refused = "a refusal" if failure.request is None else f"{format_size(failure.request)} refused"
    return f"{refused} ({judge(failure).cause})"
