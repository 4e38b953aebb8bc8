"""The pieces of a notebook's output."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle
from typing import Any

from .colours import GREY, PALE, RED, SERIES
from .rendering import Html, render
from .text import MOST_ROWS

FIXED_COLOURS = {"free": PALE, "left": PALE, "unexplained": GREY, "reserve": GREY, "short": RED}


def joined(*pieces: str) -> Html:
    """One after another. A piece that is plain text stays text."""
    return render("joined", pieces=pieces)


def paragraphs(sentences: Iterable[str], title: str = "") -> Html:
    return render("paragraphs", sentences=sentences, title=title)


def code(text: str) -> Html:
    return render("code", text=text)


def image(png: bytes, alt: str) -> Html:
    return render("image", data=b64encode(png).decode(), alt=alt)


def table(rows: Sequence[Mapping[str, Any]], most: int = MOST_ROWS) -> Html:
    return render("table", rows=rows[:most], more=len(rows) - most)


def bar(parts: Mapping[str, int], title: str = "", scale: int = 0) -> Html:
    """One stacked bar and its key. `scale` is the size that fills the width; by default the parts do."""
    spare_colours = cycle(colour for colour in SERIES if colour not in (RED, GREY))
    boxes = []
    for name, size in parts.items():
        colour = FIXED_COLOURS.get(name) or next(spare_colours)
        if size > 0:
            boxes.append({"name": name, "size": size, "colour": colour})
    shown_bytes = sum(size for size in parts.values() if size > 0)
    return render("bar", boxes=boxes, title=title, scale=scale or shown_bytes)
