"""`cost` and `explain` on recordings: one answer, in which the worst GPU decides."""

from __future__ import annotations

import io
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...model.errors import InputError
from ...plots import markup
from ...plots.answer import Answer, Row, Table
from ...results.files import write_file
from . import wording
from .compare import Difference
from .diagnosis import Diagnosis
from .page import call_tree, plot_timeline
from .readers.traces import write_trace
from .sources import Source, open_sources

if TYPE_CHECKING:
    from ...plots.style import Picture

MOST_SIZES = 10
CLOSE = 0.005  # a replay this near to the recorded peak needs no caveat
PICTURES = ".png", ".svg", ".pdf", ".jpg"
JSON_KEYS = (
    "cause",
    "fits",
    "least_bytes",
    "context_bytes",
    "overhead_bytes",
    "room_bytes",
    "first_refused",
    "refused",
    "peak_bytes",
    "requested_peak_bytes",
    "recorded_peak_bytes",
    "replayed_peak_bytes",
    "parts",
    "kinds",
    "lines",
    "worst_sizes",
    "worst_lines",
    "never_freed",
    "settings",
    "changes",
    "paste",
    "gpus",
    "process_peak_bytes",
    "account",
    "allocator",
    "origin",
    "simulated",
    "exact",
    "basis",
    "notes",
)


