"""HTML fragments. Every text that goes in is escaped."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle
from typing import Any

from ..model.sizes import format_size
from ..model.text import cell, heading
from ..store.results import Record
from .colours import GREY, PALE, RED, SERIES

FIXED_COLOURS = {"free": PALE, "left": PALE, "unexplained": GREY, "reserve": GREY, "short": RED}


class Html(str):
    """Markup that shows itself in a notebook."""

    def _repr_html_(self) -> str:
        # The classes stop Jupyter from reading text between two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self}</div>'

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<HTML>")


def paragraphs(sentences: Iterable[str]) -> str:
    return "".join(f'<p style="margin:.3em 0;line-height:1.45">{escape(sentence)}</p>' for sentence in sentences)


def code(text: str) -> str:
    style = "background:rgba(128,128,128,.12);padding:.6em;margin:.4em 0;white-space:pre-wrap;line-height:1.35"
    return f'<pre style="{style}">{escape(text)}</pre>' if text else ""


def image(png: bytes, alt: str) -> str:
    return f'<img alt="{escape(alt)}" style="max-width:100%" src="data:image/png;base64,{b64encode(png).decode()}">'


def table(rows: Sequence[Mapping[str, Any]], most: int = 30) -> str:
    if not rows:
        return ""

    def line(tag: str, texts: Iterable[str]) -> str:
        sides = ("left" if isinstance(value, str) else "right" for value in rows[0].values())
        pairs = zip(sides, texts, strict=True)
        return (
            "<tr>"
            + "".join(f'<{tag} style="text-align:{s};padding:0 .7em">{escape(t)}</{tag}>' for s, t in pairs)
            + "</tr>"
        )

    body = "".join(line("td", (cell(*item) for item in row.items())) for row in rows[:most])
    more = paragraphs([f"… and {len(rows) - most:,} more"]) if len(rows) > most else ""
    return f'<table style="margin:.5em 0;line-height:1.7">{line("th", map(heading, rows[0]))}{body}</table>{more}'


def bar(parts: Mapping[str, int], title: str = "", scale: int = 0) -> str:
    """One stacked bar and its key. `scale` is the size that fills the width; by default the parts do."""
    colours, boxes, keys = cycle(colour for colour in SERIES if colour not in (RED, GREY)), "", ""
    scale = scale or sum(max(0, size) for size in parts.values()) or 1
    for name, size in parts.items():
        colour = FIXED_COLOURS.get(name) or next(colours)
        if size > 0:
            label = escape(f"{name} {format_size(size)}")
            boxes += f'<div title="{label}" style="width:{size / scale:.3%};min-width:1px;background:{colour}"></div>'
            swatch = f'<span style="color:{colour}">■</span>'
            keys += f'<span style="margin-right:1em;white-space:nowrap">{swatch} {label}</span> '
    return (
        f'<div style="margin:.5em 0;line-height:1.5;max-width:52em"><b>{escape(title)}</b>'
        f'<div style="display:flex;height:1.5em">{boxes}</div><small>{keys}</small></div>'
    )


def findings(record: Record) -> str:
    title, *lines = record.lines()
    return f"<b>{escape(title)}</b>" + paragraphs(lines)


def advice(record: Record) -> str:
    return paragraphs(record.advice) + code(record.code)
