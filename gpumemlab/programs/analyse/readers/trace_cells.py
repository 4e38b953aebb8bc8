"""What the header and the cells of a trace's CSV mean, however a spreadsheet saved them."""

from __future__ import annotations

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any

from ....model.errors import InputError
from ....model.schema import dashed
from ....model.sizes import parse_size

HEADER_LINES, LONGEST_HEADER = 100, 10_000
SEPARATORS = ",;\t| "
OUR_COLUMNS, RMM_COLUMNS = ("op", "id", "size"), ("action", "pointer", "size")

ALLOC, FREE, REFUSED, TRIM, STEP = "alloc", "free", "refused", "trim", "step"
OPS = {op: op for op in (ALLOC, FREE, REFUSED, TRIM, STEP)} | {"allocate": ALLOC, "allocate failure": REFUSED}

NULL_POINTER = re.compile(r"(0x)?0+|\(nil\)|null(ptr)?", re.IGNORECASE)
_UNIT_IN_NAME = re.compile(r"[ _]*[(\[]?\b(bytes|b)[)\]]?$|_bytes$")


@dataclass
class Header:
    line: int
    separator: str
    names: list[str]  # under our names, where they are RMM's

    def place(self, name: str) -> int | None:
        if self.names.count(name) > 1:
            raise InputError(f"the column {name} is there twice")
        return self.names.index(name) if name in self.names else None


def find_header(lines: Iterator[str]) -> Header | None:
    """Takes the lines up to and with the header."""
    for number, line in enumerate(islice(lines, HEADER_LINES), 1):
        start = line[:LONGEST_HEADER].lower()
        if "size" not in start:
            continue
        for separator in SEPARATORS:
            cells = next(csv.reader([start], delimiter=separator, skipinitialspace=True))
            names = [_UNIT_IN_NAME.sub("", cell.strip()) for cell in cells]
            for required in OUR_COLUMNS, RMM_COLUMNS:
                if set(required) <= set(names):
                    ours = dict(zip(required, OUR_COLUMNS, strict=True))
                    return Header(number, separator, [ours.get(name, name) for name in names])
    return None


def read_size(cell: str, separator: str) -> int:
    text = cell.strip().removeprefix("'")
    if not text:
        raise InputError("the size is missing")
    if text.isdecimal() and len(text) <= 20:
        return parse_size(int(text))
    if scientific := re.fullmatch(r"\d[.,](?P<decimals>\d+)e\+?(?P<power>\d\d?)", text, re.IGNORECASE):
        if len(scientific["decimals"]) < int(scientific["power"]):
            raise InputError(f"the size {text} has lost digits: format the column as whole numbers and save it again")
        return parse_size(text.replace(",", "."))
    decimal_marks = "." if separator == "," else ".,"
    if re.fullmatch(rf"[1-9]\d{{0,2}}[{decimal_marks}]000", text):
        raise InputError(f"the size {text} could be {text[:-4]} or {text[:-4]}000: save sizes without separators")
    if european := re.fullmatch(r"(?P<whole>[1-9]\d{0,2}(\.\d{3})+|\d+)(,00?)?", text):
        return parse_size(european["whole"].replace(".", ""))
    return parse_size(text)


@lru_cache(1024)
def read_gpu(cell: str) -> int | str:
    """Its number, or else whatever the file calls it."""
    numbered = re.fullmatch(r"(?:cuda:)?(\d{1,9})(?:[.,]0+)?", cell.strip().lower() or "0")
    return int(numbered[1]) if numbered else cell.strip()


@lru_cache(65_536)  # so that the blocks of a line share one string
def _read_where(cell: str) -> str:
    return cell.strip()


@lru_cache(1024)
def _read_allocator(cell: str) -> str:
    return dashed(cell)


@lru_cache(65_536)
def _read_handle(cell: str) -> int:
    """A number, a pointer or a name; only its identity matters."""
    text = re.sub(r"[.,]0+$", "", cell.strip().lower())
    if text in ("", "default") or NULL_POINTER.fullmatch(text):
        return 0
    if re.fullmatch(r"[1-9][0-9]{0,19}|0x[0-9a-f]{1,16}", text):
        return int(text, 0)
    return int.from_bytes(text.encode())


# The optional columns that describe a block, in the order in which `Trace.allocate` takes them.
LABELS: dict[str, Callable[[str], Any]] = {
    "where": _read_where,
    "allocator": _read_allocator,
    "stream": _read_handle,
    "private_pool": _read_handle,
}
