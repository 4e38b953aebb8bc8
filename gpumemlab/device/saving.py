"""A measurement as a record that can be stored: an experiment's, or the user's own from `gpu.save`."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from io import BytesIO
from math import isfinite
from pathlib import Path
from typing import Any

import psutil

from ..model.errors import InputError
from ..model.profile import Profile
from ..plots.marks import DPI, alt_text
from ..results.files import csv_bytes, writable_folder
from ..results.results import Bundle, Provenance, Record, as_word
from .devices import SIMULATED, DeviceInfo
from .workers import Session

UNNAMED = "experiment"


def new_record(experiment: str, device: DeviceInfo, versions: Mapping[str, str], **fields: Any) -> Record:
    """`fields` are the record's others: at least its status."""
    spec = device.spec
    basis = None
    if device.profile:
        basis = device.profile.source or f"a {device.profile.origin} profile"
        if spec not in SIMULATED:  # results get published, so a profile is known by its content and not by its folder
            digest = sha256(device.profile.to_json().encode()).hexdigest()[:6]
            spec = f"sim:{Path(spec.removeprefix('sim:')).name}#{digest}"
    provenance = Provenance(gpu=device.name, uuid=device.uuid, driver=device.driver, basis=basis, **versions)
    return Record(experiment=experiment, device=spec, simulated=device.simulated, provenance=provenance, **fields)


def measured_profile(session: Session, fields: Mapping[str, Any]) -> Profile:
    """Return a profile of what a session's workers found, and nothing that they did not."""
    device = session.device
    startup = session.startup
    assert startup
    return Profile(
        name=device.name,
        origin=device.origin,
        uuid=device.uuid,
        driver=device.driver,
        total_bytes=startup.total_bytes,
        free_bytes=startup.free_bytes,
        **fields,
    )


def save_own_result(
    out: str | Path,
    session: Session,
    seconds: float,
    name: str | None,
    findings: object,
    tables: object,
    summary: str | Iterable[str],
    figures: object,
    parameters: object,
) -> Path:
    frames = _by_name("tables", tables, _frame, as_word)
    pictures = _by_name("figures", figures, _figure, as_word)
    record = new_record(
        as_word(name or Path(_running_file()).stem) or UNNAMED,
        session.device,
        session.versions,
        status="ok",
        parameters=_by_name("parameters", parameters, as_json),
        findings=_by_name("findings", findings, as_json),
        summary=[summary] if isinstance(summary, str) else list(map(str, summary)),
        tables={name: len(frame) for name, frame in frames.items()},
        plots={name: alt_text(figure) or name for name, figure in pictures.items()},
        seconds=round(seconds, 3),
    )
    files = {f"{name}.csv": _csv(frame, record.origin) for name, frame in frames.items()}
    source = f"{record.origin.capitalize()}: {session.device.name}"
    files |= {f"{name}.png": _png(figure, source) for name, figure in pictures.items()}
    return Bundle(record, files).save(writable_folder(out))


def _running_file() -> str:
    """Return the path of the notebook or script that is running, or nothing where it cannot be told."""
    shell = vars(sys.modules["__main__"])
    if "get_ipython" not in shell:
        return shell.get("__file__", "")
    with suppress(psutil.Error):  # papermill and nbconvert tell their kernels nothing
        launcher = psutil.Process(os.getppid()).cmdline()
        for word in launcher:
            if word.endswith(".ipynb") and re.search("papermill|nbconvert", str(launcher)):
                return word
    return shell.get("__vsc_ipynb_file__") or _notebook_in_jupyter() or shell.get("__session__", "")


def _notebook_in_jupyter() -> str:
    """Ask the server that started this kernel, as `__session__` keeps the name from before a rename."""
    from urllib.request import ProxyHandler, Request, build_opener

    from ipykernel import get_connection_file

    with suppress(OSError, ValueError, KeyError, RuntimeError):
        connection = Path(get_connection_file())
        server = json.loads(connection.with_name(f"jpserver-{os.environ['JPY_PARENT_PID']}.json").read_bytes())
        request = Request(server["url"] + "api/sessions", headers={"Authorization": f"token {server['token']}"})
        for session in json.load(build_opener(ProxyHandler({})).open(request, timeout=2)):
            if session["kernel"]["id"] in connection.name:
                return session["path"]
    return ""


def _by_name(what: str, values: object, convert: Callable[[Any], Any], as_name: Any = str) -> dict[str, Any]:
    """Convert each of the user's values to what is stored, and say which one cannot be."""
    if not isinstance(values, Mapping | None):
        raise InputError(f'{what} go by name, as in {what}={{"name": ...}}, not as a {type(values).__name__}')
    found: dict[str, Any] = {}
    for given, value in (values or {}).items():
        name = as_name(given)
        if not name or name in found:
            raise InputError(f"{what}: {given!r} needs a name of its own in letters or digits")
        try:
            found[name] = convert(value)
        except (ValueError, TypeError) as error:
            raise InputError(f"{what}: {given} cannot be stored: {error}") from None
    return found


def as_json(value: Any) -> Any:
    """Return a value as JSON holds it."""
    import pandas

    if hasattr(value, "items"):  # a dictionary or a Series
        return {str(key): as_json(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # a NumPy number or array
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return list(map(as_json, value))
    if value is pandas.NA or (isinstance(value, float) and not isfinite(value)):
        return None
    if isinstance(value, int | float | str | None):
        return value
    raise InputError(f"give numbers, text, lists or dictionaries, not a {type(value).__name__}")


def _frame(table: Any) -> Any:
    """Return a DataFrame whose index has become columns, unless it only numbered the rows."""
    from pandas import DataFrame, RangeIndex

    frame = DataFrame(table)
    numbers_rows = frame.index.names == [None] and frame.index.equals(RangeIndex(len(frame)))
    frame = frame.reset_index(drop=numbers_rows)
    frame.columns = list(map(_column_name, frame))
    if frame.columns.has_duplicates:
        raise InputError("two columns have the same name")
    return frame


def _column_name(column: object) -> str:
    """A pivot or an aggregation names a column by a tuple."""
    parts = column if isinstance(column, tuple) else [column]
    return " ".join(" ".join(map(str, parts)).split())


def _csv(frame: Any, origin: str) -> bytes:
    if "origin" not in frame:  # a table made from a result's has it already
        frame = frame.assign(origin=origin)
    cells = frame.astype(object).where(frame.notna(), None)
    return csv_bytes(frame.columns, cells.values)


def _figure(drawn: Any) -> Any:
    figure = getattr(drawn, "figure", drawn)
    if not hasattr(figure, "savefig"):
        raise InputError(f"it is a {type(drawn).__name__}, not a matplotlib figure or axes")
    return figure


def _png(figure: Any, source: str) -> bytes:
    """Draw a figure with its source beneath, so that a simulated plot is never taken for a measured one."""
    picture = BytesIO()
    stamp = figure.text(0.99, -0.02, source, ha="right", va="top", fontsize=8, color="#666666", parse_math=False)
    try:
        figure.savefig(picture, format="png", dpi=DPI, bbox_inches="tight")
    finally:
        stamp.remove()
    return picture.getvalue()
