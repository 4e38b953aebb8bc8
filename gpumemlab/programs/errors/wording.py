"""A library's wording as a pattern, and the sizes that it prints.

A wording is the message as printed. Case, white space and quotes do not count, so a wrap may fall anywhere.

    {request}   a size, kept under that name
    {free_gib}  the same, printed without its unit
    #           any number
    <a|b>       either a or b
    *           a few characters
    …           up to a few lines
"""

from __future__ import annotations

import re
from decimal import Decimal
from functools import cache
from itertools import product

NUMBER = r"-?\d(?:,?\d){0,30}(?:\.\d{1,12})?(?:e\+\d\d?)?"
UNIT = r"[kmgtpe]i?b|bytes?|b"
DROPPED = "\"'`"
BOGUS_BYTES = 1 << 60  # WSL prints 2⁶⁴ B as a process's use, and pools print it for "no limit"
SYMBOLS = {
    "#": r"[\d.]{1,20}",
    "*": ".{0,40}?",
    "…": ".{0,400}?",
    "<": "(?:",
    "|": "|",
    ">": ")",
    ",": ",;?",  # `Log` puts a semicolon wherever two numbers would run together
}

_TOKEN = re.compile(r"\{\w+\}|.")
_NOT_LITERAL = re.compile(r"<.*?>|\{\w+\}|[#*…]")
_SIZE = re.compile(rf"({NUMBER})\s*([a-z]*)")
_DECIMAL_COMMA = re.compile(r",(?=\d\d?$)")  # C's printf in a German or Russian locale


def squeeze(text: str) -> str:
    return re.sub(rf"[\s{DROPPED}]", "", text.lower())


@cache
def clue(wording: str) -> str:
    """The longest stretch that every such message has."""
    return max(_NOT_LITERAL.split(squeeze(wording)), key=len)


def variants(wording: str) -> list[str]:
    """The wording with each choice of its alternatives."""
    choices = [piece.split("|") for piece in re.split("[<>]", wording)]
    return ["".join(choice) for choice in product(*choices)]


@cache
def pattern(wording: str) -> re.Pattern[str]:
    return re.compile("".join(map(_translate, _TOKEN.findall(squeeze(wording)))))


def _translate(token: str) -> str:
    if token.startswith("{"):
        return f"(?P<{token[1:-1]}>{NUMBER}(?:{UNIT})?)"
    return SYMBOLS.get(token) or re.escape(token)


def sizes_in(match: re.Match[str]) -> dict[str, int]:
    """An absurd request is evidence. Any other absurd figure stands for "unknown" or "no limit", and is left out."""
    sizes = {}
    for name, text in match.groupdict().items():
        figure, _, unit = name.partition("_")
        size = read_size(text + unit)  # a unit that was printed comes first, and so counts
        if figure == "request" or 0 <= size < BOGUS_BYTES:
            sizes[figure] = size
    return sizes


def read_size(text: str) -> int:
    """Not `parse_size`: these libraries mean binary units even by MB, and print negative and absurd sizes."""
    [(number, unit)] = _SIZE.findall(text)
    number = _DECIMAL_COMMA.sub(".", number).replace(",", "")
    power = "bkmgtpe".index(unit[0]) if unit else 0
    return int(Decimal(number) * 1024**power)
