"""The pieces of a notebook's output. All HTML comes from the Jinja templates, which escape what is put in."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..model.sizes import exact_size, format_size
from .colours import BLUE, GREEN, GREY, INK, ORANGE, PALE, PINK, RED, SKY, YELLOW
from .text import Table, cell, counted, heading

if TYPE_CHECKING:
    import jinja2

TEMPLATES = Path(__file__).parent / "templates"
PART_COLOURS = BLUE, ORANGE, GREEN, PINK, SKY, INK, YELLOW
FIXED_COLOURS = {"free": PALE, "left": PALE, "unexplained": GREY, "reserve": GREY, "short": RED}


class Html(str):
    """Markup that shows itself in a notebook, and that a template takes without escaping it."""

    def __html__(self) -> str:
        return self

    def _repr_html_(self) -> str:
        return render("output", body=self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text("<HTML>")


@cache
def _environment() -> jinja2.Environment:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(cell=cell, heading=heading, counted=counted)
    environment.filters.update(size=format_size, exact_size=exact_size)
    return environment


def render(template: str, **values: Any) -> Html:
    """Fill `templates/NAME.html`. Every value is escaped unless it is `Html`."""
    return Html(_environment().get_template(f"{template}.html").render(**values))


def joined(*pieces: str) -> Html:
    """The pieces one after another. A piece that is plain text stays text."""
    return render("joined", pieces=pieces)


def paragraphs(sentences: Iterable[str], title: str = "") -> Html:
    return render("paragraphs", sentences=sentences, title=title)


def code(text: str) -> Html:
    return render("code", text=text)


def image(png: bytes, alt: str) -> Html:
    return render("image", data=b64encode(png).decode(), alt=alt)


def table(table: Table) -> Html:
    return render("table", table=table)


def bar(parts: Mapping[str, int], title: str = "", scale: int = 0) -> Html:
    """One stacked bar and its key. `scale` is the size that fills the width; by default the parts do."""
    colours = dict(zip(parts, cycle(PART_COLOURS))) | FIXED_COLOURS
    shown = {name: size for name, size in parts.items() if size > 0}
    return render("bar", parts=shown, colours=colours, title=title, scale=scale or sum(shown.values()))
