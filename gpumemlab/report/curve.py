"""A sweep's findings as sentences, plots and a table, the same for the site and for a notebook."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..model.errors import InputError, unknown
from ..plots import markup
from ..plots.answer import Answer, Row, Table
from ..plots.colours import ALLOCATOR_COLOURS
from ..plots.text import counted, heading
from ..results.loading import readable_results
from ..results.results import with_whole_numbers
from .charts import Axis, Chart, as_number
from .drawing import MOST_PANELS, draw
from .gpus import group_by_gpu
from .studies import Run, Study, finding_name, studies_of

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..plots.style import Picture

MOST_CHARTS = 16
UNITS = ("_bytes", "share", "seconds")
Quantities = dict[str, dict[str, str]]  # the findings that measure each, with what each is about, such as an allocator


class Curve(Answer):
    """How one experiment's findings move with the parameters that vary among its runs."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.axes = study.axes
        self.repeats = max(len(run.repeats) for run in study.best)
        self.runs = sorted(study.best, key=lambda run: [(as_number(value), value) for value in run.setting])
        self.findings = dict.fromkeys(name for run in study.best for name in run.findings)
        self._axes = {name: Axis(name, self.axes, self.runs) for name in self.axes}
        self._quantities = _by_quantity(self.findings)

        drawable = self._charts(self._quantities, self._axes.values())
        self._telling = [chart for chart in drawable if not chart.is_constant] or drawable
        self._constant = {chart.quantity for chart in drawable} - {chart.quantity for chart in self._telling}
        self.charts = self._telling[:MOST_CHARTS]

    def _charts(self, quantities: Quantities, axes: Collection[Axis]) -> list[Chart]:
        """Make the charts that have something to draw, with those that move first and the constant ones last.

        Beside an axis of numbers, an axis of words gives lines to compare, and no charts of its own.
        """
        axes = [axis for axis in axes if axis.swept and axis.numeric] or axes
        charts = (Chart(*quantity, axis, self._axes.values()) for quantity in quantities.items() for axis in axes)
        drawable = (chart for chart in charts if chart.has_a_line)
        return sorted(drawable, key=lambda chart: (not chart.moves, chart.is_constant))

    def introduction(self) -> str:
        varied = list(map(heading, self.axes))
        if self.repeats > 1:
            varied.append(f"{self.repeats} repeats")
        drawn = {gpu for chart in self.charts for gpu in chart.lines} or {run.gpu for run in self.runs}
        origins = " and ".join(sorted({gpu.origin for gpu in drawn}))
        return f"{self.study.name} over {' × '.join(varied)}, on {counted(len(drawn), f'{origins} GPU')}."

    def verdict(self) -> list[str]:
        return [self.introduction(), *(f"{chart.title}." for chart in self.charts)]

    def figure(self) -> markup.Html:
        return markup.joined(*(draw(chart).html() for chart in self.charts))

    def tables(self) -> list[Table]:
        return [Table(self.rows)]

    def caveats(self) -> list[str]:
        """Say what the plots leave out."""
        lines = []
        if self._constant:
            names = "; ".join(map(finding_name, sorted(self._constant)))
            lines.append(f"These never move, so only the table has them: {names}.")
        if self.axes and not self.charts:
            lines.append("There is no line to draw: no two runs with a numeric finding differ in one parameter alone.")
        if len(self._telling) > MOST_CHARTS:
            lines.append(f"Only {MOST_CHARTS} of {len(self._telling)} plots are drawn; the table has every figure.")
        if missing := sum(len(run.repeats) - run.good_repeats for run in self.runs):
            lines.append(f"Failed or skipped, and so not drawn: {counted(missing, 'run')}.")
        return lines

    @property
    def rows(self) -> list[Row]:
        return [self._row(run) for run in self.runs]

    def _row(self, run: Run) -> Row:
        row: Row = {"gpu": run.gpu.name, "origin": run.gpu.origin}
        outcome: Row = {"repeats": run.good_repeats} if self.repeats > 1 else {}
        outcome |= {"status": run.record.status, "run": run.record.id}

        def add(kind: str, name: str, value: Any) -> None:
            row[f"{kind}.{name}" if name in row or name in outcome else name] = value

        for name in self.axes:
            add("parameters", name, run.record.settings.get(name))
        for name in self.findings:
            add("findings", name, run.findings.get(name))
            if self.repeats > 1:
                row[f"{name}.low"], row[f"{name}.high"] = run.bands.get(name, (None, None))
        return row | outcome

    @property
    def table(self) -> DataFrame:
        """A row for each GPU and setting, with a column for each axis and finding. Repeats give their median."""
        return with_whole_numbers(super().table)

    def plot(self, finding: str | None = None, axis: str | None = None, panels: int = MOST_PANELS) -> Picture:
        """Draw one finding against one axis, by default the first of each, as a matplotlib figure.

        For findings nested by allocator, `"waste"` gives a line for each allocator, and `"torch.waste"` just the one.
        The ending `_bytes` may be left out.
        """
        if axis and axis not in self.axes:
            raise unknown("axis", axis, self.axes)
        quantities = self._named(finding) if finding else self._quantities
        charts = self._charts(quantities, [self._axes[axis]] if axis else self._axes.values())
        if not charts:
            raise InputError(
                "there is no line to draw: it needs a numeric finding, and runs that differ in one axis alone"
            )
        return draw(charts[0], max(panels, 1))

    def _named(self, finding: str) -> Quantities:
        known = {name: {name: ""} for name in self.findings} | self._quantities
        for name in finding, f"{finding}_bytes":
            if name in known:
                return {name: known[name]}
        raise unknown("finding", finding, known)


def _by_quantity(findings: Collection[str]) -> Quantities:
    """Group findings by what they measure: `waste`, whether that is nested as `malloc.waste` or as `waste.malloc`."""
    names = {name: name.rpartition(".") for name in findings}
    nests_allocators = {outer for outer, _, inner in names.values() if outer and inner in ALLOCATOR_COLOURS}
    quantities: Quantities = defaultdict(dict)
    for name, (outer, _, inner) in names.items():
        if outer in nests_allocators or outer.endswith(UNITS):
            quantities[outer][name] = inner
        else:
            quantities[inner][name] = outer
    return quantities


def curves_of(studies: list[Study]) -> dict[Study, Curve]:
    """The curve of each study that varied a parameter or has repeats."""
    return {study: Curve(study) for study in studies if study.axes or any(run.record.repeat for run in study.runs)}


def curves(*folders: str | Path) -> dict[str, Curve]:
    """Give the curve of each experiment that was swept under these folders, by the experiment's name."""
    found = curves_of(studies_of(group_by_gpu(bundle.record for bundle in readable_results(folders))))
    if not found:
        raise InputError(f"no two runs under {', '.join(map(str, folders))} differ in a parameter: run a sweep first")
    return {study.name: curve for study, curve in found.items()}
