"""`cost` and `explain` on recordings: one answer, in which the worst GPU decides."""

from __future__ import annotations

import io
from dataclasses import asdict
from itertools import repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...model.errors import InputError
from ...plots import markup
from ...plots.answer import Row
from ...results.files import write_file
from .page import call_tree, plot_timeline
from .readers.traces import write_trace
from .sources import Source, sources_on
from .wording import Wording

if TYPE_CHECKING:
    from ...plots.style import Picture

MOST_SIZES = 10
PICTURES = ".png", ".svg", ".pdf", ".jpg"


class Analysis(Wording):
    """What a recorded program needs, why it fails or would fail, and what would help."""

    json_keys = (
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
        "summary",
    )

    @property
    def sources(self) -> list[Source]:
        return [job.source for job in self.every_gpu]

    @property
    def gpus(self) -> list[Row]:
        return [
            {
                "file": job.source.name,
                "gpu": job.source.gpu,
                "cause": job.cause,
                "fits": job.fits,
                "least_bytes": job.least_bytes,
                "peak_bytes": job.peak_bytes,
                "requested_peak_bytes": job.requested_peak_bytes,
            }
            for job in self.every_gpu
        ]

    @property
    def process_peak_bytes(self) -> int | None:
        return self.measured.peak_bytes or None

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
    def settings(self) -> list[Row]:
        return self.ranking.settings

    @property
    def changes(self) -> list[Row]:
        return self.ranking.changes

    @property
    def paste(self) -> str:
        return self.ranking.paste

    @property
    def exact(self) -> bool:
        checked = (name in self.profile.allocators and self.profile.exact(name) for name in self.allocators)
        return not self.snapshot and all(checked)

    def figure(self) -> markup.Html:
        return self.plot().html() if self.trace else markup.Html()

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"leaks": list(map(asdict, self.leaks)), "events": len(self.trace)}

    def plot(self) -> Picture:
        title = f"{self.name}: {self.outcome}"
        origin = f"{self.origin.capitalize()}: {self.gpu}"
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
        origin = repeat(self.origin)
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
    jobs = [Analysis(source, allocator, device, settings, capacity, gpu_memory) for source in sources_on(trace, gpu)]
    worst = max(jobs, key=_trouble) if len(jobs) > 1 else jobs[0]
    worst.every_gpu = jobs
    return worst


def _trouble(job: Analysis) -> tuple[int, ...]:
    signs = not job.passed, job.failure, job.leaks, job.doubt
    return *map(bool, signs), job.least_bytes, job.requested_peak_bytes
