"""`gpumemlab report`: a static site from result folders. It holds a copy of each result, so it rebuilds from itself.

The site's folder may hold the user's own files too. Two of ours have plain names, and are replaced only where they bear
our mark. Every other has a run's id or a digest in its path, so it cannot be the user's by chance.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..model.errors import InputError
from ..plots.answer import DataAnswer
from ..plots.text import counted
from ..results.files import writable_folder, write_file
from ..results.results import (
    DROPPED,
    RECORD,
    Record,
    dropped_runs,
    is_our_page,
    is_site,
    read_all,
    read_record,
    site_copies,
)
from .curve import curves_of
from .gpus import group_by_gpu
from .pages import INDEX, STANDALONE, site_files
from .public import NOTEBOOK, public_copy
from .studies import studies_of

SHORTEST_ID = 4
REBUILT_FILE = re.compile(
    r"gpus/[0-9a-f]{10}/(index\.html|profile\.json)"
    r"|curves/[0-9a-f]{10}/(index\.html|curve\.csv)"
    r"|plots/gpumemlab-[0-9a-f]{16}\.png"  # as 0.2 wrote them
)


@dataclass(frozen=True, repr=False)
class Site(DataAnswer):
    report: Path  # the front page
    standalone: Path  # the one file that can be mailed
    runs: int
    curves: list[str]
    dropped: list[str]
    damaged: list[str]

    def verdict(self) -> list[str]:
        lines = [f"Report of {counted(self.runs, 'run')}: {self.report}", f"One file to mail: {self.standalone}"]
        if self.dropped:
            lines.append(f"Dropped, and kept out: {', '.join(self.dropped)}.")
        return lines


def build_site(folders: Sequence[str | Path], out: str | Path | None = None, drop: Iterable[str] = ()) -> Site:
    """Add the folders' results to the site in `out`, and keep the runs in `drop` out of it from now on."""
    first = Path(folders[0]).expanduser()
    default = first if is_site(first) else first / "report"
    site = Path(out or default).expanduser().absolute()
    for name in INDEX, STANDALONE:
        if (site / name).exists() and not is_our_page(site / name):
            raise InputError(f"{site} has a file {name} that gpumemlab did not write: choose another folder")
    sources = [*folders, *site_copies(site)]
    dropped = dropped_runs([*folders, site])
    dropped |= {_run_id(name, sources, dropped) for name in drop}

    records: list[Record] = []
    damaged: list[str] = []
    for bundle in read_all(sources, damaged, without=dropped):
        if not records:  # only now, so that a folder without results gets no site
            writable_folder(site)
        copy = public_copy(bundle)
        folder = site / "runs" / copy.record.id
        if NOTEBOOK not in copy.files and copy.record.status == "failed":  # an earlier release published it
            (folder / NOTEBOOK).unlink(missing_ok=True)
        for name, content in copy.files.items():
            write_file(folder / name, content)
        records.append(copy.record)
    if not records and not dropped:
        detail = f": {damaged[0]}" if damaged else ""
        raise InputError(f"there is no readable result under {', '.join(map(str, folders))}{detail}")

    for run_id in dropped:
        _drop(site / "runs" / run_id)
    gpus = group_by_gpu(records)
    studies = studies_of(gpus)
    curves = curves_of(studies)
    files = site_files(site, gpus, studies, curves, damaged)
    for name, content in files.items():
        write_file(site / name, content)
    for part in "gpus", "curves", "plots":  # of earlier builds
        for path in list((site / part).rglob("*")):
            name = path.relative_to(site).as_posix()
            if REBUILT_FILE.fullmatch(name) and name not in files:
                _remove(path)
    swept = [study.name for study in curves]
    return Site(site / INDEX, site / STANDALONE, len(records), swept, sorted(dropped), damaged)


def _drop(copy: Path) -> None:
    """Remove a run's copy, and leave the mark that keeps it out."""
    write_file(copy.with_suffix(DROPPED), b"Delete this file to let the run back in.\n")
    if is_site(copy):
        names = [INDEX, NOTEBOOK, RECORD]
        with suppress(InputError):
            names += read_record(copy).file_names
        for name in names:
            _remove(copy / name)


def _remove(path: Path) -> None:
    path.unlink(missing_ok=True)
    with suppress(OSError):  # the folder still holds something
        path.parent.rmdir()


def _run_id(name: str, sources: list[str | Path], dropped: set[str]) -> str:
    """Find the run that is named by its id, the start of that, or its result's folder."""
    path = Path(name).expanduser()
    if (path / RECORD).is_file():
        return read_record(path).id
    folder_names = {bundle.record.id: bundle.folder and bundle.folder.name for bundle in read_all(sources, [])}
    matches = {
        run_id
        for run_id in [*folder_names, *dropped]
        if folder_names.get(run_id) == name or (len(name) >= SHORTEST_ID and run_id.startswith(name.lower()))
    }
    if len(matches) != 1:
        raise InputError(
            f"cannot drop {name!r}, which names {counted(len(matches), 'run')}: "
            "give the id from a run's page, or the folder that holds its result.json"
        )
    return matches.pop()
