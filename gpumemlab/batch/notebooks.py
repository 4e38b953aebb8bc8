"""The notebooks that can be run as experiments: ours by name, and a user's by path."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .. import __version__
from ..experiments import NAMES, find
from ..model.errors import InputError, unknown
from ..model.reading import read_text
from ..model.schema import known_name, plain_name
from ..model.sizes import MiB
from ..results.files import short_digest
from ..results.results import as_word
from .parameters import cell_defaults, cell_with, like

PACKAGE = Path(__file__).parent.parent
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
WITHOUT_A_MODULE = ["allocator-comparison"]  # experiments of ours that are written like a user's notebook
MAX_BYTES = 256 * MiB
SET_BY_RUNNER = ("device", "out")
PAPERMILL_TAGS = {"injected-parameters", "papermill-error-cell-tag"}  # of cells left by an earlier run
SOURCE_SUFFIXES = {".py", ".pyx", ".so", ".cu", ".cuh", ".ptx", ".c", ".cpp", ".h", ".hpp"}

Cell = dict[str, Any]


@cache
def code_version() -> str:
    """Give the version, with a digest that any change to our code, profiles or notebooks moves."""
    digest = hashlib.sha256()
    for folder, pattern in (PACKAGE, "**/*.py"), (PACKAGE, "model/profiles/*.json"), (NOTEBOOKS, "*.ipynb"):
        for path in sorted(folder.glob(pattern), key=Path.as_posix):
            digest.update(path.name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{__version__}+{digest.hexdigest()[:12]}"


@dataclass(frozen=True)
class Notebook:
    """A notebook holds its cells, so that it travels to another machine with its job."""

    name: str
    question: str
    cells: list[Cell]  # without outputs
    defaults: dict[str, Any]  # of its parameters, but for those that the runner sets
    device: str = "auto"  # what its parameters cell names
    digest: str = ""  # of its cells and source files; empty for an experiment that has a module
    folder: str | None = None  # where it runs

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

    def cells_with(self, values: Mapping[str, Any]) -> list[Cell]:
        """Give the cells for a run with these values, which papermill then sets in a cell of its own."""
        cells = [cell | {"id": f"cell-{number}"} for number, cell in enumerate(self.cells)]
        for cell in filter(_sets_parameters, cells):
            cell["source"] = cell_with(cell["source"], values)
        return cells

    def code_cell_number(self, executed_index: int) -> int:
        """Count the code cells up to a cell of the executed notebook, without the one that papermill adds."""
        follows_the_added_cell = any(map(_sets_parameters, self.cells[:executed_index]))
        index = executed_index - 1 if follows_the_added_cell else executed_index
        return sum(cell["cell_type"] == "code" for cell in self.cells[: index + 1])


def unknown_parameter(key: str, known: Iterable[str]) -> InputError:
    if plain_name(key) in SET_BY_RUNNER:
        return InputError(f"{key} is not set as a parameter: use --{plain_name(key)}, or a sweep's devices")
    return unknown("parameter", key, known)


def default_device(notebooks: Iterable[Notebook]) -> str:
    """Choose the device for a run that names none."""
    devices = sorted({notebook.device for notebook in notebooks})
    if len(devices) > 1:
        raise InputError(f"the notebooks' parameters cells name {' and '.join(devices)}: choose one device for all")
    return devices[0]


def open_notebook(name: str, home: Path = Path()) -> Notebook:
    """Open one of our experiments, or the user's notebook at a path from `home`."""
    if name.strip().lower().endswith(".ipynb"):
        path = home / Path(name.strip()).expanduser()
        return _plain_notebook(path, path.parent)
    name = known_name("experiment", name, NAMES + WITHOUT_A_MODULE)
    path = NOTEBOOKS / f"{name}.ipynb"
    if name in WITHOUT_A_MODULE:
        return _plain_notebook(path, home)
    experiment = find(name)
    return Notebook(name, experiment.question, _read_cells(path), experiment.parse({}).model_dump())


def _plain_notebook(path: Path, folder: Path) -> Notebook:
    cells = _read_cells(path)
    tagged = list(filter(_sets_parameters, cells))
    if len(tagged) != 1:
        raise InputError(f"{path} needs one cell tagged `parameters` that sets device and out, not {len(tagged)}")
    try:
        defaults = cell_defaults(tagged[0]["source"])
    except SyntaxError as error:
        raise InputError(f"{path}: line {error.lineno} of the parameters cell is not Python: {error.msg}") from None
    if missing := [name for name in SET_BY_RUNNER if name not in defaults]:
        raise InputError(f'{path} has no {missing[0]} in its parameters cell: set device = "auto" and out = "results"')
    device = str(defaults.pop("device") or "auto")
    del defaults["out"]
    heading = re.search(r"^#+ +(.*\S)", _text(cells, "markdown"), re.MULTILINE)
    digest = short_digest([*cells, *_sources_used(_text(cells, "code"), path.parent)], 12)
    name = as_word(path.stem) or "notebook"
    return Notebook(name, heading[1] if heading else "", cells, defaults, device, digest, str(folder.absolute()))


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
        if len(found) == len(sources):
            return sources
        sources = found


def _named_files(folder: Path, words: set[str]) -> Iterator[Path]:
    for path in sorted(folder.glob("*")):
        stem = path.name.partition(".")[0] or path.name  # a hidden file's name starts with its dot
        if words.issuperset(re.findall(r"\w+", stem)):
            yield from _named_files(path, words)
            if path.suffix in SOURCE_SUFFIXES and path.is_file():
                yield path


def _read_cells(path: Path) -> list[Cell]:
    """Read what was written in the cells, and nothing that running or saving the notebook changes."""
    text = read_text(path, MAX_BYTES)
    try:
        cells = [_as_written(cell) for cell in json.loads(text)["cells"]]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a Jupyter notebook: open it in JupyterLab and save it again") from None
    return [cell for cell in cells if PAPERMILL_TAGS.isdisjoint(cell["metadata"]["tags"])]


def _as_written(cell: Cell) -> Cell:
    saved = cell.get("metadata", {})
    metadata: dict[str, Any] = {"tags": [str(tag) for tag in saved.get("tags", ())]}
    if "alt" in saved:  # the text for its pictures on a published page
        metadata["alt"] = str(saved["alt"])
    kept = {"cell_type": cell["cell_type"], "source": "".join(cell["source"]), "metadata": metadata}
    if cell["cell_type"] == "code":
        return kept | {"outputs": [], "execution_count": None}
    if cell.get("attachments"):
        return kept | {"attachments": cell["attachments"]}
    return kept
