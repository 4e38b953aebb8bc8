"""What `explain` is given, as either text or something to replay."""

from __future__ import annotations

import io
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ...model.errors import InputError
from ...model.reading import CHUNK_BYTES, read_text
from ...model.sizes import MiB, format_size

MAX_LOG_BYTES = 512 * MiB
_FILE_NAME = re.compile(r"\S{1,255}\.(?:log|txt|out|err|json|csv|pickle|pkl|gz)")


@contextmanager
def opened(source: Any) -> Iterator[Any]:
    """The text of a message or log; else the source itself, or a file that holds it."""
    if isinstance(source, BaseException):
        yield "".join(traceback.format_exception(source))
    elif isinstance(source, str) and not _names_a_file(source):
        _check_size(len(source))
        yield source
    elif isinstance(source, str | os.PathLike):
        with _from_path(Path(os.path.expanduser(source))) as content:
            yield content
    elif isinstance(source, bytes) or hasattr(source, "read"):
        with _from_stream(io.BytesIO(source) if isinstance(source, bytes) else source) as content:
            yield content
    else:
        yield source


def _names_a_file(text: str) -> bool:
    """A mistyped name must not pass for a log with no error in it."""
    return text.isprintable() and bool(_FILE_NAME.fullmatch(text) or os.path.isfile(os.path.expanduser(text)))


@contextmanager
def _from_path(path: Path) -> Iterator[str | Path]:
    if path.is_fifo():
        with path.open("rb") as pipe, _from_stream(pipe) as content:
            yield content
    else:
        yield _log_or_trace(path)


@contextmanager
def _from_stream(stream: Any) -> Iterator[str | Path]:
    """A stream can be read only once, and must be looked at before a reader is chosen."""
    from tempfile import TemporaryDirectory

    with TemporaryDirectory(prefix="gpumemlab-") as folder:
        path = Path(folder, "input")
        with path.open("wb") as copy:
            while chunk := stream.read(CHUNK_BYTES):
                copy.write(chunk.encode() if isinstance(chunk, str) else chunk)
                _check_size(copy.tell())
        yield _log_or_trace(path)


def _log_or_trace(path: Path) -> str | Path:
    from ..analyse.readers.traces import is_trace

    return path if is_trace(path) else read_text(path, MAX_LOG_BYTES)


def _check_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise InputError(f"the log is over the limit of {format_size(MAX_LOG_BYTES)}: pass its last part")
