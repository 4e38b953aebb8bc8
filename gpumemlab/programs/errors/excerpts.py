"""The parts of a long log that are worth reading closely."""

from __future__ import annotations

import string
from functools import cache

from .forms import FORMS, HARMLESS
from .wording import clue, variants

BLOCK = 32 * 1024  # characters
OVERLAP = 200
TAIL_BLOCKS = 8  # always read, as a message that is wrapped behind prefixes may have no whole clue
MOST_BLOCKS = 40
# Letters that many clues share. One search for a stem rules out all of its clues.
STEMS = (
    b"outof",
    b"toalloc",
    b"tallocat",
    b"beallocated",
    b"allocation",
    b"malloc",
    b"hostalloc",
    b"badalloc",
    b"notenough",
    b"insufficient",
    b"exceed",
    b"kill",
    b"fail",
    b"error",
    b"oomwh",
    b"request",
    b"systemmemory",
    b"cache",
    b"limit",
)
# Each is the whole clue of a vague wording, but a healthy log can be full of it.
EVERYDAY = {b"allocating", b"allocationof", b"cudamalloc", b"hipmalloc"}

_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_NOT_LETTERS = bytes(code for code in range(128) if not chr(code).isalpha())


def excerpt(log: str) -> str:
    """The log's end, and the surroundings of its last clues."""
    count = len(log) // BLOCK + 1
    if count <= TAIL_BLOCKS:
        return log
    kept = set(range(count - TAIL_BLOCKS, count))
    for number in range(count - TAIL_BLOCKS, -1, -1):
        if _has_clue(log[number * BLOCK : (number + 1) * BLOCK + OVERLAP]):
            kept.update((max(0, number - 1), number, number + 1))
        if len(kept) >= MOST_BLOCKS:
            break
    return "".join(log[number * BLOCK : (number + 1) * BLOCK] for number in sorted(kept))


def _has_clue(block: str) -> bool:
    letters = _letters(block)
    return any(stem in letters and any(text in letters for text in texts) for stem, texts in _clues().items())


def _letters(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(_LOWER, _NOT_LETTERS)


@cache
def _clues() -> dict[bytes, set[bytes]]:
    """Runs of letters, by stem. Every known message holds one of them."""
    openings = [opening for form in FORMS if form is not HARMLESS for opening in form.openings]
    texts = {_letters(clue(variant)) for opening in openings for variant in variants(opening)}
    groups: dict[bytes, set[bytes]] = {}
    for text in texts - EVERYDAY:
        stem = next((stem for stem in STEMS if stem in text), text)
        groups.setdefault(stem, set()).add(text)
    return groups
