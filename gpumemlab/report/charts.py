"""What to draw of a sweep: one quantity against one axis, and what its lines show."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ..model.sizes import parse_size
from ..plots.text import cell, heading
from ..results.results import grouped
from .gpus import Gpu
from .studies import Run, finding_name, is_number


@cache
def as_number(value: str) -> float:
    """Read a parameter's value as a number or a size, or as infinite if it is neither."""
    with suppress(ValueError):
        return float(value.replace(",", ""))
    with suppress(ValueError):
        return parse_size(value)
    return math.inf


class Axis:
    """A parameter that varies. Its values are in order of size, unless they are words."""

    def __init__(self, name: str, axes: list[str], runs: list[Run]) -> None:
        self.name = name
        others = [other for other in axes if other != name]
        having_it = (run for run in runs if name in run.values)  # an older run may lack the parameter
        alike = grouped(having_it, lambda run: (run.gpu, *map(run.values.get, others)))
        # The swept runs are those that differ from another on this axis alone.
        self.swept = [run for own in alike.values() if len(own) > 1 for run in own]

        self.values = sorted(dict.fromkeys(run.values[name] for run in self.swept), key=as_number)
        numbers = set(filter(is_number, map(as_number, self.values)))
        self.numeric = len(numbers) == len(self.values)


class Point(NamedTuple):
    median: float
    low: float
    high: float


Line = dict[str, Point]  # by the value on the axis


class Chart:
    """One quantity against one axis. A GPU has a line for each series, and each setting of the other axes of numbers.

    A series is what a nested finding is about, such as an allocator, together with the values of the axes of words.
    `findings` gives the findings to draw, with what each is about.
    """

    def __init__(self, quantity: str, findings: dict[str, str], axis: Axis, axes: Collection[Axis]) -> None:
        self.quantity = quantity
        self.axis = axis
        self.lines: dict[Gpu, dict[tuple[str, str], Line]] = defaultdict(dict)  # then by series and setting
        medians: set[tuple[Gpu, float]] = set()
        self.trends: dict[str, set[str]] = defaultdict(set)  # what each series does somewhere: it rises, or falls
        self.has_a_line = False

        of_numbers = [other.name for other in axes if other is not axis and other.numeric]
        of_words = [other.name for other in axes if other is not axis and not other.numeric]
        for run in axis.swept:  # which come in the order of the axis
            setting = run.described(of_numbers)
            for finding, subject in findings.items():
                if finding not in run.bands:
                    continue
                named_by_an_axis = subject in run.setting
                series = listed("" if named_by_an_axis else subject, *map(run.values.get, of_words))
                line = self.lines[run.gpu].setdefault((series, setting), {})
                point = Point(run.findings[finding], *run.bands[finding])
                trends = self.trends[series]
                for earlier in line.values():  # two points differ only where the bands of their repeats are apart
                    self.has_a_line = True
                    if point.low > earlier.high:
                        trends.add("rises")
                    elif point.high < earlier.low:
                        trends.add("falls")
                line[run.values[axis.name]] = point
                medians.add((run.gpu, point.median))

        self.moves = any(self.trends.values())
        self.is_constant = len(medians) == len(self.lines)  # each GPU has one figure, whatever the setting or series
        self.figures = sorted(median for _, median in medians)

    @property
    def title(self) -> str:
        """The finding, such as `cost rises with size: 1 KiB to 200 MiB`. A trend must hold for every series."""
        ends = [cell(self.quantity, self.figures[0]), cell(self.quantity, self.figures[-1])]
        trend = "varies" if self.moves else "shows no trend"
        if self._always("rises"):
            trend = "rises"
        elif self._always("falls"):
            trend = "falls"
            ends.reverse()
        span = " to ".join(dict.fromkeys(ends))  # one figure, if the two read the same
        return f"{finding_name(self.quantity)} {trend} with {heading(self.axis.name)}: {span}"

    def _always(self, trend: str) -> bool:
        return self.axis.numeric and all(own == {trend} for own in self.trends.values())


def listed(*texts: str | None) -> str:
    return " · ".join(filter(None, texts))
