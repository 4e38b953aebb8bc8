"""`gpumemlab sweep`: a grid of runs on Dask, which resumes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..device.targets import require_cupy, visible_gpus
from ..plots.answer import Answer, Row
from ..plots.text import text_table
from ..report.site import build_site
from ..results.files import writable_folder
from ..results.results import read_all
from .jobs import Job
from .progress import progress_bar
from .sweep_file import Grid

COUNTED = ("ok", "partial", "failed", "skipped", "reused")


@dataclass(repr=False)
class Sweep(Answer):
    runs: list[Row]
    report: Path | None = None  # None for a dry run
    standalone: Path | None = None  # the report as one file
    interrupted: bool = False

    def __post_init__(self) -> None:
        counts = Counter(run["status"] for run in self.runs)
        self.ok, self.partial, self.failed, self.skipped, self.reused = (counts[status] for status in COUNTED)

    def sentences(self) -> list[str]:
        if not self.report:
            return [text_table(self.runs, most=len(self.runs))]
        partial = f" ({self.partial} more without their main step)" if self.partial else ""
        counts = f"{self.ok} ok{partial}, {self.failed} failed, {self.skipped} skipped, {self.reused} reused."
        return [counts, f"Report:  {self.report}", f"To mail: {self.standalone}"]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("runs", "report", "standalone", "interrupted", *COUNTED)}


def sweep(
    source: str | Path | Mapping[str, Any],
    client: Any = None,
    out: str | Path = "results",
    *,
    scheduler: str | None = None,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    dry_run: bool = False,
) -> Sweep:
    """Run what is missing or failed of a sweep file (or its content as a dict), and build its site.

    It uses the Dask `client`, or the one at `scheduler`, or else a local cluster with one worker per device.
    """
    grid = Grid(source)
    folder = Path(out).expanduser() if dry_run else writable_folder(out)
    interrupted = False
    with ExitStack() as stack:
        if scheduler and not client:
            from .cluster import connect

            client = stack.enter_context(connect(scheduler, tls))
        jobs = _jobs(grid, client, claim=not dry_run)
        done = _finished(folder)
        statuses = {job.key: "reused" if job.key in done else "to run" for job in jobs}
        missing = [job for job in jobs if job.key not in done]
        try:
            if missing and not dry_run:
                client = client or stack.enter_context(_local_client(missing))
                _run(missing, client, folder, statuses)
        except KeyboardInterrupt:
            if set(statuses.values()) == {"to run"}:  # there is nothing to report
                raise
            interrupted = True
    runs = [_row(job, statuses[job.key]) for job in jobs]
    if dry_run:
        return Sweep(runs)
    site = build_site([folder], folder / "report")
    return Sweep(runs, site.index, site.standalone, interrupted)


def _jobs(grid: Grid, client: Any, claim: bool) -> list[Job]:
    if client:
        from .dispatch import enlist

        return grid.jobs(enlist(client, grid.needs_gpus, claim))
    jobs = grid.jobs(visible_gpus() if grid.needs_gpus else [])
    targets = {job.target.spec: job.target for job in jobs}
    for target in targets.values():
        require_cupy(target)
    return jobs


@contextmanager
def _local_client(jobs: list[Job]) -> Iterator[Any]:
    from .cluster import local
    from .dispatch import enlist

    with local(workers=len({job.target.spec for job in jobs})) as client:
        enlist(client, needs_gpus=not all(job.target.simulated for job in jobs))
        yield client


def _run(jobs: list[Job], client: Any, folder: Path, statuses: dict[str, str]) -> None:
    """Each result is saved, and its status noted, as it arrives."""
    from .dispatch import dispatch

    with progress_bar(len(jobs)) as finished, closing(dispatch(client, jobs)) as bundles:
        for bundle in bundles:
            bundle.save(folder)
            statuses[bundle.record.key] = bundle.record.status
            finished(bundle.record)


def _finished(out: Path) -> set[str]:
    """A real GPU's skip may have been a neighbour's doing, so that run still counts as missing."""
    if not out.is_dir():
        return set()
    records = [bundle.record for bundle in read_all([out], damaged=[])]
    ended = [record for record in records if record.status != "failed"]
    return {record.key for record in ended if record.status == "ok" or record.simulated}


def _row(job: Job, status: str) -> Row:
    given = ", ".join(f"{name}={value}" for name, value in job.given.items())
    return {"experiment": job.notebook.name, "device": job.target.spec, "parameters": given, "status": status}
