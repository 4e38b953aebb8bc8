"""The HTML templates."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from ..model.text import cell, heading

TEMPLATES = Path(__file__).parent / "templates"


@cache
def stamp() -> str:
    """Marks a page as ours, and as made by these templates."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(TEMPLATES.glob("*.html")))).hexdigest()[:12]


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
        undefined=jinja2.StrictUndefined,
    )
    environment.globals.update(cell=cell, heading=heading, stamp=stamp())
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(**values)
