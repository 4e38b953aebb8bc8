"""`gpumemlab report`."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...model.errors import InputError
from ...plots.answer import Answer
from ...plots.text import counted
from ...results.files import writable_folder
from ...results.results import Record, dropped_runs, is_site, read_all, read_record, result_folders, site_copies
from .folder import INDEX, STANDALONE, SiteFolder
from .pages import Pages
from .public import public_copy

SHORTEST_ID = 4


@dataclass(frozen=True, repr=False)
class Site(Answer):
    index: Path
    standalone: Path  # the one file that can be mailed
    runs: int
    curves: list[str]
    dropped: list[str]
    damaged: list[str]

    def sentences(self) -> list[str]:
        lines = [f"Report of {counted(self.runs, 'run')}: {self.index}", f"One file to mail: {self.standalone}"]
        if self.curves:
            lines.append(f"It has curves of {', '.join(self.curves)}.")
        if self.dropped:
            lines.append(f"Dropped, and kept out: {', '.join(self.dropped)}.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        details = ("standalone", "runs", "curves", "dropped", "damaged")
        return {"report": self.index} | {name: getattr(self, name) for name in details}


def build_site(
    folders: Iterable[str | Path], out: str | Path | None = None, single: bool = False, drop: Iterable[str] = ()
) -> Site:
    """Add the folders' results to the site in `out`, and keep the runs in `drop` out of it from now on.

    With `single`, the front page is the one GPU's report.
    """
    folders = list(folders)
    first = Path(folders[0]).expanduser()
    site = SiteFolder(out or (first if is_site(first) else first / "report"))
    sources = [*folders, *site_copies(site.path)]
    dropped = dropped_runs([*folders, site.path])
    dropped |= _named_runs(list(drop), sources, dropped)

    records: list[Record] = []
    damaged: list[str] = []
    for bundle in read_all(sources, damaged, without=dropped):
        if not records:  # only now, so that a folder without results gets no site
            writable_folder(site.path)
        copy = public_copy(bundle)
        for name, content in copy.files.items():
            site.write(f"runs/{copy.record.id}/{name}", content)
        records.append(copy.record)
    if not records and not dropped:
        detail = f": {damaged[0]}" if damaged else ""
        raise InputError(f"there is no readable result under {', '.join(map(str, folders))}{detail}")

    for run_id in dropped:
        site.drop(run_id)
    pages = Pages(site, records, damaged)
    pages.write(single)
    site.remove_stale()
    curves = [study.name for study in pages.curves]
    return Site(site.path / INDEX, site.path / STANDALONE, len(records), curves, sorted(dropped), damaged)


def _named_runs(names: list[str], sources: list[str | Path], dropped: set[str]) -> set[str]:
    """The ids of runs that are named by their id, its start, or their result's folder."""
    if not names:
        return set()
    ids = {}
    for source in sources:
        for folder in result_folders(source):
            with suppress(InputError):
                ids[folder.resolve()] = read_record(folder).id
    named = set()
    for name in names:
        path = Path(name).expanduser().resolve()
        matches = {run_id for folder, run_id in ids.items() if folder == path or folder.name == name}
        if len(name) >= SHORTEST_ID:
            matches |= {run_id for run_id in [*ids.values(), *dropped] if run_id.startswith(name.lower())}
        if len(matches) != 1:
            raise InputError(
                f"cannot drop {name!r}, which names {counted(len(matches), 'run')}: "
                "give the id from a run's page, or the folder that holds its result.json"
            )
        named |= matches
    return named
