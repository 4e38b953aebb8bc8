"""The answer to an out-of-memory message: its cause and fix, or what to check."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...model.sizes import format_size
from ...plots.answer import Answer, Table
from ..cause import ALLOCATED, CACHED, Verdict, find_cause
from .advice import SYMPTOMS, advice_for
from .excerpts import excerpt
from .failures import Failure, figures_of, find_failures
from .forms import GENERAL

MOST_EARLIER = 5
IMPOSSIBLE_HOST_BYTES = 1 << 50  # a host can have terabytes
JSON_NAMES = {ALLOCATED: "live", CACHED: "cached"}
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


@dataclass(frozen=True, repr=False)
class Explanation(Answer):
    cause: str
    headline: str
    evidence: str
    steps: list[str]  # the fixes, or for an unknown cause the checks, likeliest first
    experiment: str | None
    found: bool  # whether the text holds an out-of-memory error
    symptoms: str  # the experiments to run for each symptom, where nothing points to one
    file: str = field(compare=False)
    figures: dict[str, int] = field(default_factory=dict)
    parts: dict[str, int] = field(default_factory=dict)  # the GPU's total, by who used it
    earlier: list[str] = field(default_factory=list)  # the last few errors before the one explained
    json_keys = "cause", "headline", "evidence", "fix", "steps", "experiment", "figures", "account", "earlier", "found"

    @property
    def fix(self) -> str:
        return " ".join(self.steps)

    @property
    def account(self) -> dict[str, int]:
        return {JSON_NAMES.get(part, part): size for part, size in self.parts.items()}

    def verdict(self) -> list[str]:
        source = f" ({self.file})" if self.file else ""
        return [f"Cause: {self.cause}. {self.headline}{source}", self.evidence]

    def tables(self) -> list[Table]:
        total = sum(self.parts.values())
        rows = [{"part": part, "size_bytes": size, "share": size / total} for part, size in self.parts.items()]
        return [Table(rows, title="The GPU's memory at that moment", header=False)]

    def advice(self) -> list[str]:
        if self.cause == "unknown" and len(self.steps) > 1:
            return ["What to check, likeliest first:", *(f"{n}. {step}" for n, step in enumerate(self.steps, 1))]
        return self.steps

    def snippet(self) -> str:
        return self.symptoms

    def caveats(self) -> list[str]:
        return (
            [f"This is the log's last error. Just before it came: {'; '.join(self.earlier)}."] if self.earlier else []
        )


def explain_text(log: str, file: str = "") -> Explanation:
    """The last error counts, since the program outlived the others."""
    text = excerpt(log)
    failures = find_failures(text)
    if not failures:
        return _no_error(advice_for("", text), file)
    errors = [failure for failure in failures if not failure.form.warning]
    *earlier, last = errors or failures[-1:]
    verdict = _judge(last)
    form = last.form
    cause = verdict.cause
    advice = advice_for(form.library, text)

    if form.fix and cause != "bad-size":
        steps = [form.fix]
        experiment = None
    elif cause == "unknown":
        steps = _checks(last, advice)
        experiment = advice["experiment"]
    else:
        steps = list(dict.fromkeys(advice[each] for each in (cause, *verdict.also)))
        experiment = EXPERIMENTS.get(cause)
    if experiment and advice["run experiment"]:
        steps.append(f"{advice['run experiment']} {experiment}")
    else:
        experiment = None

    is_bare = form in GENERAL and cause == "unknown" and not experiment
    warning = " This is a warning, after which the program can carry on." if form.warning else ""
    figures = figures_of(last)
    summaries = list(dict.fromkeys(map(_summary, earlier)))
    return Explanation(
        cause=cause,
        headline=HEADLINES[cause] if form.out_of_memory else "This is not an out-of-memory error.",
        evidence=verdict.evidence + warning,
        steps=steps,
        experiment=experiment,
        figures={f"{JSON_NAMES.get(name, name)}_bytes": size for name, size in last.figures.items()},
        parts=figures.parts() if figures.total else {},
        earlier=summaries[-MOST_EARLIER:],
        found=form.out_of_memory,
        symptoms=advice["notebooks"] if is_bare else "",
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
        symptoms=f"# Or choose an experiment by its symptom:{SYMPTOMS}",
        file=file,
    )


def _judge(failure: Failure) -> Verdict:
    """A wording that proves a cause counts before the figures, unless the size is impossible."""
    form = failure.form
    sizes = failure.figures
    figures = figures_of(failure)
    request = sizes.get("request", 0)
    verdict = find_cause(figures)
    possible_in_ram = form.cause == "host-memory" and 0 <= request < IMPOSSIBLE_HOST_BYTES
    if verdict.cause == "bad-size" and not possible_in_ram:
        return verdict
    if form.cause:
        return Verdict(form.cause, form.why)
    is_cut = "{allocated}" in "".join(form.details) and "allocated" not in sizes
    if verdict.cause == "shortage" and is_cut and request <= sizes.get("total", 0):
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


def _summary(failure: Failure) -> str:
    request = "an allocation" if failure.request is None else format_size(failure.request)
    return f"{request} failed ({_judge(failure).cause})"
