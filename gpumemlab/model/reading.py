"""The one place where users' files are opened and decoded."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from .errors import InputError
from .sizes import MiB, format_size

CHUNK_BYTES = 16 * MiB


@contextmanager
def open_bytes(path: Path, limit: int) -> Iterator[BinaryIO]:
    """A file's content, unpacked if it is compressed. Only its size on disk is held to `limit`."""
    from xopen import xopen

    try:
        _check_size(path, path.stat().st_size, limit)
        with path.open("rb") as stored, xopen(stored, "rb", threads=0) as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def read_bytes(path: Path, limit: int) -> bytes:
    """A file's content, refused as soon as it is over `limit`."""
    chunks, size = [], 0
    with open_bytes(path, limit) as file:
        while chunk := file.read(min(CHUNK_BYTES, limit + 1)):
            size += len(chunk)
            _check_size(path, size, limit)
            chunks.append(chunk)
    return b"".join(chunks)


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit))


def decode(content: bytes) -> str:
    """Follows a byte-order mark; without one it is UTF-8, or else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    if not content:
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} is over the limit of {format_size(limit)}")


def read_yaml(path: Path) -> Any:
    from . import yaml_files

    return yaml_files.read_yaml(path)
