"""The notebooks that can be run as experiments: ours by name, and a user's by path."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from nbformat import NotebookNode, from_dict
from nbformat.v4 import new_notebook
from pydantic import BaseModel, BeforeValidator

from .. import __version__
from ..experiments import NAMES, find
from ..model.errors import InputError, unknown
from ..model.profile import BUILT_IN
from ..model.reading import read_text
from ..model.schema import known_name, plain_name
from ..model.sizes import MiB
from ..results.files import short_digest
from ..results.results import as_word
from .parameters import cell_defaults, cell_with, like

PACKAGE = Path(__file__).parent.parent
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
WITHOUT_A_MODULE = "allocator-comparison"  # an experiment of ours that is written like a user's notebook
MAX_BYTES = 256 * MiB
SET_BY_RUNNER = ("device", "out")
PAPERMILL_TAGS = {"injected-parameters", "papermill-error-cell-tag"}  # of cells left by an earlier run
NOT_RUN: dict[str, Any] = {"outputs": [], "execution_count": None}
KERNELSPEC = {"name": "python3", "display_name": "Python 3", "language": "python"}
SOURCE_SUFFIXES = {".py", ".pyx", ".so", ".cu", ".cuh", ".ptx", ".c", ".cpp", ".h", ".hpp"}

Cell = dict[str, Any]


@cache
def code_version() -> str:
    """Give the version, with a digest that any change to our code, profiles or notebooks moves."""
    files = [*PACKAGE.rglob("*.py"), *BUILT_IN.values(), *NOTEBOOKS.glob("*.ipynb")]
    texts = sorted(path.read_text("latin-1") for path in files)  # as text, whose line ends are alike on any system
    return f"{__version__}+{short_digest(texts)}"


@dataclass(frozen=True)
class Notebook:
    """A notebook holds its cells, so that it travels to another machine with its job."""

    name: str
    question: str
    cells: list[Cell]  # without outputs
    defaults: dict[str, Any]  # of its parameters, but for those that the runner sets
    device: str = "auto"  # what its parameters cell names
    digest: str = ""  # of its cells and source files; empty for an experiment that has a module
    folder: str = ""  # where it runs; empty for a temporary folder

    def parameter(self, key: str) -> str | None:
        """Find the parameter that a name means, in any letter case."""
        if key in self.defaults:
            return key
        return next((name for name in self.defaults if plain_name(name) == plain_name(key)), None)

    def parse(self, pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
        """Check the values that were given, and return them under their own names and with their own types."""
        values = {}
        for key, value in pairs:
            name = self.parameter(key)
            if name is None:
                raise InputError(f"{self.name}: {unknown_parameter(key, self.defaults)}")
            if name in values:
                raise InputError(f"{self.name}: the parameter {name} is given twice; a list is written 'a, b'")
            try:
                values[name] = like(self.defaults[name], value) if self.digest else value
            except ValueError as error:
                raise InputError(f"{self.name}: {name}: {error}") from None
        return values if self.digest else find(self.name).parse(values).model_dump(exclude_unset=True)

    def with_values(self, values: Mapping[str, Any]) -> NotebookNode:
        """Make the notebook for a run with these values, which papermill then sets in a cell of its own."""
        # In version 4.4 a cell needs no id.
        notebook = new_notebook(cells=from_dict(self.cells), metadata={"kernelspec": KERNELSPEC}, nbformat_minor=4)
        for cell in filter(_sets_parameters, notebook.cells):
            cell.source = cell_with(cell.source, values)
        return notebook

    def cell_number(self, index: int, execution_count: int) -> int:
        """Number a cell of the executed notebook as Jupyter would, without the cell that papermill adds."""
        follows_the_added_cell = any(map(_sets_parameters, self.cells[:index]))
        return execution_count - 1 if follows_the_added_cell else execution_count


def unknown_parameter(key: str, known: Iterable[str]) -> InputError:
    if plain_name(key) in SET_BY_RUNNER:
        return InputError(f"{key} is not set as a parameter: use --device and --out, or a sweep's devices")
    return unknown("parameter", key, known)


def default_device(notebooks: Iterable[Notebook]) -> str:
    """Choose the device for a run that names none."""
    devices = sorted({notebook.device for notebook in notebooks})
    if len(devices) > 1:
        raise InputError(f"the notebooks' parameters cells name {' and '.join(devices)}: choose one device for all")
    return devices[0]


def open_notebook(name: str, home: Path = Path()) -> Notebook:
    """Open one of our experiments, or the user's notebook at a path from `home`."""
    path = home / os.path.expanduser(name.strip())
    if path.suffix.lower() == ".ipynb":
        return _plain_notebook(path, path.parent)
    name = known_name("experiment", name, [*NAMES, WITHOUT_A_MODULE])
    path = NOTEBOOKS / f"{name}.ipynb"
    if name == WITHOUT_A_MODULE:
        return _plain_notebook(path, home)
    experiment = find(name)
    return Notebook(name, experiment.question, _read_cells(path), experiment.parse({}).model_dump())


