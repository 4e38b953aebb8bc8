"""`compare`, and what one recording has allocated at its peak beyond another, by kind and by line."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pandas import DataFrame

from ...model.sizes import format_size
from ...plots.answer import Answer, Row, Table
from ...plots.text import heading
from .sources import Source, fullest, is_recording

if TYPE_CHECKING:
    from ...report.comparison import Comparison

MOST_ROWS = 10


@dataclass(repr=False)
class Difference(Answer):
    a: Source
    b: Source
    title: str = "Change"
    passed = True  # two recordings are expected to differ
    json_keys = "summary", "kinds", "lines"

    @property
    def kinds(self) -> dict[str, Row]:
        """Empty unless both are PyTorch jobs."""
        return _changes(self.a.kinds, self.b.kinds) if self.a.kinds and self.b.kinds else {}

    @property
    def lines(self) -> list[Row]:
        return [{"where": where, **row} for where, row in self._by_line().items()]

    def _by_line(self) -> dict[str, Row]:
        return _changes(_bytes_by_line(self.a), _bytes_by_line(self.b))

    def verdict(self) -> list[str]:
        a = self.a.peak_bytes
        b = self.b.peak_bytes
        return [
            f"B ({self.b.name}) allocates {format_size(b)}, and A ({self.a.name}) {format_size(a)}: "
            f"a change of {format_size(b - a)}."
        ]

    def tables(self) -> list[Table]:
        by_kind = {heading(kind): row for kind, row in self.kinds.items()}
        return [self._table("kind", by_kind), self._table("line", self._by_line())]

    def _table(self, by: str, changes: dict[str, Row]) -> Table:
        rows = [
            {by: name, "from_bytes": row["a"], "to_bytes": row["b"], "change_bytes": row["change"]}
            for name, row in changes.items()
            if row["change"]
        ]
        return Table(rows, f"{self.title}, by {by}", most=MOST_ROWS)


def compare(a: Any, b: Any) -> Difference | Comparison:
    """What differs between two runs, profiles or fleets, or what grew from one recording to another.

    Of a recording with several GPUs, the fullest is compared.
    """
    if is_recording(a) or is_recording(b):
        return Difference(fullest(a), fullest(b))
    from ...report import comparison

    return comparison.compare(a, b)


def _bytes_by_line(source: Source) -> dict[str, int]:
    return {row["where"]: row["held_bytes"] for row in source.lines}


def _changes(a: dict[str, int], b: dict[str, int]) -> dict[str, Row]:
    """The largest change first."""
    table = DataFrame({"a": a, "b": b}).fillna(0).astype("int64")
    table["change"] = table.b - table.a
    return table.sort_values("change", key=abs, ascending=False, kind="stable").to_dict("index")
