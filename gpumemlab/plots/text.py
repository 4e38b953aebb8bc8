"""Figures and tables as people read them."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ..model.sizes import exact_size, format_size

MOST_ROWS = 30
TIME_UNITS = ("s", 1), ("ms", 1e-3), ("µs", 1e-6)
Row = dict[str, Any]


def counted(count: int, noun: str) -> str:
    """A count with its noun: `1 block`, `1,200 blocks`."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def percent(share: float) -> str:
    """A share of 1 as `72%`. Near 0 and 100% it has a decimal, so that a little is not read as none or all."""
    if 0.999 < share < 1:
        return ">99.9%"
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < abs(share) < 0.01 or 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    """A time in the largest unit that it reaches."""
    unit, scale = next(((unit, scale) for unit, scale in TIME_UNITS if abs(seconds) >= scale), TIME_UNITS[-1])
    return f"{cell('', seconds / scale)} {unit}"


@cache
def heading(column: str) -> str:
    """The words of a column's name, without its unit."""
    return re.sub(r"_bytes\b", "", column).replace("_", " ")


@cache
def is_size(name: str) -> bool:
    """Whether a column or finding is in bytes. A nested one may go on: `cost_bytes.malloc`."""
    return bool(re.search(r"_bytes\b", name))


@cache
def is_share(name: str) -> bool:
    """Whether a column or finding is a share of 1: `share`, `share_of_peak`, `usable_share`."""
    return "share" in re.split("[._]", name)


def cell(column: str, value: Any, exact: bool = False) -> str:
    """A value in the unit that its column's name gives. An `exact` size loses no byte."""
    if value is None or value != value:  # NaN is how pandas holds None
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(cell(column, item, exact) for item in value)
    if not isinstance(value, int | float):
        return str(value)
    if is_size(column):
        return exact_size(value) if exact and isinstance(value, int) else format_size(value)
    if re.search(r"(\b|_)seconds\b", column):
        return duration(value)
    if is_share(column):
        return percent(value)
    return f"{value:.3g}" if abs(value) < 100 else f"{value:,.0f}"


def unrounded(column: str, value: Any) -> str:
    """A value with all its digits, so that no two look the same."""
    if type(value) is not int:
        return str(value)
    return exact_size(value) if is_size(column) else f"{value:,}"


@dataclass(frozen=True)
class Table:
    """Rows to show, as text or HTML. A column's name gives its unit: see `cell`."""

    rows: Sequence[Mapping[str, Any]]
    title: str = ""
    header: bool = True  # whether to show the columns' names
    note: str = ""  # a sentence under the table
    exact: bool = False  # whether sizes must lose no byte
    most: int = MOST_ROWS

    @property
    def columns(self) -> dict[str, str]:
        """The side on which each column lines up: text on the left, figures on the right."""
        sides: dict[str, str] = {}
        for row in self.rows[: self.most]:
            for name, value in row.items():
                sides[name] = "left" if isinstance(value, str) else sides.get(name, "right")
        return sides

    @property
    def cells(self) -> list[list[str]]:
        names = self.columns
        return [[cell(name, row.get(name), self.exact) for name in names] for row in self.rows[: self.most]]

    @property
    def footer(self) -> list[str]:
        left_out = len(self.rows) - self.most
        more = f"… and {left_out:,} more" if left_out > 0 else ""
        return list(filter(None, [more, self.note]))

    def __str__(self) -> str:
        if not self.rows:
            return self.note
        from tabulate import tabulate

        names = [heading(name) for name in self.columns] if self.header else []
        grid = tabulate(self.cells, names, "plain", disable_numparse=True, colalign=list(self.columns.values()))
        grid = textwrap.indent(grid, "  " if self.title else "")
        return "\n".join(filter(None, [self.title, grid, *self.footer]))
