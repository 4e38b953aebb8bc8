"""The parts of a long log that are worth reading closely."""

from __future__ import annotations

from collections import defaultdict
from functools import cache

from .forms import FORMS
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

_NOT_LETTERS = bytes(code for code in range(128) if not chr(code).isalpha())


def excerpt(log: str) -> str:
    """The log's end, and the surroundings of its last clues."""
    starts = range(0, len(log), BLOCK)
    kept = set(starts[-TAIL_BLOCKS:])
    for start in reversed(starts):
        if len(kept) < MOST_BLOCKS and _has_clue(log[start : start + BLOCK + OVERLAP]):
            kept.update((start - BLOCK, start, start + BLOCK))  # one beyond either end is empty
    return "".join(log[start : start + BLOCK] for start in sorted(kept))


def _has_clue(block: str) -> bool:
    letters = _letters(block)
    return any(stem in letters and any(text in letters for text in texts) for stem, texts in _clues().items())


def _letters(text: str) -> bytes:
    return text.encode("ascii", "ignore").translate(None, _NOT_LETTERS).lower()


@cache
def _clues() -> dict[bytes, set[bytes]]:
    """Runs of letters, by stem. Every known message holds one of them."""
    openings = [opening for form in FORMS for opening in form.openings]
    texts = {_letters(clue(variant)) for opening in openings for variant in variants(opening)}
    groups: dict[bytes, set[bytes]] = defaultdict(set)
    for text in texts - EVERYDAY:
        stem = next((stem for stem in STEMS if stem in text), text)
        groups[stem].add(text)
    return groups
