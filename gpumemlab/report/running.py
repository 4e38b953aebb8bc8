"""`gpumemlab run` and `gpumemlab sweep`: run notebooks, store their results, and build the site."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import Any

from ..batch.execute import EXECUTED
from ..batch.jobs import Job, jobs_on_one_device
from ..batch.scheduling import Machine, run_jobs
from ..batch.sweep_file import Grid
from ..device.devices import DeviceInfo
from ..experiments import NAMES
from ..model.profile import Profile
from ..plots.answer import Answer, Row, Table
from ..plots.text import cell
from ..results.files import new_name, writable_folder, write_file
from ..results.profiles import keep_profile
from ..results.results import Bundle, Record, flatten, read_all
from .public import NOTEBOOK, notebook_page
from .site import Site, build_site
from .studies import finding_name

COUNTED = ("ok", "partial", "failed", "skipped", "reused")


@dataclass(repr=False)
class Run(Answer):
    target: DeviceInfo
    records: list[Record]
    folder: Path
    site: Site
    profile: Path | None
    interrupted: bool

    @property
    def failed(self) -> bool:
        return any(record.status == "failed" for record in self.records)

    def verdict(self) -> list[str]:
        lines = [self.target.note, ""] if self.target.note else []
        for record in self.records:
            title, *sentences = record.lines()
            if record.has_findings and not record.summary:  # a user's notebook may have only figures
                figures = flatten(record.findings).items()
                sentences += [f"{finding_name(name)}: {cell(name, value)}" for name, value in figures]
            sentences += [f"Fix: {line}" for line in record.advice]
            sentences += indent(record.code, "  ").splitlines()
            lines += [title, indent("\n".join(sentences), "  "), ""]
        if self.profile:
            lines.append(f"Profile: {self.profile}")
        return [*lines, f"Report:  {self.site.report}", f"To mail: {self.site.standalone}"]

    def to_dict(self) -> dict[str, Any]:
        shown = {"status", "reason", "findings", "skipped", "summary", "advice", "code", "seconds"}
        return {
            "report": self.site.report,
            "standalone": self.site.standalone,
            "profile": self.profile,
            "folder": self.folder,
            "simulated": self.target.simulated,
            "device": self.target.spec,
            "experiments": {record.experiment: record.model_dump(include=shown) for record in self.records},
        }


def run(names: Iterable[str], device: object, pairs: list[tuple[str, Any]], out: str | Path) -> Run:
    """Run the notebooks on one device, into a new folder under `out`."""
    jobs = jobs_on_one_device(names, device, pairs)
    folder = writable_folder(out) / new_name("run")
    finished: dict[str, Record] = {}

    def store(job: Job, bundle: Bundle) -> None:
        finished[job.notebook.name] = _save(job, bundle, folder)

    interrupted = run_jobs(jobs, Machine(), store)
    records = [finished.get(job.notebook.name) or _save(job, job.without_result("interrupted"), folder) for job in jobs]
    site = build_site([folder], folder / "report")
    return Run(jobs[0].device, records, folder, site, _write_profile(records, folder), interrupted)


def _save(job: Job, bundle: Bundle, folder: Path) -> Record:
    if EXECUTED in bundle.files:
        bundle.files[NOTEBOOK] = notebook_page(bundle.files[EXECUTED], bundle.record, job.notebook.folder)
    bundle.save(folder)
    return bundle.record


def _write_profile(records: list[Record], folder: Path) -> Path | None:
    """Write the profile that the built-in experiments measured, and store it as this GPU's."""
    ours = [record for record in records if not record.notebook]
    parts = [record.profile for record in ours if record.profile]
    if not parts:
        return None
    profile = Profile.merged(parts)
    path = folder / "profile.json"
    write_file(path, profile.to_json())
    keep_profile(profile, whole=len(parts) == len(NAMES) and not any(record.skipped for record in ours))
    return path


@dataclass(repr=False)
class Sweep(Answer):
    runs: list[Row]
    report: Path | None = None  # None for a dry run
    standalone: Path | None = None  # the report as one file
    interrupted: bool = False
    json_keys = "runs", "report", "standalone", "interrupted", *COUNTED

    def __post_init__(self) -> None:
        self._counts = counts = Counter(run["status"] for run in self.runs)
        self.ok, self.partial, self.failed, self.skipped, self.reused = (counts[status] for status in COUNTED)

    def verdict(self) -> list[str]:
        line = ", ".join(f"{count:,} {status}" for status, count in self._counts.items()) + "."
        return [line, f"Report:  {self.report}", f"To mail: {self.standalone}"] if self.report else [line]

    def tables(self) -> list[Table]:
        return [] if self.report else [Table(self.runs, most=len(self.runs))]


def sweep(
    source: str | Path | Mapping[str, Any],
    client: Any = None,
    out: str | Path = "results",
    *,
    scheduler: str | None = None,
    tls: tuple[str | None, str | None, str | None] = (None, None, None),
    dry_run: bool = False,
    rerun: bool = False,
) -> Sweep:
    """Run what is missing or failed of a sweep file (or its content as a dict), and build its site.

    The runs go to the workers of the Dask `client` or `scheduler`, or else to this machine's GPUs.
    With `rerun`, the runs that are done are run again too.
    """
    grid = Grid(source)
    with ExitStack() as stack:
        machine = Machine()
        if client or scheduler:
            from ..batch.cluster import Cluster, connect  # Dask takes a second to import

            machine = Cluster(client or stack.enter_context(connect(str(scheduler), tls)))
        jobs = grid.jobs(machine.gpus)
        folder = Path(out).expanduser() if dry_run else writable_folder(out)
        statuses = _reusable(folder) if folder.is_dir() and not rerun else {}

        def store(job: Job, bundle: Bundle) -> None:
            statuses[job.key] = _save(job, bundle, folder).status

        interrupted = not dry_run and run_jobs([job for job in jobs if job.key not in statuses], machine, store)
    runs = [_row(job, statuses.get(job.key, "to run")) for job in jobs]
    if dry_run:
        return Sweep(runs)
    if not statuses:  # interrupted before there was anything to report
        raise KeyboardInterrupt
    site = build_site([folder], folder / "report")
    return Sweep(runs, site.report, site.standalone, interrupted)


def _reusable(folder: Path) -> dict[str, str]:
    """Find the runs that are done. A real GPU's skip may have been another program's doing, so it is tried again."""
    records = (bundle.record for bundle in read_all([folder], damaged=[]) if bundle.record.status != "failed")
    return {record.key: "reused" for record in records if record.status == "ok" or record.simulated}


def _row(job: Job, status: str) -> Row:
    return {
        "experiment": job.notebook.name,
        "device": job.device.spec,
        "parameters": ", ".join(f"{name}={value}" for name, value in job.given.items()),
        "repeat": job.repeat,
        "status": status,
    }
