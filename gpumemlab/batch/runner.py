"""`gpumemlab run`: notebooks to results to a report, on one device."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..device.targets import Target, require_cupy, resolve
from ..experiments import NAMES
from ..model.errors import Cancelled, InputError
from ..model.profile import Profile
from ..plots.answer import Answer
from ..report.site import Site, build_site
from ..report.studies import finding_name, finding_text
from ..results.files import new_name, writable_folder, write_file
from ..results.profiles import keep_profile
from ..results.results import Record, flatten
from .execute import execute
from .jobs import Job
from .kernels import Kernels
from .notebooks import Notebook, default_device, open_notebook, unknown_parameter
from .progress import progress_bar
from .publishing import prepare_export


@dataclass(frozen=True, repr=False)
class Run(Answer):
    target: Target
    records: list[Record]
    folder: Path
    site: Site
    profile: Path | None
    interrupted: bool

    @property
    def failed(self) -> bool:
        return any(record.status == "failed" for record in self.records)

    def sentences(self) -> list[str]:
        lines = [self.target.note, ""] if self.target.note else []
        for record in self.records:
            title, *sentences = record.lines()
            lines.append(title)
            lines += [f"  {line}" for line in sentences]
            if record.has_findings and not record.summary:  # a user's notebook may have only figures
                figures = flatten(record.findings).items()
                lines += [f"  {finding_name(name)}: {finding_text(name, value)}" for name, value in figures]
            lines += [f"  Cure: {line}" for line in record.advice]
            lines += [f"    {line}" for line in record.code.splitlines() if line]
            lines.append("")
        if self.profile:
            partial = "" if _measured_all(self.records) else " (of what this run measured)"
            lines.append(f"Profile: {self.profile}{partial}")
        return [*lines, f"Report:  {self.site.index}", f"To mail: {self.site.standalone}"]

    def to_dict(self) -> dict[str, Any]:
        shown = {"status", "reason", "findings", "skipped", "summary", "advice", "code", "seconds"}
        return {
            "report": self.site.index,
            "standalone": self.site.standalone,
            "profile": self.profile,
            "folder": self.folder,
            "simulated": self.target.simulated,
            "device": self.target.spec,
            "experiments": {record.experiment: record.model_dump(include=shown) for record in self.records},
        }


def run(names: Iterable[str], device: object, pairs: Iterable[tuple[str, Any]], out: str | Path) -> Run:
    """Everything is checked before anything starts."""
    jobs = _jobs(names, device, pairs)
    folder = writable_folder(out) / new_name("run")
    with progress_bar(len(jobs)) as finished:
        records, interrupted = _side_by_side(jobs, folder, finished)
    site = build_site([folder], folder / "report", single=True)
    return Run(jobs[0].target, records, folder, site, _write_profile(records, folder), interrupted)


def _jobs(names: Iterable[str], device: object, pairs: Iterable[tuple[str, Any]]) -> list[Job]:
    """A parameter goes to each chosen notebook that has it."""
    notebooks: dict[str, Notebook] = {}
    for notebook in map(open_notebook, names):
        if notebooks.setdefault(notebook.name, notebook) != notebook:
            raise InputError(f"two of the notebooks are both called {notebook.name}: rename one, or run them apart")
    values: dict[str, dict[str, Any]] = {name: {} for name in notebooks}
    for key, value in pairs:
        takers = [notebook for notebook in notebooks.values() if notebook.parameter(key)]
        if not takers:
            known = [name for notebook in notebooks.values() for name in notebook.defaults]
            raise unknown_parameter(key, dict.fromkeys(known))
        for notebook in takers:
            name = notebook.parameter(key) or key
            if name in values[notebook.name]:
                raise InputError(f"the parameter {name} is given twice; a list is written 'a, b'")
            values[notebook.name][name] = value
    given = {name: notebook.parse(values[name]) for name, notebook in notebooks.items()}
    target = resolve(default_device(notebooks.values()) if device is None else device)
    require_cupy(target)
    return [Job(notebook, target, given[name]) for name, notebook in notebooks.items()]


def _side_by_side(jobs: list[Job], folder: Path, finished: Callable[[Record], object]) -> tuple[list[Record], bool]:
    """The records, and whether the user interrupted. The notebooks' measurements take turns on the GPU."""
    kernels, stopping = Kernels(), threading.Event()

    def work(job: Job) -> Record:
        try:
            bundle = execute(job, kernels)
        except Cancelled:
            bundle = job.without_result("interrupted")
        if stopping.is_set() and bundle.record.status == "failed":
            bundle = job.without_result("interrupted")
        bundle.save(folder)
        finished(bundle.record)
        return bundle.record

    with ThreadPoolExecutor(max(2, os.cpu_count() or 2)) as pool:
        futures = [pool.submit(work, job) for job in jobs]
        pool.submit(prepare_export)
        try:
            for future in as_completed(futures):
                future.result()
        except KeyboardInterrupt:
            stopping.set()
        finally:  # after a full disk too, the rest is stopped rather than lost one by one
            kernels.stop()
    return [future.result() for future in futures], stopping.is_set()


def _measured_all(records: list[Record]) -> bool:
    ours = [record for record in records if not record.notebook]
    return {record.experiment for record in ours if record.profile and not record.skipped} == set(NAMES)


def _write_profile(records: list[Record], folder: Path) -> Path | None:
    """A user's notebook may have measured some other device, so only ours add to the profile."""
    parts = [record.profile for record in records if record.profile and not record.notebook]
    if not parts:
        return None
    profile = Profile.merged(parts)
    write_file(folder / "profile.json", profile.to_json())
    keep_profile(profile, whole=_measured_all(records))
    return folder / "profile.json"
