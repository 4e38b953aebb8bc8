"""A result's table after someone opened it in a spreadsheet and saved it again."""

from __future__ import annotations

import csv
import io
import re
from pathlib import Path

from ..model.errors import InputError
from ..model.reading import decode
from ..model.schema import plain_name

SEPARATORS = ",;\t|"
# Every table is written with the column `origin`, which tells its header from a title above it.
_HEADER = re.compile(r"(?im)^(?:.*[,;\t|])?[ \"]*origin[ \"]*(?:[,;\t|].*)?$")
_OUR_HEADER = re.compile(rb"\w.*,origin\n")
_SPREADSHEET_CELLS = re.compile(rb'"-?\d'), re.compile(rb"E\+\d")  # "1,024" and 1.49557E+11
_ROUNDED = re.compile(r"-?\d(?:[.,]\d+)?E\+\d+")
_GROUPED = re.compile(r"-?(?:0|[1-9]\d{0,2}(?:[,.'’\s]\d{3})*)")
_DECIMAL_COMMA = re.compile(r"-?\d+,\d+(?:[eE][+-]?\d+)?")


def as_written(content: bytes, rows: int, path: Path) -> bytes:
    """The table with commas, points and a line for each of its `rows`. Raises InputError where figures were lost."""
    if _untouched(content, rows):
        return content
    text = decode(content).replace("\r\n", "\n").replace("\r", "\n")
    header_line = _HEADER.search(text)
    if header_line:
        text = text[header_line.start() :]
    separator = max(SEPARATORS, key=text.partition("\n")[0].count)
    columns = {}
    for name, cells in _columns(text, separator, rows, path).items():
        rounded = next(filter(_ROUNDED.fullmatch, cells), None)
        if rounded:
            raise InputError(f"{path} lost digits in a spreadsheet: {name} has {rounded}. Restore it, or run it again")
        columns[name] = _plain_numbers(name, cells, separator)
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([list(columns), *zip(*columns.values(), strict=True)])
    return table.getvalue().encode()


def _untouched(content: bytes, rows: int) -> bool:
    """Parsing every table would take most of the time that a large site needs."""
    whole = content.endswith(b"\n") and content.count(b"\n") == rows + 1
    return whole and bool(_OUR_HEADER.match(content)) and not any(cell.search(content) for cell in _SPREADSHEET_CELLS)


def _columns(text: str, separator: str, rows: int, path: Path) -> dict[str, list[str]]:
    """Without empty rows, and without columns that have no name."""
    try:
        lines = [[cell.strip() for cell in line] for line in csv.reader(io.StringIO(text), delimiter=separator)]
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}") from None
    header, *body = [line for line in lines if any(line)] or [[]]
    if "Origin" in header or "ORIGIN" in header:
        header = [plain_name(name) for name in header]
    places = {name: place for place, name in enumerate(header) if name}
    body = [line for line in body if len(line) > max(places.values(), default=0)]
    if len(body) != rows:
        raise InputError(f"{path} has {len(body):,} whole rows, not {rows:,}")
    return {name: [line[place] for line in body] for name, place in places.items()}


def _plain_numbers(name: str, cells: list[str], separator: str) -> list[str]:
    if _has_thousands_marks(name, cells, separator):
        return [re.sub(r"[^\d-]", "", cell) for cell in cells]
    if separator == ",":
        return cells
    return [cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell for cell in cells]


def _has_thousands_marks(name: str, cells: list[str], separator: str) -> bool:
    """1.024 alone could be a fraction. It is not one in a column of bytes, or beside 1.048.576."""
    if not all(_GROUPED.fullmatch(cell) for cell in cells if cell):
        return False
    if separator == "," and any("." in cell for cell in cells):
        return False
    return name.endswith("_bytes") or any(len(cell) >= len("1,000,000") for cell in cells)
