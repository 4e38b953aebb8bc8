"""Rows as people read them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..model.sizes import exact_size

MOST_ROWS = 30


def heading(column: str) -> str:
    return column.removesuffix("_bytes").replace("_", " ")


def cell(column: str, value: Any, short: bool = False) -> str:
    """Sizes are in bytes, so that a column lines up; a `short` one takes a larger unit where that is exact."""
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int) and column.endswith("_bytes"):
        return exact_size(value) if short else f"{value:,} B"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return f"{value:.2%}" if "share" in column else f"{value:.3g}"
    if isinstance(value, list):
        return ", ".join(cell(column, item, short) for item in value)
    return str(value)


def text_table(rows: Sequence[Mapping[str, Any]], most: int = MOST_ROWS) -> str:
    """Aligned columns: text to the left, figures to the right."""
    if not rows:
        return ""
    columns = []
    for name in rows[0]:
        cells = [heading(name), *(cell(name, row.get(name)) for row in rows[:most])]
        width = max(map(len, cells))
        align = str.ljust if isinstance(rows[0][name], str) else str.rjust
        columns.append([align(text, width) for text in cells])
    lines = ["  ".join(line).rstrip() for line in zip(*columns, strict=True)]
    if len(rows) > most:
        lines.append(f"… and {len(rows) - most:,} more")
    return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    """`1 block`, `1,200 blocks`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
