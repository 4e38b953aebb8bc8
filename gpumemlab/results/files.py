"""Writes that happen whole or not at all."""

from __future__ import annotations

import csv
import hashlib
import io
import os
import secrets
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

from ..model.errors import InputError

PARTIAL = ".partial-"


def home_folder() -> Path:
    """Find the folder for stored profiles and the built tracer."""
    return Path(os.environ.get("GPUMEMLAB_HOME") or Path.home() / ".gpumemlab")


def writable_folder(path: str | Path) -> Path:
    """Make the folder and prove that it takes a file, before any work is done for it."""
    folder = Path(path).expanduser().absolute()
    probe = folder / new_name(PARTIAL)
    try:
        write_file(probe, ".")
    except (OSError, ValueError) as error:
        problem = "it is a file" if os.path.isfile(folder) else getattr(error, "strerror", error)
        raise InputError(f"cannot write to the folder {path}: {problem}") from None
    probe.unlink()
    return folder


def require_output(path: Path, source: Path) -> None:
    """Prove that a file made from `source` can be written, and would not replace it."""
    if path.is_dir():
        raise InputError(f"cannot write to {path}: it is a folder")
    if path.exists() and source.exists() and path.samefile(source):
        raise InputError(f"cannot write to {path}: it is the trace itself")
    writable_folder(path.parent)


def short_digest(value: object, length: int = 10) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:length]


def new_name(stem: str) -> str:
    """Make a name that sorts by time and never repeats."""
    return f"{stem}-{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


@contextmanager
def _staged(path: Path) -> Iterator[Path]:
    """Give a hidden name to build under. What is built there becomes `path` at the end, or is removed."""
    partial = path.with_name(PARTIAL + secrets.token_hex(6))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        with suppress(OSError):
            partial.unlink()


def write_file(path: Path, content: bytes | str) -> None:
    with _staged(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_folder(path: Path, files: Mapping[str, bytes]) -> Path:
    """Write a new folder. One that holds something is never replaced."""
    with _staged(path) as partial:
        partial.mkdir()
        for name, content in files.items():
            (partial / Path(name).name).write_bytes(content)
    return path


def csv_bytes(header: Iterable[str], rows: Iterable[Iterable[object]]) -> bytes:
    """Write a line for each row. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(inert, row) for row in chain([header], rows))
    return text.getvalue().encode()


def table_csv(rows: Sequence[Mapping[str, object]], **constants: object) -> bytes:
    """Write each value under its key's column, and `constants` in every row."""
    columns = list(dict.fromkeys(column for row in rows for column in row if column not in constants))
    return csv_bytes([*columns, *constants], ([*map(row.get, columns), *constants.values()] for row in rows))


def inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    cell = " ".join(cell.split())
    return "'" + cell if cell.startswith(("=", "+", "-", "@")) else cell
