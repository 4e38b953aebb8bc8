"""Sentences about source lines, which several answers share."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from ...model.sizes import MiB, format_size
from ...plots.answer import Row
from ...plots.text import counted
from .readers.frames import is_backward

if TYPE_CHECKING:
    from .leaks import Leak
    from .waste import Saving, Waste

MOST_NAMED, MOST_ROWS = 3, 10
NOTABLE_BYTES, NOTABLE_SHARE = 2 * MiB, 0.02


def at_line(where: str) -> str:
    if is_backward(where):
        return f" in the {where}"
    return f" at {where}" if where else ""


def joined(names: list[str]) -> str:
    """`a, b and c`."""
    return " and ".join([", ".join(names[:-1]), names[-1]]) if len(names) > 1 else names[0]


def leaks(found: list[Leak]) -> list[str]:
    return [
        f"{leak.where} leaks {format_size(leak.bytes_per_step)} a step, "
        f"which makes {format_size(leak.held_bytes)} after {counted(leak.steps, 'step')}."
        for leak in found[:MOST_NAMED]
    ]


def flat_blocks(waste: Waste) -> list[str]:
    return [
        f"{saving.where} makes {_blocks_of(saving)}; one flat block saves {format_size(saving.bytes)}."
        for saving in waste.savings()[:MOST_NAMED]
    ]


def _blocks_of(saving: Saving) -> str:
    if saving.smallest == saving.largest:
        return f"{saving.blocks:,} blocks of {format_size(saving.largest)}"
    return f"{saving.blocks:,} blocks of {format_size(saving.smallest)} to {format_size(saving.largest)}"


def pins(waste: Waste) -> list[str]:
    pinned = Counter({row["where"]: row["pinned_bytes"] for row in waste.by_line()})
    if pinned.total() < max(NOTABLE_BYTES, NOTABLE_SHARE * waste.total_bytes):
        return []
    leading = [(where, size) for where, size in pinned.most_common(MOST_NAMED) if size]
    named = [f"{format_size(size)} by {where}" for where, size in leading]
    return [f"Stranded in pages that live blocks pin: {'; '.join(named)}."]


def unfreed_heading(could_clean_up: bool) -> str:
    return "Never freed" if could_clean_up else "Still held at the refusal"


def never_freed(rows: list[Row], could_clean_up: bool) -> list[str]:
    if not rows:
        return []
    heading = unfreed_heading(could_clean_up)
    if "where" not in rows[0]:
        blocks, size = sum(row["blocks"] for row in rows), sum(row["held_bytes"] for row in rows)
        return [f"{heading}: {format_size(size)} in {counted(blocks, 'block')}."]
    leading = rows if len(rows) == MOST_NAMED + 1 else rows[:MOST_NAMED]  # one more is as short to name as to count
    named = [
        f"{format_size(row['held_bytes'])} in {counted(row['blocks'], 'block')} from {row['where']}" for row in leading
    ]
    if len(leading) < len(rows):
        named.append(f"and {counted(len(rows) - len(leading), 'more line')}")
    return [f"{heading}: {'; '.join(named)}."]


def line_table(heading: str, rows: list[Row], least: float = 0, amount: str = "held_bytes") -> list[Row]:
    """The first rows whose amount is at least `least`. The first column's heading is the table's caption."""
    shown = [row for row in rows[:MOST_ROWS] if row[amount] >= least]
    return [{heading: row["where"], "blocks": row["blocks"], amount: row[amount]} for row in shown]
