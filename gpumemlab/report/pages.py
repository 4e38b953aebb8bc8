"""Every page and plot of the site, made from the copies of its runs."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import __version__
from ..plots.markup import render
from ..plots.text import cell
from ..results.files import short_digest, table_csv
from ..results.results import Record, grouped, read_bundle
from .curve import curves_of
from .drawing import draw
from .gpus import Gpu, group_by_gpu, joint_name
from .public import NOTEBOOK
from .studies import Run, Study, finding_name, studies_of

if TYPE_CHECKING:
    from ..plots.style import Picture

INDEX, STANDALONE = "index.html", "standalone.html"
LEADING = ("allocation-sweep", "fragmentation")  # the front page opens with these, and overlays their GPUs
PROFILE_PARTS = {
    "allocators": "the allocators",
    "withheld_bytes": "the largest block",
    "heap": "the device heap",
    "launch": "launch costs",
}


class Plot(NamedTuple):
    file: str
    alt: str


class Overview:
    """One experiment's answer on each GPU that has one."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.leads = study.ours and study.name in LEADING
        self.runs = [run for run in study.headline.values() if run.good_repeats]
        self.without_findings = [run for run in study.headline.values() if not run.good_repeats]
        self.one_setting = len({run.setting for run in self.runs}) == 1
        self.findings = dict.fromkeys(name for run in self.runs for name in run.findings)
        # The runs that agree: measured ones first, then the most common.
        self.columns = sorted(grouped(self.runs, _as_shown).values(), key=lambda runs: (runs[0].gpu.origin, -len(runs)))
        self.verdicts = grouped(self.columns, lambda runs: runs[0].verdict)

    def overlay(self, site: Path) -> Picture | None:
        """Draw the GPUs in one plot. Of those whose findings agree, it has the first."""
        from ..experiments.overlay import overlay  # which loads pandas

        runs = [(run.gpu.name, read_bundle(site / "runs" / run.record.id)) for run, *_ in self.columns]
        return overlay(self.study.name, runs, allocators=("malloc", "managed"))


def _as_shown(run: Run) -> object:
    figures = frozenset((name, cell(name, value)) for name, value in run.findings.items())
    return run.gpu.origin, run.setting, run.record.status, run.record.provenance.gpumemlab, run.verdict, figures


def _profile_gaps(gpu: Gpu) -> list[str]:
    """What keeps a GPU's profile from standing in for it."""
    return [words for name, words in PROFILE_PARTS.items() if getattr(gpu.profile, name) in (None, {})]


class Pages:
    """The site's pages. In `files` the front page is last, so it never links to a page that is not written yet."""

    def __init__(self, site: Path, records: list[Record], damaged: list[str]) -> None:
        self.files: dict[str, bytes] = {}
        self._site = site
        gpus = group_by_gpu(records)
        studies = studies_of(gpus)
        self.curves = curves = curves_of(studies)
        self._render = partial(
            render,
            studies=studies,
            curves=curves,
            curve_plots={curve: [self._plot(draw(chart)) for chart in curve.charts] for curve in curves.values()},
            damaged=len(damaged),  # their paths are for the command to tell
            version=__version__,
            finding_name=finding_name,
            joint_name=joint_name,
            profile_gaps=_profile_gaps,
        )

        for study, curve in curves.items():
            self.files[f"curves/{study.key}/curve.csv"] = table_csv(curve.rows)
            self._page(f"curves/{study.key}/index.html", "site/curve", curve=curve)
        for gpu in gpus:
            if gpu.profile:
                self.files[f"gpus/{gpu.key}/profile.json"] = gpu.profile.to_json().encode()
            self._page(f"gpus/{gpu.key}/index.html", "site/gpu", gpu=gpu)
        for study in studies:
            for run in study.runs:
                has_notebook = (site / "runs" / run.record.id / NOTEBOOK).is_file()
                self._page(f"runs/{run.record.id}/index.html", "site/run", run=run, has_notebook=has_notebook)

        if len(gpus) == 1:  # its report is the front page
            for name in STANDALONE, INDEX:
                self._page(name, "site/gpu", holds_pictures=True, gpu=gpus[0])
            return
        overviews = [Overview(study) for study in studies if study.headline]
        overlays = {}
        for overview in overviews:
            try:
                if overview.leads and overview.one_setting and (picture := overview.overlay(site)):
                    overlays[overview] = self._plot(picture)
            except (ValueError, KeyError, AttributeError, TypeError) as error:  # a column was edited or removed
                damaged.append(f"a table of {overview.study.name} cannot be plotted: {error}")
        statuses = Counter(record.status for record in records)
        for name in STANDALONE, INDEX:
            self._page(name, "site/front", gpus=gpus, statuses=statuses, overviews=overviews, overlays=overlays)

    def _page(self, name: str, template: str, holds_pictures: bool = False, **values: Any) -> None:
        """Add a page. Its `root` is the way up to the front page, and `address` gives that of a picture."""
        root = "../" * name.count("/")
        travels_alone = name == STANDALONE  # so it has no links
        address = self._embedded if travels_alone or holds_pictures else lambda picture: root + picture
        page = self._render(template, root=None if travels_alone else root, address=address, **values)
        self.files[name] = page.encode()

    def _plot(self, picture: Picture) -> Plot:
        png = picture.png()
        name = f"plots/gpumemlab-{short_digest(png, 16)}.png"
        self.files[name] = png
        return Plot(name, picture.alt)

    def _embedded(self, name: str) -> str:
        png = self.files.get(name) or (self._site / name).read_bytes()
        return f"data:image/png;base64,{b64encode(png).decode()}"
