"""A result's table after someone opened it in a spreadsheet and saved it again."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.errors import InputError
from ..model.reading import decode, find_header
from ..model.schema import plain_name
from ..model.sizes import without_thousands

if TYPE_CHECKING:
    from pandas import Series

# Every table is written with the column `origin`, which tells its header from a title above it.
OUR_HEADER = re.compile(rb"\w.*,origin\n")
QUOTED_NUMBER = re.compile(rb'"-?\d')  # "1,024"
DECIMAL_COMMA = r"^(-?\d+),(\d+([eE][+-]?\d+)?)$"
ROUNDED = r"-?\d(?:[.,]\d+)?E\+\d+"


def as_written(content: bytes, rows: int, path: Path) -> bytes:
    """Give a table back its commas, its decimal points and a line for each row. Lost figures are an InputError."""
    has_every_line = content.endswith(b"\n") and content.count(b"\n") == rows + 1
    if has_every_line and OUR_HEADER.match(content) and not QUOTED_NUMBER.search(content) and b"E+" not in content:
        return content  # parsing every table would take most of the time that a large site needs
    import pandas

    text = decode(content)
    line, separator, _ = find_header(text, lambda names: "origin" in names) or (1, ",", [])
    try:
        table = pandas.read_csv(io.StringIO(text), sep=separator, skiprows=line - 1, dtype=str, na_filter=False)
    except ValueError as error:
        raise InputError(f"{path} is not a table: {error}") from None
    table = table.filter(regex="^(?!Unnamed: )")  # without the columns that have no name
    if "origin" not in table:
        table = table.rename(columns=plain_name)
    last_column = table.iloc[:, -1:]
    table = table[last_column.ne("").any(axis="columns")]  # without empty rows, or one that is cut off
    if len(table) != rows:
        raise InputError(f"{path} has {len(table):,} whole rows, not {rows:,}")
    table = table.apply(_plain_numbers, args=(separator, path))
    return table.to_csv(index=False, lineterminator="\n").encode()


def _plain_numbers(cells: Series, separator: str, path: Path) -> Series:
    if cells.str.fullmatch(ROUNDED).any():
        raise InputError(f"{path} lost digits of {cells.name} in a spreadsheet: restore it, or run it again")
    if separator == "," and cells.str.contains(".", regex=False).any():
        return cells
    # 1.024 alone could be a fraction. It is not one in a column of bytes, or beside 1.048.576.
    whole = cells.map(without_thousands)
    is_counted = cells.name.endswith("_bytes") or whole.str.len().max() >= len("1000000")
    grouped_or_short = whole.ne(cells) | cells.str.fullmatch(r"-?\d{0,3}")
    if is_counted and grouped_or_short.all():
        return whole
    return cells if separator == "," else cells.str.replace(DECIMAL_COMMA, r"\1.\2", regex=True)
