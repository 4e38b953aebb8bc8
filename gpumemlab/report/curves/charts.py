"""What to draw: one finding against one axis, with a panel for each setting of the other axes."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

from ...model.errors import InputError
from ...model.sizes import parse_size
from ...plots.text import heading
from ...results.keys import grouped
from ..gpus import Gpu
from ..studies import Run, Study, finding_name, finding_text, is_number

Line = dict[float, float]  # the finding, by place on the axis


class Axis:
    """A parameter that varies. Values that are not all distinct numbers or sizes are evenly spaced."""

    def __init__(self, study: Study, name: str) -> None:
        self.name = name
        self._index = study.axes.index(name)
        values = {text: json.loads(text) for text in study.values[name]}
        numbers = {text: _number(value) for text, value in values.items()}
        distinct_numbers = {number for number in numbers.values() if math.isfinite(number)}
        self.numeric = len(distinct_numbers) == len(values)
        in_order = sorted(values, key=lambda text: (numbers[text], text))
        self._places = numbers if self.numeric else {text: float(place) for place, text in enumerate(in_order)}
        self.labels = {self._places[text]: study.shown(name, values[text]) for text in in_order}

    def place(self, run: Run) -> float:
        """Infinite for a run from before the parameter existed."""
        return self._places.get(run.setting[self._index], math.inf)


def _number(value: Any) -> float:
    """Infinite for what is no number, so that it sorts last."""
    if isinstance(value, list) and len(value) == 1:
        return _number(value[0])
    if is_number(value):
        return value
    try:
        return parse_size(value)  # a user's notebook gets "1 KiB" as text
    except InputError:
        return math.inf


@dataclass
class Panel:
    held: str  # the other axes' values, in words
    lines: dict[Gpu, Line]
    gaps: dict[Gpu, list[float]]  # where a run gave no figure

    @property
    def places(self) -> set[float]:
        return {place for line in self.lines.values() for place in line}

    def points(self, gpu: Gpu) -> Line:
        """In order, with NaN at the gaps, which breaks the line there."""
        gaps = dict.fromkeys(self.gaps.get(gpu, []), math.nan)
        return dict(sorted((self.lines.get(gpu, {}) | gaps).items()))


@dataclass
class Chart:
    study: Study
    axis: Axis
    finding: str
    panels: list[Panel]
    twins: list[str] = field(default_factory=list)  # other findings with the very same figures

    @cached_property
    def lines(self) -> list[Line]:
        return [line for panel in self.panels for line in panel.lines.values()]

    @cached_property
    def figures(self) -> list[float]:
        return [figure for line in self.lines for figure in line.values()]

    @cached_property
    def steps(self) -> list[float]:
        """How far the finding moves from each point to the next."""
        return [line[after] - line[before] for line in self.lines for before, after in pairwise(sorted(line))]

    @property
    def moves(self) -> bool:
        return any(self.steps)

    @property
    def claim(self) -> str:
        return f"{finding_name(self.finding)} {self._trend()} {heading(self.axis.name)}"

    @property
    def span(self) -> str:
        low, high = finding_text(self.finding, min(self.figures)), finding_text(self.finding, max(self.figures))
        return low if low == high else f"{low} to {high}"

    @property
    def title(self) -> str:
        return f"{self.claim}: {self.span}"

    def _trend(self) -> str:
        if not self.steps:
            return "by"
        if not self.moves:
            return "does not move with"
        if self.axis.numeric and min(self.steps) >= 0:
            return "rises with"
        if self.axis.numeric and max(self.steps) <= 0:
            return "falls with"
        return "varies with"

    def spread(self, most: int) -> list[Panel]:
        """At most that many panels, evenly spread from the first to the last."""
        if len(self.panels) <= most:
            return self.panels
        stride = (len(self.panels) - 1) / max(most - 1, 1)
        return [self.panels[round(number * stride)] for number in range(most)]


def charts_of(study: Study) -> list[Chart]:
    """Every numeric finding against every axis along which there is a line to draw."""
    axes = [Axis(study, name) for name in study.axes]
    runs = study.best
    findings = dict.fromkeys(name for run in runs for name, value in run.findings.items() if is_number(value))
    charts = []
    for axis in axes:
        others = [other for other in axes if other is not axis]
        slices = _slices(runs, axis, others)
        for finding in findings:
            panels = [_panel(members, axis, others, finding) for members in slices]
            panels = [panel for panel in panels if len(panel.places) > 1]
            if panels:
                charts.append(Chart(study, axis, finding, panels))
    return charts


def _slices(runs: list[Run], axis: Axis, others: list[Axis]) -> list[list[Run]]:
    """The runs that differ only along `axis`, in the order of the other axes."""
    placed = [run for run in runs if math.isfinite(axis.place(run))]
    by_others = grouped(placed, lambda run: tuple(other.place(run) for other in others))
    return [by_others[places] for places in sorted(by_others)]


def _panel(runs: list[Run], axis: Axis, others: list[Axis], finding: str) -> Panel:
    held = runs[0].study.described(runs[0].record.parameters, [other.name for other in others])
    panel = Panel(held, {}, {})
    for run in runs:
        figure = run.findings.get(finding)
        if is_number(figure):
            panel.lines.setdefault(run.gpu, {})[axis.place(run)] = figure
        else:
            panel.gaps.setdefault(run.gpu, []).append(axis.place(run))
    return panel


def without_twins(charts: list[Chart]) -> list[Chart]:
    """Allocators often agree. Of charts that would look the same, the first stands for the others."""
    kept: list[Chart] = []
    for chart in charts:
        twin = next((other for other in kept if _look_the_same(chart, other)), None)
        if twin:
            twin.twins.append(chart.finding)
        else:
            kept.append(chart)
    return kept


def _look_the_same(a: Chart, b: Chart) -> bool:
    same_quantity = a.finding.rpartition(".")[2] == b.finding.rpartition(".")[2]
    return a.axis is b.axis and same_quantity and a.panels == b.panels
