"""An executed notebook as a page that tells nothing about the machine's folders."""

from __future__ import annotations

import os
import re
import sys
import tempfile
import threading
from functools import cache
from pathlib import Path
from typing import Any

from ..plots.rendering import Html, render
from ..results.results import Record
from .jobs import Job
from .notebooks import PACKAGE, Notebook

QUOTED_FOLDER = re.compile(r"""(?<=['"])(/|[A-Za-z]:\\)[^'"\n]*(?=[/\\])""")  # the /a/b of '/a/b/c.csv'
_EXPORTING = threading.Lock()


class LocalPlaces:
    """The folders that a run is known to have used. Other text stays as it is, slashes and all."""

    def __init__(self, scratch: Path, job: Job) -> None:
        places = [scratch, job.notebook.folder, PACKAGE.parent, sys.prefix, sys.base_prefix]
        places += [Path.cwd(), Path.home(), tempfile.gettempdir()]
        places += _folders_in([job.notebook.defaults, job.given])
        folders = {str(place) for place in places if place}
        folders |= {os.path.realpath(folder) for folder in folders}
        folders |= {folder.replace("\\", "\\\\") for folder in folders}  # as Python source spells them
        inner_first = sorted((folder for folder in folders if Path(folder).name), key=len, reverse=True)
        any_folder = "|".join(map(re.escape, inner_first))
        self._pattern = re.compile(rf"(?<![\w/])({any_folder})(?![\w-])")  # not as part of a longer name

    def cut_from(self, text: str) -> str:
        return self._pattern.sub("…", text)

    def cut_from_error(self, text: str) -> str:
        """Python's errors also quote paths that the run was never told of."""
        return QUOTED_FOLDER.sub("…", self.cut_from(text))


def _folders_in(value: Any) -> list[str]:
    """Of the parameters that are absolute paths."""
    if isinstance(value, dict):
        return _folders_in(list(value.values()))
    if isinstance(value, list):
        return [folder for item in value for folder in _folders_in(item)]
    if isinstance(value, str) and os.path.isabs(value):
        return [os.path.dirname(value)]
    return []


def notebook_html(executed: bytes, notebook: Notebook, record: Record, places: LocalPlaces) -> bytes:
    import nbformat

    document = nbformat.reads(executed.decode(), 4)
    for cell in document.cells:
        cell.source = places.cut_from(cell.source)
        for output in cell.get("outputs", ()):
            _clean(output, places)
    with _EXPORTING:
        body, _ = _exporter().from_notebook_node(document, {"metadata": {"path": notebook.folder or ""}})
    return render("site/notebook", record=record, body=_self_contained(body)).encode()


def _self_contained(body: str) -> Html:
    """The files beside a notebook are not published, so a link to one, or a picture from one, becomes its text."""
    from bs4 import BeautifulSoup

    page = BeautifulSoup(body, "html.parser")
    for link in page.select('a:not([href^="http:"], [href^="https:"], [href^="mailto:"])'):
        link.unwrap()
    for picture in page.select('img:not([src^="data:"])'):
        picture.replace_with(f"[{picture.get('alt', 'a picture')}]")
    return Html(page)


def _clean(output: Any, places: LocalPlaces) -> None:
    if output.output_type == "error":  # a traceback names every file that it passes through
        output.traceback = [places.cut_from_error(f"{output.ename}: {output.evalue}")]
    elif output.output_type == "stream":
        output.text = places.cut_from(output.text)
    else:
        for kind in output.data:
            if kind.startswith("text/"):
                output.data[kind] = places.cut_from(output.data[kind])


def prepare_export() -> None:
    """nbconvert's import and templates take ten times as long as an export, so they load while a notebook runs."""
    import nbformat
    import papermill  # noqa: F401  # waits for the notebooks' threads, which import some of the same packages

    with _EXPORTING:
        _exporter().from_notebook_node(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("pass")]))


@cache
def _exporter() -> Any:
    """nbconvert's basic template is the one that loads no script."""
    from nbconvert import HTMLExporter

    return HTMLExporter(
        template_name="basic",
        embed_images=True,
        exclude_anchor_links=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