class Analysis(Diagnosis, Answer):
    """What a recorded program needs, why it fails or would fail, and what would help."""

    every_gpu: list[Analysis]  # the answer for each file and GPU, this one among them

    @property
    def sources(self) -> list[Source]:
        return [job.source for job in self.every_gpu]

    @property
    def name(self) -> str:
        has_other_gpus = [source.name for source in self.sources].count(self.source.name) > 1
        gpu = f"cuda:{self.source.gpu}" if isinstance(self.source.gpu, int) else self.source.gpu
        return f"{self.source.name}, {gpu}" if has_other_gpus else self.source.name

    @property
    def gpus(self) -> list[Row]:
        keys = "cause", "fits", "least_bytes", "peak_bytes", "requested_peak_bytes"
        return [
            {"file": job.source.name, "gpu": job.source.gpu} | {key: getattr(job, key) for key in keys}
            for job in self.every_gpu
        ]

    @property
    def overhead_bytes(self) -> int:
        return 0 if self.has_capacity else self.overhead.total_bytes

    @property
    def process_peak_bytes(self) -> int | None:
        return self.measured.peak_bytes

    @property
    def account(self) -> dict[str, int]:
        return self.measured.by_cause

    @property
    def parts(self) -> dict[str, int]:
        return self.waste.parts

    @property
    def worst_lines(self) -> list[Row]:
        return self.waste.by_line()

    @property
    def worst_sizes(self) -> list[Row]:
        return self.waste.by_size()[:MOST_SIZES]

    @property
    def kinds(self) -> dict[str, int] | None:
        return self.source.kinds

    @property
    def settings(self) -> list[Row]:
        return self.ranking.settings if self.ranking else []

    @property
    def changes(self) -> list[Row]:
        return self.ranking.changes if self.ranking else []

    @property
    def paste(self) -> str:
        return self.ranking.paste if self.ranking else ""

    @property
    def exact(self) -> bool:
        checked = (name in self.profile.allocators and self.profile.exact(name) for name in self.allocators)
        return not self.source.snapshot and all(checked)

    @property
    def basis(self) -> str:
        return wording.basis(self)

    @property
    def notes(self) -> list[str]:
        return wording.notes(self)

    def verdict(self) -> list[str]:
        worst = f" (the worst of {len(self.every_gpu)})" if len(self.every_gpu) > 1 else ""
        return wording.verdict(self, self.name + worst)

    def figure(self) -> markup.Html:
        return self.plot().html() if self.trace else markup.Html()

    def tables(self) -> list[Table]:
        others = [source for source in self.sources if source is not self.source]
        if not others:
            return wording.tables(self)
        rows = [
            {"GPU": job.name, "allocated_bytes": job.requested_peak_bytes, "minimum_bytes": job.least_bytes}
            | {"verdict": wording.outcome(job)}
            for job in self.every_gpu
        ]
        median = sorted(others, key=lambda source: source.usage.peak_bytes)[len(others) // 2]
        beyond = Difference(median, self.source, "Beyond the median of the others", growth_only=True).tables()
        return [Table(rows, "Each GPU", most=len(rows)), *beyond, *wording.tables(self)]

    def advice(self) -> list[str]:
        return wording.advice(self)

    def caveats(self) -> list[str]:
        caveats = self.notes
        if self.gpu_memory:
            caveats.append(self.overhead.note)
        if not self.doubt and (self.replay_error is None or abs(self.replay_error) >= CLOSE):
            caveats.append(self.basis)
        return caveats

    def to_dict(self) -> dict[str, Any]:
        figures = {key: getattr(self, key) for key in JSON_KEYS}
        return figures | {"leaks": list(map(asdict, self.leaks)), "events": len(self.trace)} | super().to_dict()

    def plot(self) -> Picture:
        title, origin = f"{self.name}: {wording.outcome(self)}", f"{self.origin.capitalize()}: {self.gpu}"
        return plot_timeline(self.source, title, origin, self.used, self.failure[0].event if self.failure else None)

    def save_page(self, path: str | Path) -> None:
        """Write the answer, the timeline and the call tree of the peak as one file that opens offline."""
        page = markup.render("analyse/page", name=self.name, answer=self.html(), calls=call_tree(self.source))
        write_file(Path(path), page)

    def save_plot(self, path: str | Path) -> None:
        """Write the timeline in the format that the file's ending names. `.html` gives the whole page."""
        ending = Path(path).suffix.lower()
        if ending == ".html":
            return self.save_page(path)
        if ending not in PICTURES:
            raise InputError(f"cannot write a plot to {path}: end its name in {', '.join(PICTURES)} or .html")
        content = io.BytesIO()
        self.plot().savefig(content, format=ending[1:])
        write_file(Path(path), content.getvalue())

    def save_timeline(self, path: str | Path) -> None:
        """Write a CSV with a row for each event. It is a trace too."""
        origin = [self.origin] * len(self.trace)
        write_trace(Path(path), self.trace, requested=self.requested.tolist(), used=self.played.used, origin=origin)


def cost(
    trace: Any,
    allocator: str | None = None,
    device: object = None,
    *,
    settings: str | None = None,
    capacity: int | str | None = None,
    gpu_memory: int | str | None = None,
    gpu: int | None = None,
) -> Analysis:
    """The minimum memory in which a recorded program runs, what its peak is made of, and what would help.

    `trace` is a path (a PyTorch snapshot, a CSV or RMM's log), several or their folder, a snapshot, a recording, a
    Trace, a DataFrame or a list. Of several GPUs the worst decides, unless `gpu` picks one. `allocator` takes the place
    of those that made the trace. `settings` is the text of PYTORCH_CUDA_ALLOC_CONF, by default a snapshot's own.
    `gpu_memory` is a GPU's total as nvidia-smi shows it, and `capacity` the memory for the allocator alone.
    """
    sources = [source for source in open_sources(trace) if not source.trace.is_empty]
    if not sources:
        raise InputError("the trace has no events")
    jobs = [
        Analysis(each, allocator, device, settings, capacity, gpu_memory) for each in sources if gpu in (None, each.gpu)
    ]
    if not jobs:
        raise InputError(
            f"nothing was recorded on GPU {gpu}, only on {sorted({each.gpu for each in sources}, key=str)}"
        )
    for job in jobs:
        job.every_gpu = jobs
    return max(jobs, key=_trouble) if len(jobs) > 1 else jobs[0]


def analyse(source: Any, html: str | Path | None = None, **options: Any) -> Analysis:
    """`explain` for all that `cost` takes. `html` is a file to which the answer is also written as one page."""
    if html and Path(html).suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a recording
        raise InputError(f"cannot write a page to {html}: end its name in .html")
    answer = cost(source, **options)
    if html:
        answer.save_page(html)
    return answer


def _trouble(job: Analysis) -> tuple[int, ...]:
    signs = not job.passed, job.failure, job.leaks, job.doubt
    return *map(bool, signs), job.least_bytes, job.requested_peak_bytes
