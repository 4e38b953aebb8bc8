"""A user's own findings, tables and figures as an ordinary result."""

from __future__ import annotations

import io
import math
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas
import psutil

from ..model.errors import InputError
from ..results.files import csv_bytes, writable_folder
from ..results.results import Bundle, as_word
from .saving import new_record
from .targets import Target

UNNAMED = "experiment"
DPI = 110


@dataclass(frozen=True)
class OwnResult:
    name: str | None
    findings: Mapping[str, Any] | None
    tables: Mapping[str, Any] | None
    summary: str | Iterable[str]
    figures: Mapping[str, Any] | None
    parameters: Mapping[str, Any] | None

    def save(self, out: str | Path, target: Target, versions: Mapping[str, str], seconds: float) -> Path:
        tables = {name: _frame(name, table) for name, table in _by_file_name("tables", self.tables).items()}
        figures = {name: _figure(name, drawn) for name, drawn in _by_file_name("figures", self.figures).items()}
        sentences = [self.summary] if isinstance(self.summary, str) else self.summary
        record = new_record(
            as_word(self.name or _program_name()) or UNNAMED,
            target,
            versions,
            status="ok",
            parameters=_plain("parameters", _named("parameters", self.parameters)),
            findings=_plain("findings", _named("findings", self.findings)),
            summary=[str(sentence) for sentence in sentences],
            tables={name: len(frame) for name, frame in tables.items()},
            plots={name: _titles(figure) or name for name, figure in figures.items()},
            seconds=round(seconds, 3),
        )
        files = {f"{name}.csv": _csv(frame, record.origin) for name, frame in tables.items()}
        source = f"{record.origin.capitalize()}: {target.name}"
        files |= {f"{name}.png": _png(figure, source) for name, figure in figures.items()}
        return Bundle(record, files).save(writable_folder(out))


def _program_name() -> str:
    """The notebook or script that is running."""
    shell = vars(sys.modules["__main__"])
    if "get_ipython" not in shell:
        return Path(shell.get("__file__", "")).stem
    with suppress(psutil.Error):  # papermill and nbconvert tell their kernels nothing
        launcher = psutil.Process(os.getppid()).cmdline()
        notebooks = [word for word in launcher if word.endswith(".ipynb")]
        if notebooks and any("papermill" in word or "nbconvert" in word for word in launcher):
            return Path(notebooks[0]).stem
    return Path(shell.get("__vsc_ipynb_file__") or shell.get("__session__") or "").stem


def _named(what: str, values: object) -> Mapping[Any, Any]:
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise InputError(f'{what} go by name, as in {what}={{"name": ...}}, not as a {type(values).__name__}')
    return values


def _by_file_name(what: str, values: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for given, value in _named(what, values).items():
        name = as_word(given)
        if not name or name in found:
            raise InputError(f"{what}: {given!r} needs a name of its own in the letters a to z, as it names a file")
        found[name] = value
    return found


def _plain(place: str, value: Any) -> Any:
    """As JSON holds it."""
    if hasattr(value, "tolist") and not hasattr(value, "items"):  # a NumPy number or array
        value = value.tolist()
    if value is pandas.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "items"):  # a dictionary or a Series
        return {str(key): _plain(f"{place}: {key}", item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(place, item) for item in value]
    raise InputError(f"{place}: a {type(value).__name__} cannot be stored; give numbers, text, lists or dictionaries")


def _frame(name: str, table: Any) -> pandas.DataFrame:
    """With its index as columns, unless that only counts the rows."""
    try:
        frame = pandas.DataFrame(table)
        counts_rows = frame.index.names == [None] and pandas.api.types.is_integer_dtype(frame.index)
        frame = frame.reset_index(drop=counts_rows or frame.empty)
    except (ValueError, TypeError) as error:
        raise InputError(f"tables: {name} is not a table ({error})") from None
    frame.columns = [_column_name(column) for column in frame.columns]
    if frame.columns.has_duplicates:
        raise InputError(f"tables: two columns of {name} have the same name")
    return frame


def _csv(frame: pandas.DataFrame, origin: str) -> bytes:
    if "origin" not in frame:  # a table made from a result's has it already
        frame = frame.assign(origin=origin)
    cells = frame.astype(object).where(frame.notna(), None)
    return csv_bytes(frame.columns, cells.itertuples(index=False, name=None))


def _column_name(column: object) -> str:
    """A pivot or an aggregation names a column by a tuple."""
    parts = column if isinstance(column, tuple) else [column]
    return " ".join(" ".join(map(str, parts)).split())


def _figure(name: str, drawn: Any) -> Any:
    figure = getattr(drawn, "figure", drawn)
    if not hasattr(figure, "savefig"):
        raise InputError(f"figures: {name} is a {type(drawn).__name__}, not a matplotlib figure or axes")
    return figure


def _titles(figure: Any) -> str:
    titles = [figure.get_suptitle(), *(ax.get_title(side) for ax in figure.axes for side in ("left", "center"))]
    return " ".join(" ".join(titles).split())


def _png(figure: Any, source: str) -> bytes:
    """With its source beneath, so that a simulated plot is never taken for a measured one."""
    picture = io.BytesIO()
    stamp = figure.text(0.99, -0.02, source, ha="right", va="top", fontsize=8, color="#666666", parse_math=False)
    try:
        figure.savefig(picture, format="png", dpi=DPI, bbox_inches="tight")
    finally:
        stamp.remove()
    return picture.getvalue()
