"""`explain`: from what the user gave to the answer for a message, or the answer for a recording."""

from __future__ import annotations

import io
import json
import os
import re
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..model.errors import InputError
from ..model.reading import CHUNK_BYTES, read_text
from ..model.sizes import MiB, format_size
from ..plots.answer import Answer
from .analyse.readers.traces import is_trace
from .errors.answer import explain_text

MAX_LOG_BYTES = 512 * MiB
FILE_NAME = re.compile(r"\S{1,255}\.(?:log|txt|out|err|json|csv|pickle|pkl|gz|zip)")
# Files that people take for a recording, by how they begin.
OTHER_FILES = {
    r"PK\x03\x04": "a zip archive (as torch.save writes, too)",
    r"NVIDIA Tegra Profiler|NVR\x00": "an Nsight report",
    r"SQLite format 3": "an SQLite database (as Nsight Systems exports)",
    r'\s*\{.{0,1000000}?"traceEvents"': "a profiler's trace",
}
WANTED = "give an error's text, a log, a PyTorch memory snapshot, or what `gpumemlab trace` recorded"


def explain(
    error: object,
    *,
    settings: str | None = None,
    gpu_memory: int | str | None = None,
    capacity: int | str | None = None,
    gpu: int | None = None,
    device: str | None = None,
    html: str | Path | None = None,
) -> Answer:
    """Name the cause of an out-of-memory error, or say what a recorded program's memory is made of.

    `error` is a message, an exception, a file or binary stream (a log, a PyTorch snapshot or a trace), several
    recorded files or their folder, or a recording. The keywords are for recordings; `gpumemlab.cost` describes them.
    `html` is a file to which the answer is written as one page.
    """
    options = {
        "settings": settings,
        "gpu_memory": gpu_memory,
        "capacity": capacity,
        "gpu": gpu,
        "device": device,
        "html": html,
    }
    if isinstance(error, BaseException):
        error = "".join(traceback.format_exception(error))
    match error:
        case str() if not _names_a_file(error):
            _check_size(len(error))
            _require_none(options)
            return explain_text(error)
        case str() | os.PathLike():
            path = Path(os.path.expanduser(error))
            if path.is_fifo():
                with path.open("rb") as pipe:
                    return _explain_stream(pipe, options)
            return _explain_file(path, path.name, options)
        case bytes():
            return _explain_stream(io.BytesIO(error), options)
    if hasattr(error, "read"):
        return _explain_stream(error, options)
    return _explain_recording(error, **options)


def _explain_recording(recording: object, html: Any, **options: Any) -> Answer:
    from .analyse.answer import cost  # with pandas, which a message does not need

    if html and Path(html).suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a recording
        raise InputError(f"cannot write a page to {html}: end its name in .html")
    answer = cost(recording, **options)
    if html:
        answer.save_page(html)
    return answer


def _names_a_file(text: str) -> bool:
    """A mistyped name must not pass for a log with no error in it."""
    return text.isprintable() and bool(FILE_NAME.fullmatch(text) or os.path.exists(os.path.expanduser(text)))


def _explain_stream(stream: Any, options: dict[str, Any]) -> Answer:
    """A stream can be read only once, and must be looked at before a reader is chosen."""
    with TemporaryDirectory(prefix="gpumemlab-") as folder:
        path = Path(folder, "input")
        with path.open("wb") as copy:
            while chunk := stream.read(CHUNK_BYTES):
                copy.write(chunk.encode() if isinstance(chunk, str) else chunk)
                _check_size(copy.tell())
        return _explain_file(path, "", options)


def _explain_file(path: Path, name: str, options: dict[str, Any]) -> Answer:
    if path.is_dir() or is_trace(path):
        return _explain_recording(path, **options)
    text = read_text(path, MAX_LOG_BYTES)
    answer = explain_text(text, name)
    if kind := _other_kind(text, holds_an_error=answer.found or bool(answer.steps)):
        raise InputError(f"{name or 'the input'} is {kind}: {WANTED}")
    _require_none(options)
    return answer


def _other_kind(text: str, holds_an_error: bool) -> str:
    """What a file is, if it is no log. A log can be JSON too, and a crash can leave zero bytes in one."""
    for start, kind in OTHER_FILES.items():
        if re.match(start, text, re.DOTALL):
            return kind
    if holds_an_error:
        return ""
    if "\0" in text:
        return "binary data"
    try:
        return "JSON with no error in it" if isinstance(json.loads(text), dict | list) else ""
    except (ValueError, RecursionError):
        return ""


def _require_none(options: dict[str, Any]) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{' and '.join(given)} can be given only with a snapshot or trace, and this is text")


def _check_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise InputError(f"the log is over the limit of {format_size(MAX_LOG_BYTES)}: pass its last part")
