"""Every page of the site, from the copies of its runs."""

from __future__ import annotations

from base64 import b64encode
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...plots.rendering import render
from ...results.files import table_csv
from ...results.results import Record
from ..curves.curve import MOST_PANELS, Curve
from ..curves.drawing import draw
from ..gpus import Gpu, group_by_gpu
from ..studies import finding_name, finding_text, studies_of
from .folder import INDEX, STANDALONE, SiteFolder
from .front import Overview, findings_line
from .public import NOTEBOOK, has_public_notebook

CHART_BUDGET, PANEL_BUDGET = 56, 120  # for a whole site, as drawing takes most of its time
FEWEST_CHARTS = 6  # of one curve
WORDS = {"finding_name": finding_name, "finding_text": finding_text, "findings_line": findings_line}


@dataclass(frozen=True)
class Place:
    """Where a page lies, and so how it reaches the site's other files."""

    site: Path
    root: str | None  # the way up to the front page; None in a file that travels alone, and so has no links
    embeds: bool = False

    def picture(self, name: str) -> str:
        if not self.embeds:
            return f"{self.root}{name}"
        return "data:image/png;base64," + b64encode((self.site / name).read_bytes()).decode()


@dataclass(frozen=True)
class Plot:
    file: str
    alt: str


class Pages:
    def __init__(self, folder: SiteFolder, records: list[Record], damaged: list[str]) -> None:
        self._folder = folder
        self._damaged = damaged
        self._statuses = Counter(record.status for record in records)
        self._gpus = group_by_gpu(records)
        self._studies = studies_of(self._gpus)
        swept = [study for study in self._studies if study.axes]
        charts_each = max(FEWEST_CHARTS, CHART_BUDGET // max(len(swept), 1))
        self.curves = {study: Curve(study, charts_each) for study in swept}
        self._inner = Place(folder.path, "../../")

    def write(self, single: bool) -> None:
        """The front page comes last, so that it never links to a page that is not there yet."""
        curve_plots = self._write_curves()
        for gpu in self._gpus:
            self._write_gpu(gpu)
        self._write_runs()
        if single and len(self._gpus) == 1:
            template, values = "gpu", self._about(self._gpus[0])
        else:
            template, values = "front", self._front() | {"curve_plots": curve_plots}
        self._page(STANDALONE, template, Place(self._folder.path, None, embeds=True), **values)
        self._page(INDEX, template, Place(self._folder.path, "", embeds=single), **values)

    def _page(self, name: str, template: str, at: Place, **values: Any) -> None:
        shared = {"studies": self._studies, "curves": self.curves, "words": WORDS}
        self._folder.write(name, render(f"site/{template}", at=at, **shared, **values))

    def _write_curves(self) -> dict[Curve, list[Plot]]:
        charts = sum(len(curve.charts) for curve in self.curves.values())
        panels = min(MOST_PANELS, max(1, PANEL_BUDGET // max(charts, 1)))
        plots = {}
        for study, curve in self.curves.items():
            files = [self._folder.write_plot(draw(chart, panels).png()) for chart in curve.charts]
            plots[curve] = [Plot(file, chart.title) for file, chart in zip(files, curve.charts, strict=True)]
            self._folder.write(f"curves/{study.key}/curve.csv", table_csv(curve.listings()[0]))
            self._page(f"curves/{study.key}/{INDEX}", "curve", self._inner, curve=curve, plots=plots[curve])
        return plots

    def _write_gpu(self, gpu: Gpu) -> None:
        if gpu.profile:
            self._folder.write(f"gpus/{gpu.key}/profile.json", gpu.profile.to_json())
        self._page(f"gpus/{gpu.key}/{INDEX}", "gpu", self._inner, **self._about(gpu))

    def _about(self, gpu: Gpu) -> dict[str, Any]:
        return {"gpu": gpu, "runs": [run for study in self._studies for run in study.by_gpu.get(gpu, [])]}

    def _write_runs(self) -> None:
        runs = [run for study in self._studies for run in study.runs]
        for run in runs:
            copy = f"runs/{run.record.id}"
            has_notebook = (self._folder.path / copy / NOTEBOOK).is_file()
            old = not has_public_notebook(run.record)
            self._page(f"{copy}/{INDEX}", "run", self._inner, run=run, has_notebook=has_notebook, old=old)

    def _front(self) -> dict[str, Any]:
        overviews = [Overview(study) for study in self._studies]
        overlays = {overview: self._overlay(overview) for overview in overviews if overview.leads}
        return {
            "gpus": self._gpus,
            "statuses": self._statuses,
            "overviews": overviews,
            "overlays": overlays,
            "damaged": len(self._damaged),  # their paths are for the command to tell
        }

    def _overlay(self, overview: Overview) -> Plot | None:
        try:
            picture = overview.plot(self._folder.path / "runs")
        except (ValueError, KeyError, AttributeError, TypeError) as error:  # a column was edited or removed
            self._damaged.append(f"a table of {overview.study.name} cannot be plotted: {error}")
            return None
        return Plot(self._folder.write_plot(picture.png()), picture.alt) if picture else None
