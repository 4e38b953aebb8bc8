"""What of a result is published. Reasons and notebooks are kept free of paths and machines where they are made."""

from __future__ import annotations

import re
from pathlib import PureWindowsPath
from typing import Any

from ...model.reading import read_bytes
from ...results.keys import short_digest
from ...results.results import MAX_FILE_BYTES, RECORD, Bundle, Record

NOTEBOOK = "notebook.html"
WITHHELD = "not published, as it names a path or a machine"
_PATH = r"(?:~?/|[A-Za-z]:[\\/]|\\\\)\S"  # the start of /a, ~/a, C:\a or \\host
_PATH_OR_MACHINE = re.compile(
    rf"(?<![\w…<)/]){_PATH}"  # but not and/or, </tag>, or what was cut to …/name
    r"|\w://"
    r"|the worker \S+ was lost"
)
_PROCESS_IDS = re.compile(r" \(process id [\d, ]+\)")  # a neighbour's, in format 1


def has_public_notebook(record: Record) -> bool:
    """In format 1, every executed notebook names a local folder."""
    return record.format_version > 1


def public_copy(bundle: Bundle) -> Bundle:
    """With all its files, of which the record comes last: a copy that was cut short is then no result."""
    record = bundle.record
    files = dict(bundle.files)
    if has_public_notebook(record) and bundle.folder and (bundle.folder / NOTEBOOK).is_file():
        files[NOTEBOOK] = read_bytes(bundle.folder / NOTEBOOK, MAX_FILE_BYTES)
    changes = {
        "parameters": _without_folders(record.parameters),
        "findings": _without_folders(record.findings),
        "reason": _public_reason(record.reason),
        "skipped": {step: _public_reason(reason) for step, reason in record.skipped.items()},
    }
    record = record.model_copy(update=changes)
    return Bundle(record, files | {RECORD: record.to_json()})


def _public_reason(reason: str) -> str:
    """Whole or not at all. Format 1 named paths and workers, and any library's error still may."""
    if not _PATH_OR_MACHINE.search(reason):
        return _PROCESS_IDS.sub("", reason)
    error = re.match(r"\w+Error\b", reason)
    return f"{error[0]}; the rest is {WITHHELD}" if error else f"the reason is {WITHHELD}"


def _without_folders(value: Any) -> Any:
    """A value that is a whole absolute path keeps its file's name, and a digest to tell namesakes apart."""
    if isinstance(value, dict):
        return {name: item if name == "label" else _without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    if not isinstance(value, str) or not re.match(_PATH, value):
        return value
    path = PureWindowsPath(value)  # which takes either slash
    name = "a home folder" if path.parent.name.lower() in ("home", "users") else path.name
    return f"{name} #{short_digest(value, 4)}"
