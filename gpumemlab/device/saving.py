"""A measurement as a record that can be stored: an experiment's, or the user's own from `gpu.save`."""

from __future__ import annotations

import io
import json
import math
import os
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import psutil

from ..model.errors import InputError
from ..model.profile import Profile
from ..results.files import csv_bytes, writable_folder
from ..results.results import Bundle, Provenance, Record, as_word
from .devices import SIMULATED, DeviceInfo
from .workers import Session

UNNAMED = "experiment"
DPI = 110


def new_record(experiment: str, device: DeviceInfo, versions: Mapping[str, str], **fields: Any) -> Record:
    """`fields` are the record's others: at least its status."""
    spec, basis = device.spec, None
    if device.profile:
        basis = device.profile.source or f"a {device.profile.origin} profile"
        if spec not in SIMULATED:  # results get published, so a profile is known by its content and not by its folder
            digest = sha256(device.profile.to_json().encode()).hexdigest()[:6]
            spec = f"sim:{Path(spec.removeprefix('sim:')).name}#{digest}"
    provenance = Provenance(gpu=device.name, uuid=device.uuid, driver=device.driver, basis=basis, **versions)
    return Record(experiment=experiment, device=spec, simulated=device.simulated, provenance=provenance, **fields)


def measured_profile(session: Session, fields: Mapping[str, Any]) -> Profile:
    """Return a profile of what a session's workers found, and nothing that they did not."""
    device, startup = session.device, session.startup
    assert startup
    return Profile(
        name=device.name,
        origin="simulated" if device.simulated else "measured",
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
    frames = {name: _frame(name, table) for name, table in _by_file_name("tables", tables).items()}
    pictures = {name: _figure(name, drawn) for name, drawn in _by_file_name("figures", figures).items()}
    record = new_record(
        as_word(name or _program_name()) or UNNAMED,
        session.device,
        session.versions,
        status="ok",
        parameters=_plain("parameters", _named("parameters", parameters)),
        findings=_plain("findings", _named("findings", findings)),
        summary=[summary] if isinstance(summary, str) else list(map(str, summary)),
        tables={name: len(frame) for name, frame in frames.items()},
        plots={name: _titles(figure) or name for name, figure in pictures.items()},
        seconds=round(seconds, 3),
    )
    files = {f"{name}.csv": _csv(frame, record.origin) for name, frame in frames.items()}
    source = f"{record.origin.capitalize()}: {session.device.name}"
    files |= {f"{name}.png": _png(figure, source) for name, figure in pictures.items()}
    return Bundle(record, files).save(writable_folder(out))


def _program_name() -> str:
    """Return the name of the notebook or script that is running."""
    shell = vars(sys.modules["__main__"])
    if "get_ipython" not in shell:
        return Path(shell.get("__file__", "")).stem
    with suppress(psutil.Error):  # papermill and nbconvert tell their kernels nothing
        launcher = psutil.Process(os.getppid()).cmdline()
        notebooks = [word for word in launcher if word.endswith(".ipynb")]
        if notebooks and re.search("papermill|nbconvert", " ".join(launcher)):
            return Path(notebooks[0]).stem
    return Path(shell.get("__vsc_ipynb_file__") or _notebook_in_jupyter() or shell.get("__session__", "")).stem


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


def _named(what: str, values: object) -> Mapping[Any, Any]:
    if not isinstance(values, Mapping | None):
        raise InputError(f'{what} go by name, as in {what}={{"name": ...}}, not as a {type(values).__name__}')
    return values or {}


def _by_file_name(what: str, values: object) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for given, value in _named(what, values).items():
        name = as_word(given)
        if not name or name in found:
            raise InputError(f"{what}: {given!r} needs a name of its own in letters or digits, as it names a file")
        found[name] = value
    return found


def _plain(place: str, value: Any) -> Any:
    """Return a value as JSON holds it."""
    import pandas

    if hasattr(value, "items"):  # a dictionary or a Series
        return {str(key): _plain(f"{place}: {key}", item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # a NumPy number or array
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [_plain(place, item) for item in value]
    if value is pandas.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    if isinstance(value, int | float | str | None):
        return value
    raise InputError(f"{place}: a {type(value).__name__} cannot be stored; give numbers, text, lists or dictionaries")


def _frame(name: str, table: Any) -> Any:
    """Return a DataFrame whose index has become columns, unless it only numbered the rows."""
    import pandas

    try:
        frame = pandas.DataFrame(table)
        numbers_rows = frame.index.names == [None] and list(frame.index) == list(range(len(frame)))
        frame = frame.reset_index(drop=numbers_rows)
    except (ValueError, TypeError) as error:
        raise InputError(f"tables: {name} is not a table ({error})") from None
    frame.columns = [_column_name(column) for column in frame.columns]
    if frame.columns.has_duplicates:
        raise InputError(f"tables: two columns of {name} have the same name")
    return frame


def _column_name(column: object) -> str:
    """A pivot or an aggregation names a column by a tuple."""
    parts = column if isinstance(column, tuple) else [column]
    return " ".join(" ".join(map(str, parts)).split())


def _csv(frame: Any, origin: str) -> bytes:
    if "origin" not in frame:  # a table made from a result's has it already
        frame = frame.assign(origin=origin)
    cells = frame.astype(object).where(frame.notna(), None)
    return csv_bytes(frame.columns, cells.itertuples(index=False, name=None))


def _figure(name: str, drawn: Any) -> Any:
    figure = getattr(drawn, "figure", drawn)
    if not hasattr(figure, "savefig"):
        raise InputError(f"figures: {name} is a {type(drawn).__name__}, not a matplotlib figure or axes")
    return figure


def _titles(figure: Any) -> str:
    titles = [figure.get_suptitle(), *(ax.get_title(side) for ax in figure.axes for side in ("left", "center"))]
    return " ".join(" ".join(titles).split())


def _png(figure: Any, source: str) -> bytes:
    """Draw a figure with its source beneath, so that a simulated plot is never taken for a measured one."""
    picture = io.BytesIO()
    stamp = figure.text(0.99, -0.02, source, ha="right", va="top", fontsize=8, color="#666666", parse_math=False)
    try:
        figure.savefig(picture, format="png", dpi=DPI, bbox_inches="tight")
    finally:
        stamp.remove()
    return picture.getvalue()
