"""The Jinja templates, which are the only way that HTML is made."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..model.sizes import exact_size, format_size
from .text import cell, heading

if TYPE_CHECKING:
    import jinja2

TEMPLATES = Path(__file__).parent / "templates"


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
    environment.globals.update(cell=cell, heading=heading)
    environment.filters.update(size=format_size, exact_size=exact_size)
    return environment


def render(template: str, **values: Any) -> Html:
    """`templates/NAME.html`, with every value escaped unless it is `Html`."""
    return Html(_environment().get_template(f"{template}.html").render(**values))
