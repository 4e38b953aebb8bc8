"""Every page and plot of the site, made from the copies of its runs."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from pathlib import Path
from typing import Any

from .. import __version__
from ..plots.markup import Html, render
from ..plots.text import cell
from ..results.files import table_csv
from ..results.results import grouped, read_bundle
from .curve import Curve
from .drawing import draw
from .gpus import Gpu, joint_name
from .public import NOTEBOOK
from .studies import Run, Study, finding_name

INDEX = "index.html"
STANDALONE = "standalone.html"
LEADING = ("allocation-sweep", "fragmentation")  # the front page opens with these, and overlays their GPUs
PROFILE_PARTS = {
    "allocators": "the allocators",
    "withheld_bytes": "the largest block",
    "heap": "the device heap",
    "launch": "launch costs",
}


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

    def overlay(self, site: Path) -> Html | None:
        """Draw the GPUs in one plot. Of those whose findings agree, it has the first."""
        from ..experiments.overlay import overlay  # which loads pandas

        runs = [(run.gpu.name, read_bundle(site / "runs" / run.record.id)) for run, *_ in self.columns]
        picture = overlay(self.study.name, runs, allocators=("malloc", "managed"))
        return picture.html() if picture else None


def _as_shown(run: Run) -> object:
    figures = frozenset((name, cell(name, value)) for name, value in run.findings.items())
    return run.gpu.origin, run.setting, run.record.status, run.record.provenance.gpumemlab, run.verdict, figures


def _profile_gaps(gpu: Gpu) -> list[str]:
    """What keeps a GPU's profile from standing in for it."""
    return [words for name, words in PROFILE_PARTS.items() if getattr(gpu.profile, name) in (None, {})]


def site_files(
    site: Path, gpus: list[Gpu], studies: list[Study], curves: dict[Study, Curve], damaged: list[str]
) -> dict[str, bytes]:
    """Make the site's files. The front page is last, so it never links to a page that is not written yet."""
    files = {}
    curve_plots = {curve: [draw(chart).html() for chart in curve.charts] for curve in curves.values()}

    def embedded(picture: str) -> str:
        return f"data:image/png;base64,{b64encode((site / picture).read_bytes()).decode()}"

    def add_page(name: str, template: str, **values: Any) -> None:
        """A page's `root` is its way up to the front page. The one that travels alone has none, and so no links."""
        files[name] = render(
            template,
            root=None if name == STANDALONE else "../" * name.count("/"),
            embedded=embedded,
            studies=studies,
            curves=curves,
            curve_plots=curve_plots,
            damaged=len(damaged),  # their paths are for the command to tell
            version=__version__,
            finding_name=finding_name,
            joint_name=joint_name,
            profile_gaps=_profile_gaps,
            **values,
        ).encode()

    for study, curve in curves.items():
        files[f"curves/{study.key}/curve.csv"] = table_csv(curve.rows)
        add_page(f"curves/{study.key}/index.html", "site/curve", curve=curve)
    for gpu in gpus:
        if gpu.profile:
            files[f"gpus/{gpu.key}/profile.json"] = gpu.profile.to_json().encode()
        add_page(f"gpus/{gpu.key}/index.html", "site/gpu", gpu=gpu)
    for study in studies:
        for run in study.runs:
            folder = f"runs/{run.record.id}"
            add_page(f"{folder}/index.html", "site/run", run=run, has_notebook=(site / folder / NOTEBOOK).is_file())

    if len(gpus) == 1:  # its report is the front page
        for name in STANDALONE, INDEX:
            add_page(name, "site/gpu", gpu=gpus[0])
        return files
    overviews = [Overview(study) for study in studies if study.headline]
    overlays = {}
    for overview in overviews:
        try:
            if overview.leads and overview.one_setting:
                overlays[overview] = overview.overlay(site)
        except (ValueError, KeyError, AttributeError, TypeError) as error:  # a column was edited or removed
            damaged.append(f"a table of {overview.study.name} cannot be plotted: {error}")
    statuses = Counter(record.status for gpu in gpus for record in gpu.records)
    for name in STANDALONE, INDEX:
        add_page(name, "site/front", gpus=gpus, statuses=statuses, overviews=overviews, overlays=overlays)
    return files
