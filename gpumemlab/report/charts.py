"""What to draw of a sweep: one quantity against one axis, and what its lines show."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

from ..model.errors import InputError
from ..model.sizes import parse_size
from ..plots.text import cell, heading
from .gpus import Gpu, grouped
from .studies import Run, Study, finding_name, is_number, part_of


class Axis:
    """A parameter that varies. Values that are not all distinct numbers or sizes are evenly spaced."""

    def __init__(self, study: Study, name: str) -> None:
        self.name = name
        runs = [run for run in study.best if name in run.setting]  # an older run may lack the parameter
        values = {run.setting[name]: json.loads(run.setting[name]) for run in runs}
        numbers = {text: _number(value) for text, value in values.items()}
        self.numeric = len(set(numbers.values()) - {math.inf}) == len(values)
        in_order = sorted(values, key=lambda text: (numbers[text], text))
        self._places = numbers if self.numeric else {text: place for place, text in enumerate(in_order)}
        self.labels = {self._places[text]: study.shown(name, values[text]) for text in in_order}

        others = [other for other in study.axes if other != name]
        alike = grouped(runs, lambda run: (run.gpu, run.along(others)))
        self.swept = [
            run for own in alike.values() if len(own) > 1 for run in own
        ]  # they differ from another only here
        self.places = sorted({self.place(run) for run in self.swept})

    def place(self, run: Run) -> float:
        return self._places.get(run.setting.get(self.name, ""), math.inf)

    def label(self, run: Run) -> str:
        return self.labels.get(self.place(run), "")


def _number(value: Any) -> float:
    """Read a value as a number. What is no number is infinite, so that it sorts last."""
    if isinstance(value, list) and len(value) == 1:
        return _number(value[0])
    try:
        return value if is_number(value) else parse_size(value)  # a user's notebook gets "1 KiB" as text
    except InputError:
        return math.inf


class Point(NamedTuple):
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Line:
    gpu: Gpu
    series: str  # the allocator, and the values of the other axes that are words
    held: str  # the values of the other axes that are numbers
    points: dict[float, Point] = field(default_factory=dict, compare=False)  # by place on the axis


class Chart:
    """One quantity against one axis, with a line for each GPU, series and setting of the other axes."""

    def __init__(self, study: Study, quantity: str, axis: Axis, axes: list[Axis]) -> None:
        self.study, self.quantity, self.axis = study, quantity, axis
        others = [other for other in axes if other is not axis and len(set(map(other.place, axis.swept))) > 1]
        self.series_axes = [other for other in others if not other.numeric]
        self._varying = [other.name for other in (axis, *others)]
        lines: dict[Line, Line] = {}
        for run in sorted(axis.swept, key=lambda run: [other.place(run) for other in others]):
            held = run.described(other.name for other in others if other.numeric)
            labels = [other.label(run) for other in self.series_axes]
            for finding, band in run.bands.items():
                part = part_of(finding, quantity)
                if part is None:
                    continue
                # Where the allocator is an axis too, the axis names it.
                words = labels if part in ("", axis.label(run), *labels) else [part, *labels]
                line = Line(run.gpu, ", ".join(words), held)
                lines.setdefault(line, line).points[axis.place(run)] = Point(run.findings[finding], *band)
        self.lines = list(lines)
        self.points = [point for line in self.lines for point in line.points.values()]

    @property
    def is_drawable(self) -> bool:
        return len({place for line in self.lines for place in line.points}) > 1

    @property
    def is_constant(self) -> bool:
        """Whether each GPU has one figure, whatever the setting or the allocator."""
        figures = {(line.gpu, point.median) for line in self.lines for point in line.points.values()}
        return len(figures) == len({line.gpu for line in self.lines})

    @property
    def fixed(self) -> str:
        """The parameters that all its runs share, in words."""
        run = self.axis.swept[0]
        return run.described(name for name in run.setting if name not in self._varying)

    @cached_property
    def trends(self) -> set[str]:
        """How the lines move. Two points differ only where the bands of their repeats are apart."""
        trends = set()
        for line in self.lines:
            for (_, before), (_, after) in combinations(sorted(line.points.items()), 2):
                if after.low > before.high:
                    trends.add("rises")
                elif after.high < before.low:
                    trends.add("falls")
        return trends

    @cached_property
    def title(self) -> str:
        """The finding, such as `cost rises with size: 1 KiB to 200 MiB`."""
        medians = [point.median for point in self.points]
        low, high = cell(self.quantity, min(medians)), cell(self.quantity, max(medians))
        trend, span = "varies", f"between {low} and {high}"
        if not self.trends:
            has_bands = any(point.low < point.high for point in self.points)
            trend = "moves no more than its repeats do" if has_bands else "does not move"
        elif self.axis.numeric and len(self.trends) == 1:
            (trend,) = self.trends
            span = f"{low} to {high}" if trend == "rises" else f"{high} to {low}"
        return f"{finding_name(self.quantity)} {trend} with {heading(self.axis.name)}: {low if low == high else span}"
