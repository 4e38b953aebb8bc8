"""A notebook's parameters cell, read without running it.

`papermill.inspect_notebook` would not do: it leaves out any line with a second `=`, such as `settings = "a=b"`.
"""

from __future__ import annotations

import ast
import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from configparser import ConfigParser
from contextlib import suppress
from typing import Any

from pydantic import FiniteFloat, TypeAdapter

from ..device.saving import as_json
from ..model.schema import as_list, known_name
from ..model.sizes import POINT_OR_THOUSANDS, parse_count, parse_size

NESTED = re.compile(r"\{|\[.*[\[({]", re.DOTALL)  # a mapping, or a list of more than plain values
TRUE_OR_FALSE = {"true": True, "false": False}
TRUTHS = ConfigParser.BOOLEAN_STATES  # also yes and no, on and off, 1 and 0
_fraction = TypeAdapter(FiniteFloat).validate_python


class Computed(str):
    """The source of a default that is no plain value, such as `4 * 1024`."""


def cell_defaults(source: str) -> dict[str, Any]:
    """Find the names that the cell assigns, with their values."""
    return {name: value for statement in _parsed(source).body for name, value in _assigned(statement).items()}


def cell_with(source: str, values: Mapping[str, Any]) -> str:
    """Set each value that the cell itself uses right after its default, so that `total = size * 4` follows `size`."""
    cell = _parsed(source)
    mentions = Counter(node.id for node in ast.walk(cell) if isinstance(node, ast.Name))
    lines = source.encode().splitlines(keepends=True)  # ast counts columns in bytes
    for statement in reversed(cell.body):
        for name in _assigned(statement):
            if name in values and mentions[name] > 1:
                row = statement.end_lineno - 1
                end = statement.end_col_offset
                lines[row] = lines[row][:end] + f"; {name} = {values[name]!r}".encode() + lines[row][end:]
    return b"".join(lines).decode()


def _parsed(source: str) -> Any:
    return ast.parse(re.sub(r"(?m)^[%!].*", "", source))  # without IPython's own lines


def _assigned(statement: ast.stmt) -> dict[str, Any]:
    match statement:
        case ast.Assign(targets, value):
            pairs = [(target, value) for target in targets]
        case ast.AnnAssign(target, _, ast.expr() as value):
            pairs = [(target, value)]
        case _:
            return {}
    for left, right in pairs:  # which grows by the parts of each `a, b = 1, 2`
        if isinstance(left, ast.Tuple) and isinstance(right, ast.Tuple):
            pairs += zip(left.elts, right.elts, strict=False)
    return {left.id: _default(right) for left, right in pairs if isinstance(left, ast.Name)}


def _default(node: ast.expr) -> Any:
    """Give a value in the form that a stored result gives it back: a tuple becomes a list."""
    try:
        return as_json(ast.literal_eval(node))
    except (ValueError, TypeError):
        return Computed(ast.unparse(node))


def like(default: Any, value: Any) -> Any:
    """Give a value, as it was typed on the command line or in a sweep file, the type of its default."""
    if isinstance(value, str) and type(default) is not str:
        value = _from_text(default, value.strip())
    if isinstance(value, Mapping):
        defaults = default if isinstance(default, dict) else {}
        return {key: like(defaults.get(key), item) for key, item in value.items()}
    if value is None:
        return None
    if isinstance(default, list) or isinstance(value, list | tuple):
        has_one_type = isinstance(default, list) and len(set(map(type, default))) == 1
        return [like(default[0] if has_one_type else None, item) for item in as_list(value)]
    return value if type(value) is float else as_json(value)  # which would make None of infinity


def _from_text(default: Any, text: str) -> Any:
    if text == "None" or NESTED.match(text):
        return _first_reading(text, ast.literal_eval, json.loads)
    if isinstance(default, list) or re.fullmatch(r"\[.*\]", text):
        return as_list(text)
    if isinstance(default, bool):
        return TRUTHS[known_name("value", text, TRUTHS)]
    if isinstance(default, float):
        return _first_reading(text, _fraction, parse_count, parse_size)
    if not isinstance(default, int):  # it shows no type
        return _first_reading(
            text, parse_count, _fraction, parse_size, lambda text: TRUE_OR_FALSE.get(text.lower(), text)
        )
    if POINT_OR_THOUSANDS.fullmatch(text.removeprefix("-")):
        return parse_count(text)  # which says why 1.000 is ambiguous
    return _first_reading(text, parse_count, _fraction, parse_size)  # people write `rate = 1` for what may be 0.5


def _first_reading(text: str, *readers: Callable[[str], Any]) -> Any:
    """Read the text with the first reader that takes it. If none does, the last one says why."""
    for read in readers[:-1]:
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    return readers[-1](text)
