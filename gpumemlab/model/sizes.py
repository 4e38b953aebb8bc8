"""Sizes, counts and lists of them, as people type and read them."""

from __future__ import annotations

import math
import re
from decimal import Decimal
from functools import lru_cache

from .errors import InputError

KiB, MiB, GiB, TiB, PiB = 1 << 10, 1 << 20, 1 << 30, 1 << 40, 1 << 50
MAX_BYTES = PiB
_BINARY_UNITS = {"PiB": PiB, "TiB": TiB, "GiB": GiB, "MiB": MiB, "KiB": KiB}

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgtp", 1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}

_NUMBER_AND_UNIT = re.compile(r" ?(.*?) ?([a-z]*) ?$")
_PLUS = re.compile(r"(?<!\de)\+")  # not the one in 1e+6
_PLAIN = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[+-]?\d\d?)?", re.ASCII)
_GROUPED = re.compile(r"(?P<whole>-?[1-9]\d{0,2}(?P<mark>[,._'’\s])\d{3}((?P=mark)\d{3})*)((?!(?P=mark))[.,]0*)?")
POINT_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # 1.500

_SEPARATOR = re.compile(r";|(?<!\d),|,(?!\d)")  # any comma but one between two digits
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([, ]\d{3})+(?P<unit>\s*(b|bytes))?", re.IGNORECASE)
_COMMA_BEFORE_UNIT = re.compile(r"(\d{1,2},\d{1,2}|\d{1,3}(,\d{3})+(\.\d+)?)\s*[kmgtp]i?b", re.IGNORECASE)
_LEADING_ZERO = re.compile(r",0\d")


def ceil_div(size: int, step: int) -> int:
    return (size + step - 1) // step


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def parse_size(value: object) -> int:
    """Bytes from an integer, or from text such as `1.5 GiB`, `3,686,400 B` or `2 MiB + 1 B`.

    pydantic's ByteSize would read `1,5 GiB` as one byte and `4.1 GB` a byte short.
    """
    if type(value) is int and 0 <= value <= MAX_BYTES:
        return value
    return _size_from_text(str(value))


def parse_count(value: object) -> int:
    """A whole number from an integer, or from text such as `262,144` or `1e3`."""
    count = _whole_number(_tidy(value))
    if count is None:
        raise InputError(f"{str(value)!r:.80} is not a whole number: write it like 4096 or 262,144")
    return count


def without_thousands(text: str) -> str:
    """The digits of a whole number with thousands separators, in any locale. Other text comes back as it is.

    `1.024` and `1,024` both give `1024`, so ask only where a fraction makes no sense.
    """
    grouped = _GROUPED.fullmatch(text)
    return grouped["whole"].replace(grouped["mark"], "") if grouped else text


def _tidy(value: object) -> str:
    return " ".join(str(value).lower().split())  # which also makes no-break spaces plain


def _whole_number(text: str) -> int | None:
    if POINT_OR_THOUSANDS.fullmatch(text):
        raise InputError(f"{text} could be {float(text):g} or {text.replace('.', '')}: write it without the dot")
    text = without_thousands(text)
    if _PLAIN.fullmatch(text) and (number := Decimal(text)) == int(number):
        return int(number)
    return None


@lru_cache(4096)  # a long plan repeats a few sizes
def _size_from_text(text: str) -> int:
    size = 0
    for term in _PLUS.split(_tidy(text)):
        number, unit = _NUMBER_AND_UNIT.findall(term)[0]
        if number.startswith("-"):
            raise InputError(f"size {text!r:.80} is negative")
        count = None
        if _UNITS.get(unit) == 1:
            count = _whole_number(number)
        elif unit in _UNITS and _PLAIN.fullmatch(number):  # with no separators, as 1,500 MiB could be 1.5 MiB
            count = math.ceil(Decimal(number) * _UNITS[unit])
        if count is None:
            raise InputError(
                f"cannot read the size {text!r:.80}: write whole bytes, like 4096, "
                "or a unit after a number that has no comma, like 1.5 GiB or 6.2 GB"
            )
        size += count
    if size > MAX_BYTES:
        raise InputError(f"size {text!r:.80} is over the limit of {format_size(MAX_BYTES)}")
    return size


def split_list(text: str) -> list[str]:
    """The items of `a,b` or `[a, b]`. What may be one number or several, such as `128,256`, is an error."""
    items = []
    for piece in _SEPARATOR.split(text.strip(" []")):
        items += _split_between_digits(piece.strip().strip("'\""), text)
    return [item for item in items if item]


def _split_between_digits(piece: str, text: str) -> list[str]:
    thousands = _THOUSANDS.fullmatch(piece)
    leading_zero = _LEADING_ZERO.search(piece)
    other_separator = ";" in text or ("," in text and "," not in piece)
    if thousands and (other_separator or leading_zero or thousands["unit"]):
        return [piece]
    if thousands or leading_zero or _COMMA_BEFORE_UNIT.fullmatch(piece):
        raise InputError(
            f"{piece!r} could be one value or several: write a number without commas or spaces, and a list with "
            "a comma and a space between its items"
        )
    return piece.split(",")


def format_size(size: float) -> str:
    """A size as people read it: at most two decimals, and a binary unit."""
    for unit, scale in _BINARY_UNITS.items():
        if abs(size) >= scale:
            return f"{size / scale:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{size:.0f} B"


def exact_size(size: int) -> str:
    """The shortest form that loses no byte."""
    for unit, scale in _BINARY_UNITS.items():
        count, rest = divmod(size, scale)
        if 0 < abs(count) < 1024 and rest == 0:
            return f"{count} {unit}"
        if 0 < count < 1024 and rest == 1:
            return f"{count} {unit} + 1 B"
    return f"{size:,} B"
