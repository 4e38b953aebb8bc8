"""The notebooks that can be run as experiments: ours by name, and a user's by path."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from .. import __version__
from ..experiments import find
from ..model.errors import InputError, unknown
from ..model.reading import read_text
from ..model.schema import plain_name
from ..model.sizes import MiB
from ..results.keys import short_digest
from ..results.results import as_word
from .parameters import cell_defaults, like

PACKAGE = Path(__file__).parent.parent
NOTEBOOKS = PACKAGE / "notebooks" if (PACKAGE / "notebooks").is_dir() else PACKAGE.parent / "notebooks"
MAX_BYTES = 256 * MiB
SET_BY_RUNNER = ("device", "out")
PAPERMILL_TAGS = {"injected-parameters", "papermill-error-cell-tag"}  # of cells left by an earlier run


@cache
def code_version() -> str:
    """The version, with a digest that any change to the code, profiles or notebooks moves."""
    digest = hashlib.sha256()
    for folder, pattern in (PACKAGE, "**/*.py"), (PACKAGE, "model/profiles/*.json"), (NOTEBOOKS, "*.ipynb"):
        for path in sorted(folder.glob(pattern), key=Path.as_posix):
            digest.update(path.name.encode() + path.read_bytes().replace(b"\r\n", b"\n"))
    return f"{__version__}+{digest.hexdigest()[:12]}"


@dataclass(frozen=True)
class Notebook:
    """Holds its cells, so that it travels to a worker with its runs."""

    name: str
    question: str
    cells: list[dict[str, Any]]  # without outputs
    defaults: dict[str, Any]  # of its parameters, but for those that the runner sets
    device: str  # what its parameters cell names
    digest: str = ""  # of a user's notebook; ours are covered by the code's version
    folder: str | None = None  # where a user's notebook lies

    def parse(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values that were given, checked, under their own names and with their own types."""
        is_ours = not self.digest
        if is_ours:
            return find(self.name).parse(values).model_dump(exclude_unset=True)
        parsed = {}
        for key, value in values.items():
            name = self.parameter(key)
            if name is None:
                raise InputError(f"{self.name}: {unknown_parameter(key, self.defaults)}")
            if name in parsed:
                raise InputError(f"{self.name}: the parameter {name} is given twice")
            try:
                parsed[name] = like(self.defaults[name], value)
            except InputError as error:
                raise InputError(f"{self.name}: {name}: {error}") from None
        return parsed

    def parameter(self, key: str) -> str | None:
        """The parameter that a name means, in any letter case."""
        if key in self.defaults:
            return key
        return next((name for name in self.defaults if plain_name(name) == plain_name(key)), None)


def unknown_parameter(key: str, known: Iterable[str]) -> InputError:
    if plain_name(key) in SET_BY_RUNNER:
        return InputError(f"{key} is not set as a parameter: use --{plain_name(key)}, or a sweep's devices")
    if not known:
        return InputError(f"unknown parameter {key!r}: the parameters cell sets only device and out")
    return unknown("parameter", key, known)


def open_notebook(name: str, home: Path = Path()) -> Notebook:
    """One of our experiments, or the user's notebook at a path from `home`."""
    if name.strip().lower().endswith(".ipynb"):
        return _users(home / Path(name.strip()).expanduser())
    try:
        experiment = find(name)
    except InputError:
        if os.path.isfile(home / f"{name}.ipynb"):
            raise InputError(f"unknown experiment {name!r}: for your own notebook, write {name}.ipynb") from None
        raise
    cells = _read_cells(NOTEBOOKS / f"{experiment.name}.ipynb")
    return Notebook(experiment.name, experiment.question, cells, experiment.parse({}).model_dump(), "auto")


def default_device(notebooks: Iterable[Notebook]) -> str:
    """The device for a run that names none."""
    devices = sorted({notebook.device for notebook in notebooks})
    if len(devices) > 1:
        raise InputError(f"the notebooks' parameters cells name {' and '.join(devices)}: choose one device for all")
    return devices[0]


def _users(path: Path) -> Notebook:
    cells = _read_cells(path)
    tagged = [cell for cell in cells if "parameters" in cell["metadata"]["tags"]]
    if len(tagged) != 1:
        raise InputError(f"{path} needs one cell tagged `parameters` that sets device and out, not {len(tagged)}")
    try:
        defaults = cell_defaults(tagged[0]["source"])
    except SyntaxError as error:
        raise InputError(f"{path}: line {error.lineno} of the parameters cell is not Python: {error.msg}") from None
    if missing := [name for name in SET_BY_RUNNER if name not in defaults]:
        raise InputError(f'{path} has no {missing[0]} in its parameters cell: set device = "auto" and out = "results"')
    device = defaults.pop("device") or "auto"
    del defaults["out"]
    digest = short_digest(cells, 12)
    name = as_word(path.stem) or "notebook"
    return Notebook(name, _heading(cells), cells, defaults, str(device), digest, str(path.absolute().parent))


def _read_cells(path: Path) -> list[dict[str, Any]]:
    """What was written, and nothing that running or saving it changes.

    Read as plain JSON, so that kernels can start before nbformat's slow import.
    """
    text = read_text(path, MAX_BYTES)
    try:
        cells = [_written(cell) for cell in json.loads(text)["cells"]]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is not a Jupyter notebook: open it in JupyterLab and save it again") from None
    return [cell for cell in cells if PAPERMILL_TAGS.isdisjoint(cell["metadata"]["tags"])]


def _written(cell: dict[str, Any]) -> dict[str, Any]:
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


def _heading(cells: list[dict[str, Any]]) -> str:
    for cell in cells:
        heading = re.search(r"^#+ +(.+)", cell["source"], re.MULTILINE)
        if heading and cell["cell_type"] == "markdown":
            return heading[1].strip()
    return ""
