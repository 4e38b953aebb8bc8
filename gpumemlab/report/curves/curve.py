"""A swept experiment's table and plots, the same for the site and for a notebook."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...model.errors import InputError, unknown
from ...plots import markup
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from ...plots.text import counted, heading
from ...results.loading import readable_results
from ...results.results import with_whole_numbers
from ..gpus import group_by_gpu
from ..studies import Run, Study, finding_name, studies_of
from .charts import Axis, Chart, charts_of, without_twins
from .drawing import draw

if TYPE_CHECKING:
    from pandas import DataFrame

    from ...plots.style import Picture

MOST_PANELS = 6
MOST_CHARTS = 48


class Curve(Answer):
    """How one experiment's findings move with the parameters that vary among its runs."""

    def __init__(self, study: Study, most_charts: int = MOST_CHARTS) -> None:
        self.study = study
        self.axes = study.axes
        self._all_charts = charts_of(study)
        moving = {chart.finding for chart in self._all_charts if chart.moves}
        # Beside findings that move, those that never do are named rather than drawn.
        worth_drawing = [chart for chart in self._all_charts if chart.finding in moving or not moving]
        self._still = {chart.finding for chart in self._all_charts} - {chart.finding for chart in worth_drawing}
        self._distinct = without_twins(worth_drawing)
        self.charts: list[Chart] = sorted(self._distinct, key=lambda chart: not chart.moves)[:most_charts]

    @cached_property
    def runs(self) -> list[Run]:
        """The best run of each GPU and setting, along the axes."""
        axes = [Axis(self.study, name) for name in self.axes]
        gpus = list(self.study.by_gpu)
        return sorted(self.study.best, key=lambda run: [*(axis.place(run) for axis in axes), gpus.index(run.gpu)])

    @cached_property
    def findings(self) -> list[str]:
        return list(dict.fromkeys(name for run in self.runs for name in run.findings))

    def introduction(self) -> str:
        axes = " × ".join(f"{heading(name)} ({len(self.study.values[name])} values)" for name in self.axes)
        origins = " and ".join(dict.fromkeys(gpu.origin for gpu in self.study.by_gpu))
        return f"{self.study.name} over {axes}, on {counted(len(self.study.by_gpu), f'{origins} GPU')}."

    def caveats(self) -> list[str]:
        """What the plots leave out."""
        lines = []
        if self._still:
            names = "; ".join(finding_name(name) for name in self.findings if name in self._still)
            lines.append(f"These never move, so only the table has them: {names}.")
        if not self.charts:
            lines.append("There is no line to draw: no two runs with a numeric finding differ in one parameter alone.")
        if len(self._distinct) > len(self.charts):
            lines.append(
                f"Only {len(self.charts)} of {len(self._distinct)} plots are drawn; the table has every figure."
            )
        missing = sum(not run.record.has_findings for run in self.runs)
        if missing:
            lines.append(f"Failed or skipped, and so not drawn: {missing:,} of {counted(len(self.runs), 'point')}.")
        return lines

    def sentences(self) -> list[str]:
        return [self.introduction(), *(f"{chart.title}." for chart in self.charts), *self.caveats()]

    def figure(self) -> Html:
        return markup.joined(*(markup.image(draw(chart, MOST_PANELS).png(), chart.title) for chart in self.charts))

    def listings(self) -> list[list[Row]]:
        return [[self._row(run) for run in self.runs]]

    def _row(self, run: Run) -> Row:
        record = run.record
        row: Row = {"gpu": run.gpu.name, "origin": record.origin}
        outcome = {"status": record.status, "run": record.id}

        def add(kind: str, name: str, value: Any) -> None:
            taken = name in row or name in outcome
            row[f"{kind}.{name}" if taken else name] = value

        for name in self.axes:
            add("parameters", name, record.parameters.get(name))
        for name in self.findings:
            add("findings", name, run.findings.get(name))
        return row | outcome

    @property
    def table(self) -> DataFrame:
        """A row for each GPU and setting, with a column for each axis and finding."""
        return with_whole_numbers(super().table)

    def plot(self, finding: str | None = None, axis: str | None = None, panels: int = MOST_PANELS) -> Picture:
        """A matplotlib figure of one finding against one axis; by default the first of each."""
        if finding and finding not in self.findings:
            raise unknown("finding", finding, self.findings)
        if axis and axis not in self.axes:
            raise unknown("axis", axis, self.axes)
        for chart in [*self.charts, *self._all_charts]:
            if finding in (None, chart.finding) and axis in (None, chart.axis.name):
                return draw(chart, max(panels, 1))
        raise InputError(
            "there is no line to draw: it needs a numeric finding, and runs that differ in that axis alone"
        )

    def to_dict(self) -> dict[str, Any]:
        return {"summary": self.sentences(), "axes": self.axes, "rows": self.listings()[0]}


def curves(*folders: str | Path) -> dict[str, Curve]:
    """By experiment, the curve of each one whose runs under these folders differ in a parameter."""
    gpus = group_by_gpu(bundle.record for bundle in readable_results(folders))
    found = {study.name: Curve(study) for study in studies_of(gpus) if study.axes}
    if not found:
        raise InputError(f"no two runs under {', '.join(map(str, folders))} differ in a parameter: run a sweep first")
    return found
