"""Every page and plot of the site, made from the copies of its runs."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import __version__
from ..plots.markup import render
from ..plots.text import cell
from ..results.files import short_digest, table_csv
from ..results.results import Record, read_bundle
from .curve import curves_of
from .drawing import draw
from .gpus import Gpu, group_by_gpu, grouped, joint_name
from .public import NOTEBOOK
from .studies import Run, Study, finding_name, studies_of

if TYPE_CHECKING:
    from ..plots.style import Picture

INDEX, STANDALONE = "index.html", "standalone.html"
LEADING = ("allocation-sweep", "fragmentation")  # the front page opens with these, and overlays their GPUs
OVERLAID_ALLOCATORS = ("malloc", "managed")
PROFILE_PARTS = {
    "allocators": "the allocators",
    "withheld_bytes": "the largest block",
    "heap": "the device heap",
    "launch": "launch costs",
}


class Place(NamedTuple):
    """Where a page lies, and so how it reaches the site's other files."""

    root: str | None  # the way up to the front page; None in a file that travels alone, and so has no links
    picture: Callable[[str], str]  # gives the address of a picture from its name in the site


class Plot(NamedTuple):
    file: str
    alt: str


class Overview:
    """One experiment's answer on each GPU that has one."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.leads = study.ours and study.name in LEADING
        self.runs = [run for run in study.headline.values() if run.record.has_findings]
        self.without_findings = [run for run in study.headline.values() if not run.record.has_findings]
        self.one_setting = len({run.setting for run in self.runs}) == 1
        self.findings = dict.fromkeys(name for run in self.runs for name in run.findings)
        # The runs that agree: measured ones first, then the most common.
        self.columns = sorted(grouped(self.runs, _as_shown).values(), key=lambda runs: (runs[0].gpu.origin, -len(runs)))
        self.verdicts = grouped(self.columns, lambda runs: runs[0].verdict)

    def overlay(self, copies: Path) -> Picture | None:
        """Draw the GPUs in one plot. Of those whose findings agree, it has the first."""
        if not self.leads or not self.one_setting:
            return None
        from ..experiments.overlay import overlay  # which loads pandas

        runs = [(run.gpu.name, read_bundle(copies / run.record.id)) for run, *_ in self.columns]
        return overlay(self.study.name, runs, OVERLAID_ALLOCATORS)


def _as_shown(run: Run) -> object:
    figures = tuple((name, cell(name, value)) for name, value in run.findings.items())
    return run.gpu.origin, run.setting, run.record.status, run.record.provenance.gpumemlab, run.verdict, figures


def _profile_gaps(gpu: Gpu) -> list[str]:
    """What keeps a GPU's profile from standing in for it."""
    return [words for name, words in PROFILE_PARTS.items() if getattr(gpu.profile, name) in (None, {})]


WORDS = {"finding_name": finding_name, "joint_name": joint_name, "profile_gaps": _profile_gaps}


class Pages:
    """The site's pages. In `files` the front page is last, so it never links to a page that is not written yet."""

    def __init__(self, site: Path, records: list[Record], damaged: list[str]) -> None:
        self.files: dict[str, bytes] = {}
        self._site, self._damaged = site, damaged
        gpus = group_by_gpu(records)
        studies = studies_of(gpus)
        self.curves = curves_of(studies)
        self._shared = {
            "studies": studies,
            "curves": self.curves,
            "curve_plots": {
                curve: [self._plot(draw(chart)) for chart in curve.charts] for curve in self.curves.values()
            },
            "words": WORDS,
            "version": __version__,
            "damaged": len(damaged),  # their paths are for the command to tell
        }

        inner = Place("../../", lambda name: f"../../{name}")
        for study, curve in self.curves.items():
            self.files[f"curves/{study.key}/curve.csv"] = table_csv(curve.rows())
            self._page(f"curves/{study.key}/{INDEX}", "curve", inner, curve=curve)
        for gpu in gpus:
            if gpu.profile:
                self.files[f"gpus/{gpu.key}/profile.json"] = gpu.profile.to_json().encode()
            self._page(f"gpus/{gpu.key}/{INDEX}", "gpu", inner, gpu=gpu)
        for run in (run for study in studies for run in study.runs):
            copy = f"runs/{run.record.id}"
            self._page(f"{copy}/{INDEX}", "run", inner, run=run, has_notebook=(site / copy / NOTEBOOK).is_file())

        # The front page of one GPU is that GPU's report.
        template, values = ("gpu", {"gpu": gpus[0]}) if len(gpus) == 1 else ("front", self._front(gpus, studies))
        self._page(STANDALONE, template, Place(None, self._embedded), **values)
        self._page(INDEX, template, Place("", self._embedded if len(gpus) == 1 else lambda name: name), **values)

    def _page(self, name: str, template: str, at: Place, **values: Any) -> None:
        self.files[name] = render(f"site/{template}", at=at, **self._shared, **values).encode()

    def _plot(self, picture: Picture) -> Plot:
        png = picture.png()
        name = f"plots/gpumemlab-{short_digest(png, 16)}.png"
        self.files[name] = png
        return Plot(name, picture.alt)

    def _embedded(self, name: str) -> str:
        png = self.files.get(name) or (self._site / name).read_bytes()
        return f"data:image/png;base64,{b64encode(png).decode()}"

    def _front(self, gpus: list[Gpu], studies: list[Study]) -> dict[str, Any]:
        overviews = [Overview(study) for study in studies if study.headline]
        overlays = {}
        for overview in overviews:
            try:
                picture = overview.overlay(self._site / "runs")
                if picture:
                    overlays[overview] = self._plot(picture)
            except (ValueError, KeyError, AttributeError, TypeError) as error:  # a column was edited or removed
                self._damaged.append(f"a table of {overview.study.name} cannot be plotted: {error}")
        statuses = Counter(record.status for gpu in gpus for record in gpu.records)
        return {"gpus": gpus, "statuses": statuses, "overviews": overviews, "overlays": overlays}