def _plain_notebook(path: Path, folder: Path) -> Notebook:
    cells = _read_cells(path)
    try:
        (parameters_cell,) = filter(_sets_parameters, cells)
        defaults = cell_defaults(parameters_cell["source"])
        device = defaults.pop("device")
        del defaults["out"]
    except SyntaxError as error:
        raise InputError(f"{path}: line {error.lineno} of the parameters cell is not Python: {error.msg}") from None
    except ValueError:
        raise InputError(f"{path} needs exactly one cell tagged `parameters`, which sets device and out") from None
    except KeyError as missing:
        raise InputError(
            f'{path} has no {missing} in its parameters cell: set device = "auto" and out = "results"'
        ) from None
    heading = re.search(r"(?m)^#+ +(.*\S)", _text(cells, "markdown"))
    return Notebook(
        name=as_word(path.stem) or "notebook",
        question=heading[1] if heading else "",
        cells=cells,
        defaults=defaults,
        device=str(device or "auto"),
        digest=short_digest(cells + _sources_used(_text(cells, "code"), path.parent), 12),
        folder=str(folder.absolute()),
    )


def _sets_parameters(cell: Cell) -> bool:
    return "parameters" in cell["metadata"]["tags"]


def _text(cells: list[Cell], cell_type: str) -> str:
    return "\n".join(cell["source"] for cell in cells if cell["cell_type"] == cell_type)


def _sources_used(code: str, folder: Path) -> list[str]:
    """Read the source files under `folder` whose names occur in the code, or in another of those files.

    Going by names finds a module however it is imported, and a kernel's file too.
    """
    sources: list[str] = []
    while True:
        words = set(re.findall(r"\w+", " ".join([code, "__init__", *sources])))
        found = [path.read_text("latin-1") for path in _named_files(folder, words)]
        if found == sources:
            return sources
        sources = found


def _named_files(folder: Path, words: set[str]) -> Iterator[Path]:
    for path in sorted(folder.glob("*")):
        stem = path.name.partition(".")[0] or path.name  # a hidden file's name starts with its dot
        if words.issuperset(re.findall(r"\w+", stem)):
            yield from _named_files(path, words)
            if path.suffix in SOURCE_SUFFIXES and path.is_file():
                yield path


class _Metadata(BaseModel):
    tags: list[str] = []
    alt: str | None = None  # the text for the cell's pictures on a published page


class _Written(BaseModel):
    """What was written in a cell, and nothing that running or saving the notebook changes.

    A digest of the cells joins new results to stored ones, so these fields and their order must stay.
    """

    cell_type: str
    source: Annotated[str, BeforeValidator("".join)]
    metadata: _Metadata = _Metadata()
    attachments: Annotated[dict | None, BeforeValidator(lambda pictures: pictures or None)] = None

    def cell(self) -> Cell:
        written = self.model_dump(exclude_none=True)
        return written | NOT_RUN if self.cell_type == "code" else written


def _read_cells(path: Path) -> list[Cell]:
    text = read_text(path, MAX_BYTES)
    try:
        saved = [_Written(**cell) for cell in json.loads(text)["cells"]]
    except (ValueError, TypeError, KeyError, RecursionError):
        raise InputError(f"{path} is not a Jupyter notebook: open it in JupyterLab and save it again") from None
    return [written.cell() for written in saved if PAPERMILL_TAGS.isdisjoint(written.metadata.tags)]
