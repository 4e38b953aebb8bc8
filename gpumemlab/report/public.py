"""What of a result is published: its record, tables and notebook, all through one scrubber."""

from __future__ import annotations

import json
import os
import re
from functools import cache
from pathlib import PureWindowsPath
from typing import Any

from ..plots.markup import render
from ..results.files import short_digest
from ..results.results import RECORD, Bundle, Record, read_stored

NOTEBOOK = "notebook.html"
BINARY_OUTPUTS = {"image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"}  # base64, slashes and all
SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)", re.I)
SHORTEST_SECRET = 8

NAME = r"""[^\s/\\'"`<>|*?,;:&]+"""  # of a file or folder
FOLDER = rf"(?:[\w()-]+ ){{0,3}}{NAME}[/\\]+"  # with its slash; it may be a few words, as `My Documents` is
ROOT = rf"(?:/(?={FOLDER})|~/|[A-Za-z]:[/\\]+|\\\\+(?={FOLDER}))"  # /a/, ~/, C:\ or \\host\
WHOLE_VALUE = r"^(?!.* [\d/])"  # but not a sentence that starts with a path and goes on to a figure or another path
QUOTED_PATH = rf"""(?:{WHOLE_VALUE}|(?<=['"])){ROOT}[^'"<>\n]*(?=['"]|$)"""  # these may hold any character
BARE_PATH = rf"(?<![…<)}}\]/\\.]){ROOT}(?:{FOLDER})*(?:{NAME}(?<![.)]))?"  # but not </b>, (a)/b/c or ../a/b
ADDRESS = r"""\w+://[^\s'"<>,]+"""
WEB_PAGE = r"""https?://[\w.-]+\.[a-z]+(?![\w.-]*[:@])[^\s'"<>?@]*+(?!@)"""  # with no port or password
QUERY = r"""\?[^\s'"<>]+"""
PICTURE = r"data:[\w/+]+;base64,[A-Za-z0-9/+=\n]+"
# Text in which none of the above begins, such as `</b> a / b`. Taking it in long stretches saves most of the time.
PLAIN = r"(?:[^/\\~:]*(?:(?<=<)/|/ |[^\w/\\~:])){1,500}"
TO_SCRUB = re.compile(
    r"(?<!\w)"  # nothing begins inside a word, as in and/or
    f"(?:(?P<public>{PLAIN}|{PICTURE}|{WEB_PAGE})(?:{QUERY})?|(?P<address>{ADDRESS})|{QUOTED_PATH}|{BARE_PATH})"
)


class Scrubber:
    """Cuts local folders, machines' addresses and this environment's secrets from text. Doing so twice is harmless."""

    def __init__(self) -> None:
        self._secrets = {
            value: name
            for name, value in os.environ.items()
            if SECRET_VARIABLE.search(name) and len(value) >= SHORTEST_SECRET
        }

    def text(self, text: str) -> str:
        for value, name in self._secrets.items():
            text = text.replace(value, f"[{name}]")
        return TO_SCRUB.sub(_stand_in, text) if "/" in text or "\\" in text else text

    def file(self, content: bytes) -> bytes:
        return self.text(content.decode(errors="replace")).encode()

    def data(self, value: Any) -> Any:
        """Scrub all the text in what JSON holds, keys too."""
        if isinstance(value, dict):
            return {self.text(key): item if key in BINARY_OUTPUTS else self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value


def _stand_in(found: re.Match[str]) -> str:
    """A path keeps its file's name. A digest stands for the rest, so that different values stay different."""
    if found["public"]:
        return found["public"]
    if found["address"]:
        return f"[address-{short_digest(found[0], 4)}]"
    path = PureWindowsPath(found[0])  # which takes either slash
    if path.suffix and path.parent.name.lower() not in ("home", "users"):
        return f"[folder-{short_digest(path.parent.as_posix(), 4)}]/{path.name}"
    return f"[folder-{short_digest(path.as_posix(), 4)}]"


def public_copy(bundle: Bundle) -> Bundle:
    """Make the copy that a site holds. The record is its last file, so a copy that was cut short is no result."""
    scrub = Scrubber()
    stored = bundle.record.model_dump() | {"reason": bundle.record.public_reason}
    record = Record.model_validate(scrub.data(stored))
    files = {name: content if name.endswith(".png") else scrub.file(content) for name, content in bundle.files.items()}
    if not bundle.notebook_is_private and bundle.folder and (bundle.folder / NOTEBOOK).is_file():
        files[NOTEBOOK] = scrub.file(read_stored(bundle.folder / NOTEBOOK))
    return Bundle(record, files | {RECORD: record.to_json()})


def notebook_page(executed: bytes, record: Record, folder: str) -> bytes:
    """Turn an executed notebook into a page that can be published. Its markdown takes pictures from `folder`."""
    import nbformat

    notebook = nbformat.reads(json.dumps(Scrubber().data(json.loads(executed))), 4)
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if output.output_type == "error":  # what the cell printed as it failed is as private as the error's text
                output.update(evalue="", traceback=[output.ename])
                cell.outputs = [output]
    body, _ = _exporter().from_notebook_node(notebook, {"metadata": {"path": folder}})
    return render("site/notebook", record=record, body=_self_contained(body)).encode()


def _self_contained(body: str) -> str:
    """The files beside a notebook are not published, so a link to one, or a picture from one, becomes its text."""
    from bs4 import BeautifulSoup

    page = BeautifulSoup(body, "html.parser")
    for link in page.select('a:not([href^="http:"], [href^="https:"], [href^="mailto:"])'):
        link.unwrap()
    for picture in page.select('img:not([src^="data:"])'):
        picture.replace_with(f"[{picture.get('alt', 'a picture')}]")
    return str(page)


@cache
def _exporter() -> Any:
    """nbconvert's basic template is the one that loads no script."""
    from nbconvert import HTMLExporter
    from nbconvert.preprocessors import TagRemovePreprocessor

    return HTMLExporter(
        template_name="basic",
        preprocessors=[TagRemovePreprocessor(remove_cell_tags={"papermill-error-cell-tag"})],
        embed_images=True,
        exclude_anchor_links=True,
        exclude_input_prompt=True,
        exclude_output_prompt=True,
    )
