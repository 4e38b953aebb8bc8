"""Byte counts as people type and read them."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from functools import lru_cache

from .errors import InputError

KiB, MiB, GiB = 1 << 10, 1 << 20, 1 << 30
MAX_BYTES = 1 << 50

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", 1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}
_NUMBER = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})(e[+-]?\d\d?)?\s*([a-z]*)", re.ASCII)
# "1,500 MiB" is left out: half the world reads it as one and a half.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[,_'’\s]\d{3})+(?=(?:\.0*)?\s*(?:b|bytes)?$)")


def round_up(size: int, step: int) -> int:
    return -(-size // step) * step


def parse_size(value: object) -> int:
    """Bytes from an integer or text such as `1.5 GiB`.

    pydantic's ByteSize would read `1,5 GiB` as one byte and `4.1 GB` a byte short.
    """
    if type(value) is int and 0 <= value <= MAX_BYTES:
        return value
    return _parse_text(str(value))


@lru_cache(4096)
def _parse_text(value: str) -> int:
    if len(value) < 16 and value.isascii() and value.isdigit():
        return int(value)
    text = _GROUPED.sub(lambda found: re.sub(r"\D", "", found[0]), value.strip().lower()[:80])
    if text.startswith("-"):
        raise InputError(f"size {value!r} is negative")
    match = _NUMBER.fullmatch(text)
    if not match or match[3] not in _UNITS:
        raise InputError(f"cannot read the size {value!r:.60}: write it like 4096, 1.5 GiB or 6.2 GB")
    size = Decimal(match[1] + (match[2] or "")) * _UNITS[match[3]]
    if size > MAX_BYTES:
        raise InputError(f"size {value!r} is over the limit of {format_size(MAX_BYTES)}")
    if _UNITS[match[3]] == 1 and size % 1:
        raise InputError(f"size {value!r} is not a whole number of bytes: add a unit such as MiB")
    return math.ceil(size)


def format_size(size: float) -> str:
    """Three or four digits and a binary unit."""
    for unit, scale in ("PiB", 1 << 50), ("TiB", 1 << 40), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB):
        if abs(size) >= scale:
            return f"{size / scale:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{size:.0f} B"


def exact_size(size: int) -> str:
    """The shortest form that loses no byte."""
    for unit, scale in ("GiB", GiB), ("MiB", MiB), ("KiB", KiB):
        if size and size % scale == 0 and abs(size) < 1024 * scale:
            return f"{size // scale} {unit}"
    if size > KiB and size % KiB == 1 and (short := exact_size(size - 1)).endswith("iB"):
        return f"{short} + 1 B"
    return f"{size:,} B"
