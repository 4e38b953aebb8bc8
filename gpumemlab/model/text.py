"""Rows as people read them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from .sizes import exact_size


def heading(column: str) -> str:
    return column.removesuffix("_bytes").replace("_", " ")


def cell(column: str, value: Any, short: bool = False) -> str:
    """Sizes are in bytes, so that a column lines up; a `short` one takes a larger unit where that is exact."""
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        size = column.endswith("_bytes")
        return exact_size(value) if size and short else f"{value:,}" + " B" * size
    if isinstance(value, float):
        return f"{value:.2%}" if "share" in column else f"{value:.3g}"
    return ", ".join(cell(column, item) for item in value) if isinstance(value, list) else str(value)


def text_table(rows: Sequence[Mapping[str, Any]], most: int = 30) -> str:
    """Aligned columns: text to the left, figures to the right."""
    if not rows:
        return ""
    columns = []
    for name in rows[0]:
        cells = [heading(name), *(cell(name, row[name]) for row in rows[:most])]
        align = str.ljust if isinstance(rows[0][name], str) else str.rjust
        columns.append([align(text, max(map(len, cells))) for text in cells])
    lines = ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
    return "\n".join(lines + [f"… and {len(rows) - most:,} more"] * (len(rows) > most))


class Described(ABC):
    """An answer made of sentences and tables."""

    @abstractmethod
    def sentences(self) -> list[str]: ...

    @abstractmethod
    def listings(self) -> list[list[dict[str, Any]]]: ...

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, ["\n".join(self.sentences()), *map(text_table, self.listings())]))
