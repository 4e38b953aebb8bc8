"""The answer to an out-of-memory message: its cause and fix, or what to check."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ...model.sizes import format_size
from ...plots import markup
from ...plots.answer import Answer, Table
from ..cause import ALLOCATED, CACHED, Verdict, find_cause
from .advice import advice_for
from .excerpts import excerpt
from .failures import Failure, find_failures
from .figures import figures_of, printed_sizes
from .forms import GENERAL

MOST_EARLIER = 5
IMPOSSIBLE_HOST_BYTES = 1 << 50  # a host can have terabytes
JSON_KEYS = "cause", "headline", "evidence", "fix", "steps", "experiment", "figures", "account", "earlier", "found"
JSON_NAMES = {ALLOCATED: "live", CACHED: "cached"}
FIGURE_SENTENCES = {"request": "{} was requested.", "available": "{} was available.", "limit": "The limit is {}."}
HEADLINES = {
    "shortage": "The program needs more memory than it can have on this GPU.",
    "fragmentation": "Enough memory is reserved, but not in one piece.",
    "cap": "A limit was reached.",
    "other-process": "Memory outside this program's pool is in the way, usually another process's.",
    "outside-pool": "This process uses much memory outside its pool.",
    "refused-with-room": "The GPU had enough free, so something else ran out.",
    "bad-size": "The requested size cannot be meant.",
    "device-heap": "The heap for malloc inside kernels is full.",
    "host-memory": "RAM ran out, not the GPU's memory.",
    "spill": "The program has overflowed from the GPU into host memory.",
    "unknown": "From this message alone, we cannot tell why memory ran out.",
}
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
    "many small or managed blocks use far more than their size": "allocation-sweep",
    "a block smaller than free memory fails, or all of it is requested": "decreasing-block",
    "freeing does not give memory back": "fragmentation",
    "malloc, new or Thrust fails inside a kernel": "device-heap",
    "memory is gone before the first array": "launch-cost",
    "allocating on one GPU takes memory from another": "multi-gpu",
    "you need the largest buffers that fit": "buffer-sizing",
}


@dataclass(frozen=True, repr=False)
class Explanation(Answer):
    cause: str
    headline: str
    evidence: str
    steps: list[str]  # the fixes, or for an unknown cause the checks, likeliest first
    experiment: str | None = None
    figures: dict[str, int] = field(default_factory=dict)
    parts: dict[str, int] = field(default_factory=dict)  # the GPU's total, by who used it
    earlier: list[str] = field(default_factory=list)  # the errors before the one explained
    found: bool = True  # whether the text holds an out-of-memory error
    symptoms_title: str = ""  # without one, the table of symptoms does not apply
    file: str = field(default="", compare=False)

    @property
    def fix(self) -> str:
        return " ".join(self.steps)

    @property
    def account(self) -> dict[str, int]:
        return {JSON_NAMES.get(part, part): size for part, size in self.parts.items()}

    def verdict(self) -> list[str]:
        source = f" ({self.file})" if self.file else ""
        return [f"Cause: {self.cause}. {self.headline}{source}", self.evidence]

    def figure(self) -> markup.Html:
        return markup.bar(self.parts) if self.parts else markup.Html()

    def tables(self) -> list[Table]:
        total = sum(self.parts.values())
        rows = [{"part": part, "size_bytes": size, "share": size / total} for part, size in self.parts.items()]
        return [Table(rows, title="The GPU's memory at that moment", header=False)]

    def advice(self) -> list[str]:
        if self.cause == "unknown" and len(self.steps) > 1:
            return ["What to check, likeliest first:", *(f"{n}. {step}" for n, step in enumerate(self.steps, 1))]
        return self.steps

    def snippet(self) -> str:
        if not self.symptoms_title:
            return ""
        commands = [f"gpumemlab run {name:<17} # {symptom}" for symptom, name in SYMPTOMS.items()]
        return "\n".join([f"# {self.symptoms_title}:", *commands])

    def caveats(self) -> list[str]:
        return [f"This is the log's last error. Before it came: {'; '.join(self.earlier)}."] if self.earlier else []

    def to_dict(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in JSON_KEYS}


def explain_text(log: str, file: str = "") -> Explanation:
    """The last error counts, since the program outlived the others."""
    text = excerpt(log)
    failures = find_failures(text)
    if not failures:
        return _no_error(advice_for("", text), file)
    errors = [failure for failure in failures if not failure.form.warning]
    *earlier, last = errors or failures[-1:]
    form, verdict, advice = last.form, _judge(last), advice_for(last.form.library, text)

    experiment = None
    if form.fix and verdict.cause != "bad-size":
        steps = [form.fix]
    elif verdict.cause == "unknown":
        steps = _checks(last, advice)
        experiment = advice["experiment"]
    else:
        steps = list(dict.fromkeys(advice[cause] for cause in (verdict.cause, *verdict.also)))
        experiment = EXPERIMENTS.get(verdict.cause)
    if not advice["run experiment"]:
        experiment = None
    if experiment:
        steps.append(f"{advice['run experiment']} {experiment}")

    is_bare = form in GENERAL and verdict.cause == "unknown" and not experiment
    warning = " This is a warning, after which the program can carry on." if form.warning else ""
    figures = figures_of(last)
    return Explanation(
        cause=verdict.cause,
        headline=HEADLINES[verdict.cause] if form.out_of_memory else "This is not an out-of-memory error.",
        evidence=verdict.evidence + warning,
        steps=steps,
        experiment=experiment or None,
        figures={f"{JSON_NAMES.get(name, name)}_bytes": size for name, size in printed_sizes(last).items()},
        parts=figures.parts() if figures.total else {},
        earlier=_summaries(earlier),
        found=form.out_of_memory,
        symptoms_title=advice["notebooks"] if is_bare else "",
        file=file,
    )


def _no_error(advice: dict[str, str], file: str) -> Explanation:
    experiment = advice["experiment"] or None
    steps = [advice["check first"], f"{advice['run experiment']} {experiment}"] if experiment else []
    return Explanation(
        cause="unknown",
        headline="The text has no out-of-memory message, so we cannot tell.",
        evidence="Give the whole error or log.",
        steps=steps,
        experiment=experiment,
        found=False,
        symptoms_title="Or choose an experiment by its symptom",
        file=file,
    )


def _judge(failure: Failure) -> Verdict:
    """A wording that proves a cause counts before the figures, unless the size is impossible."""
    form, request, figures = failure.form, failure.request, figures_of(failure)
    verdict = find_cause(figures)
    possible_in_ram = form.cause == "host-memory" and 0 <= (request or 0) < IMPOSSIBLE_HOST_BYTES
    if verdict.cause == "bad-size" and not possible_in_ram:
        return verdict
    if form.cause:
        sizes = {name: format_size(size) for name, size in printed_sizes(failure).items()}
        further = [sentence.format(sizes[name]) for name, sentence in FIGURE_SENTENCES.items() if name in sizes]
        return Verdict(form.cause, " ".join([form.why.format_map(sizes), *further]))
    usually_says_allocated = any("{allocated}" in detail for detail in form.details)
    is_cut = usually_says_allocated and figures.allocated is None
    if verdict.cause == "shortage" and is_cut and (request or 0) <= (figures.total or 0):
        return Verdict("unknown", f"{verdict.evidence} The message ends before it says what was allocated.")
    return verdict


def _checks(failure: Failure, advice: dict[str, str]) -> list[str]:
    """A library's own allocator fails mostly when its program is too large, and a bare status for other reasons."""
    if failure.form in GENERAL and failure.request is None:
        order = ["check first", "check others", "check own", "check pinned", "record"]
    elif failure.form in GENERAL:
        order = ["check first", "check own", "check others", "check pinned", "record"]
    else:
        order = ["check own", "check others", "record"]
    return [advice[check] for check in order if advice[check]]


def _summaries(failures: list[Failure]) -> list[str]:
    counts = Counter(map(_summary, failures))
    summaries = [summary if count == 1 else f"{summary}, repeatedly" for summary, count in counts.items()]
    if len(summaries) > MOST_EARLIER:
        return ["others", *summaries[-MOST_EARLIER:]]
    return summaries


def _summary(failure: Failure) -> str:
    request = "an allocation" if failure.request is None else format_size(failure.request)
    return f"{request} failed ({_judge(failure).cause})"
