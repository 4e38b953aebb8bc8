"""What to draw of a sweep: one quantity against one axis, and what its lines show."""

from __future__ import annotations

import math
from collections import defaultdict
from itertools import combinations
from typing import Any, NamedTuple

from ..model.errors import InputError
from ..model.sizes import parse_size
from ..plots.text import cell, heading
from .gpus import Gpu, grouped
from .studies import Run, Study, finding_name, is_number, part_of


class Axis:
    """A parameter that varies. Its values are placed by their size, or by their order if they are words."""

    def __init__(self, study: Study, name: str) -> None:
        self.name = name
        runs = [run for run in study.best if name in run.values]  # an older run may lack the parameter
        values = {run.values[name]: run.record.settings[name] for run in runs}
        places = {text: _number(value) for text, value in values.items()}
        self.numeric = len(set(places.values()) - {math.inf}) == len(values)
        if not self.numeric:
            places = {text: place for place, text in enumerate(sorted(values))}
        self.labels = {places[text]: study.shown(name, value) for text, value in values.items()}
        self.place = defaultdict(lambda: math.inf, {run: places[run.values[name]] for run in runs})

        # The swept runs are those that differ from another on this axis alone.
        others = [other for other in study.axes if other != name]
        alike = grouped(runs, lambda run: (run.gpu, *map(run.values.get, others)))
        self.swept = [run for own in alike.values() if len(own) > 1 for run in own]
        self.places = sorted({self.place[run] for run in self.swept})

    def varies_among(self, runs: list[Run]) -> bool:
        return len({self.place[run] for run in runs}) > 1


def _number(value: Any) -> float:
    """Read a value as a number, or as infinite if it is none."""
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


class Line(NamedTuple):
    gpu: Gpu
    series: str  # the allocator, and the values of the other axes that are words
    setting: str  # the values of the other axes that are numbers


class Chart:
    """One quantity against one axis, with a line for each GPU, series and setting of the other axes."""

    def __init__(self, quantity: str, axis: Axis, axes: list[Axis]) -> None:
        self.quantity, self.axis = quantity, axis
        self.others = [other for other in axes if other is not axis and other.varies_among(axis.swept)]
        self.lines: dict[Line, dict[float, Point]] = defaultdict(dict)  # each one's points, by their place on the axis
        for run in sorted(axis.swept, key=lambda run: [other.place[run] for other in self.others]):
            place = axis.place[run]
            setting = run.described(other.name for other in self.others if other.numeric)
            words = [other.labels.get(other.place[run], "") for other in self.others if not other.numeric]
            for finding, band in run.bands.items():
                part = part_of(finding, quantity)
                if part is not None:
                    named_by_an_axis = part in ("", axis.labels[place], *words)
                    series = ", ".join(words if named_by_an_axis else [part, *words])
                    self.lines[Line(run.gpu, series, setting)][place] = Point(run.findings[finding], *band)
        self.points = [point for points in self.lines.values() for point in points.values()]
        self.is_drawable = len({place for points in self.lines.values() for place in points}) > 1
        self.trends = {(line.series, trend) for line, points in self.lines.items() for trend in _trends(points)}

    @property
    def is_constant(self) -> bool:
        """Whether each GPU has one figure, whatever the setting or the allocator."""
        figures = {(line.gpu, point.median) for line, points in self.lines.items() for point in points.values()}
        return len(figures) == len({line.gpu for line in self.lines})

    @property
    def title(self) -> str:
        """The finding, such as `cost rises with size: 1 KiB to 200 MiB`."""
        low, high = (cell(self.quantity, point.median) for point in (min(self.points), max(self.points)))
        trends = {trend for _, trend in self.trends}
        trend, span = "varies", f"between {low} and {high}"
        if not trends:
            has_bands = any(point.low < point.high for point in self.points)
            trend = "does not clearly move" if has_bands else "does not move"
        elif self.axis.numeric and trends == {"rises"}:
            trend, span = "rises", f"{low} to {high}"
        elif self.axis.numeric and trends == {"falls"}:
            trend, span = "falls", f"{high} to {low}"
        moving = {series for series, _ in self.trends}
        claim = f"{finding_name(self.quantity)} {trend} with {heading(self.axis.name)}"
        if moving and any(line.series not in moving for line in self.lines):
            claim += f" for {', '.join(sorted(moving))}"
        return f"{claim}: {low if low == high else span}"


def _trends(points: dict[float, Point]) -> set[str]:
    """Say whether a line rises, falls or does both. Two points differ only where their repeats' bands are apart."""
    trends = set()
    for (_, before), (_, after) in combinations(sorted(points.items()), 2):
        if after.low > before.high:
            trends.add("rises")
        elif after.high < before.low:
            trends.add("falls")
    return trends
