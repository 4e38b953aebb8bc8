"""`compare`, and what one recording has allocated at its peak beyond another, by kind and by line."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...model.errors import InputError
from ...model.sizes import format_size
from ...plots.answer import Answer, Row, Table
from ...plots.text import heading
from .sources import Source, is_recording, open_sources

if TYPE_CHECKING:
    from ...report.comparison import Comparison

MOST_ROWS = 10
NOTABLE_SHARE = 0.001  # of the larger peak


@dataclass(repr=False)
class Difference(Answer):
    a: Source
    b: Source
    title: str = "Change"
    growth_only: bool = False
    passed = True  # two recordings are expected to differ

    @property
    def kinds(self) -> dict[str, Row]:
        """Empty unless both are PyTorch jobs."""
        return _changes(self.a.kinds, self.b.kinds) if self.a.kinds and self.b.kinds else {}

    @property
    def lines(self) -> list[Row]:
        changes = _changes(_by_line(self.a), _by_line(self.b))
        return [{"where": where, **row} for where, row in changes.items()]

    def verdict(self) -> list[str]:
        a, b = self.a.usage.peak_bytes, self.b.usage.peak_bytes
        change = "as much as"
        if a != b:
            change = f"{format_size(abs(b - a))} {'more' if b > a else 'less'} than"
        return [f"B ({self.b.name}) allocates {change} A ({self.a.name}): {format_size(b)} against {format_size(a)}."]

    def tables(self) -> list[Table]:
        by_kind = {heading(kind): row for kind, row in self.kinds.items()}
        by_line = {row["where"]: row for row in self.lines}
        return [self._table("kind", by_kind), self._table("line", by_line)]

    def _table(self, by: str, changes: dict[str, Row]) -> Table:
        smallest = NOTABLE_SHARE * max(self.a.usage.peak_bytes, self.b.usage.peak_bytes)
        rows = [
            {by: name, "from_bytes": row["a"], "to_bytes": row["b"], "change": _signed(row["change"])}
            for name, row in changes.items()
            if row["change"] > smallest or (row["change"] < -smallest and not self.growth_only)
        ]
        return Table(rows, f"{self.title}, by {by}", most=MOST_ROWS)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"kinds": self.kinds, "lines": self.lines}


def compare(a: Any, b: Any) -> Difference | Comparison:
    """What differs between two runs, profiles or fleets, or what grew from one recording to another.

    Of a recording with several GPUs, the fullest is compared.
    """
    if is_recording(a) != is_recording(b):
        raise InputError(
            f"{b if is_recording(a) else a} is no snapshot or trace file, so it cannot be compared with one"
        )
    if is_recording(a):
        return Difference(_fullest(a), _fullest(b))
    from ...report import comparison

    return comparison.compare(a, b)


def _by_line(source: Source) -> dict[str, int]:
    return {row["where"]: row["held_bytes"] for row in source.usage.lines}


def _fullest(given: Any) -> Source:
    return max(open_sources(given), key=lambda source: source.usage.peak_bytes)


def _changes(a: dict[str, int], b: dict[str, int]) -> dict[str, Row]:
    """The largest change first."""
    rows = {
        name: {"a": a.get(name, 0), "b": b.get(name, 0), "change": b.get(name, 0) - a.get(name, 0)} for name in a | b
    }
    return dict(sorted(rows.items(), key=lambda item: -abs(item[1]["change"])))


def _signed(change: int) -> str:
    return f"{'+' if change > 0 else '-'}{format_size(abs(change))}"
