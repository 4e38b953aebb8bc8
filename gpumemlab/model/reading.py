"""The one place where users' files are opened and decoded: as bytes, text, YAML or a table's header."""

from __future__ import annotations

import csv
import gc
import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import yaml
from yaml.composer import Composer

from .errors import InputError
from .sizes import MiB, format_size, split_list

CHUNK_BYTES = MiB
MAX_YAML_BYTES = 32 * MiB
MAX_YAML_ITEMS = 1_000_000
HEADER_LINES = 100
LONGEST_HEADER = 10_000
SEPARATORS = ",;\t| "


@contextmanager
def open_bytes(path: Path, limit: int) -> Iterator[BinaryIO]:
    """A file's content, unpacked if it is compressed. Only its size on disk is checked against `limit`."""
    from xopen import xopen

    try:
        _check_size(path, path.stat().st_size, limit)
        with path.open("rb") as stored, xopen(stored, "rb", threads=0) as file:
            yield file
    except InputError:
        raise
    except Exception as error:  # each compression library has errors of its own
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', None) or error!s}") from None


def unpacked_size(path: Path, limit: int) -> int:
    """Stops at a file that unpacks to more than `limit`, without holding any of it in memory.

    A pipe can be read only once, so it is taken to be as large as the limit.
    """
    return sum(map(len, _chunks(path, limit))) if path.is_file() else limit


def read_bytes(path: Path, limit: int) -> bytes:
    unpacked_size(path, limit)  # before any of it is kept
    return b"".join(_chunks(path, limit))


def read_text(path: Path, limit: int) -> str:
    return decode(read_bytes(path, limit))


def decode(content: bytes) -> str:
    """Follows a byte-order mark; without one it is UTF-8, or else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    if not content:
        return ""
    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"]).unicode_markup or ""


@contextmanager
def paused_collector() -> Iterator[None]:
    """Searching millions of new objects for cycles would take most of the time of reading them."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _chunks(path: Path, limit: int) -> Iterator[bytes]:
    size = 0
    with open_bytes(path, limit) as file:
        while chunk := file.read(CHUNK_BYTES):
            size += len(chunk)
            _check_size(path, size, limit)
            yield chunk


def _check_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise InputError(f"{path} is over the limit of {format_size(limit)}")


# Tables


def find_header(text: str, is_header: Callable[[list[str]], bool]) -> tuple[int, str, list[str]] | None:
    """The header's line number, separator and names in lower case. Titles and empty rows may stand above it."""
    lines = io.StringIO(text[: HEADER_LINES * LONGEST_HEADER], newline=None)
    for number, line in enumerate(islice(lines, HEADER_LINES), 1):
        for separator in SEPARATORS:
            cells = next(csv.reader([line[:LONGEST_HEADER]], delimiter=separator, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if is_header(names):
                return number, separator, names
    return None


# YAML

# Inside [] and {}, YAML would read 4,096 as two things. So it never sees a comma that stands between two digits.
_COMMA_IN_NUMBER = re.compile(r",(?<=\d,)(?=\d)")
_HIDDEN_COMMA = "\ue02c"
_LIST_ITEM = re.compile(r"^ *- ", re.MULTILINE)
_HINTS = {"\t": "indent with spaces, not tabs", "\xa0": "it has no-break spaces", "```": "remove the ``` lines"}


class _Loader(Composer, yaml.CSafeLoader):
    """Every value is text, so that `010` and `1:30` keep their meaning. The schemas read the numbers.

    It has PyYAML's composer, as libyaml's own crashes the process on deep nesting.
    """

    yaml_implicit_resolvers = {
        None: [  # whatever the first character
            ("tag:yaml.org,2002:null", re.compile("(~|null|Null|NULL|)$")),
            ("tag:yaml.org,2002:merge", re.compile("<<$")),
        ]
    }

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)

    def text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node)).replace(_HIDDEN_COMMA, ",")

    def items(self, node: yaml.SequenceNode) -> list[Any]:
        items = [self.construct_object(item) for item in node.value if not _is_blank(item)]  # a bare dash is no item
        if not node.flow_style or not any(_HIDDEN_COMMA in item.value and not item.style for item in node.value):
            return items
        try:
            return split_list(", ".join(map(str, items)))  # which decides whether 1,024 is one item or two
        except InputError as error:
            raise _error_at(node, error) from None

    def keys_and_values(self, node: yaml.MappingNode) -> dict[str, Any]:
        pairs = list(node.value)
        seen = set()
        mapping = self.construct_mapping(node)  # which adds the pairs that `<<` brings in
        for key, value in pairs:
            if key.value in seen:
                raise _error_at(key, f"{key.value!r} is given twice")
            if node.flow_style and _is_blank(value):  # {count:3}, or the 1 MiB of {size: 1 KiB, 1 MiB}
                raise _error_at(key, f"{key.value!r} has no value: write key: value, with a space, and a list in [ ]")
            seen.add(key.value)
        return {str(key): value for key, value in mapping.items() if value is not None}

    yaml_constructors = {
        "tag:yaml.org,2002:null": lambda self, node: None,
        "tag:yaml.org,2002:str": text,
        "tag:yaml.org,2002:seq": items,
        "tag:yaml.org,2002:map": keys_and_values,
        None: yaml.SafeLoader.construct_undefined,
    }


def _is_blank(node: yaml.ScalarNode) -> bool:
    return node.value == "" and not node.style


def _error_at(node: yaml.Node, problem: object) -> yaml.YAMLError:
    return yaml.YAMLError(f"line {node.start_mark.line + 1}: {problem}")


def read_yaml(path: Path) -> Any:
    """The file's one document, as text, lists and mappings. Keys without a value are left out."""
    text = read_text(path, MAX_YAML_BYTES)
    if max(len(_LIST_ITEM.findall(text)), text.count("{")) > MAX_YAML_ITEMS:  # parsing these would take a minute
        raise InputError(f"{path} is over the limit of {MAX_YAML_ITEMS:,} listed items")
    try:
        with paused_collector():
            documents = list(filter(None, yaml.load_all(_COMMA_IN_NUMBER.sub(_HIDDEN_COMMA, text), _Loader)))
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        hints = "".join(f" ({hint})" for mark, hint in _HINTS.items() if mark in text)
        raise InputError(f"{path} is not valid YAML{hints}: {detail}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None
    if len(documents) != 1:
        raise InputError(f"{path} holds {len(documents)} documents, not one" if documents else f"{path} is empty")
    return documents[0]
