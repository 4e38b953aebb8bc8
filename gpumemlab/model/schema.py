"""Validation that parameters, plans, sweeps and profiles share."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import Enum
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator
from pydantic.fields import FieldInfo

from .errors import InputError, unknown
from .sizes import parse_count, parse_size, split_list


def as_list(value: Any) -> list[Any]:
    """A list from `a,b`, `[a, b]` (papermill passes that as text) or a single value."""
    if isinstance(value, str):
        return split_list(value)
    if isinstance(value, Iterable) and not isinstance(value, Mapping):
        return list(value)
    return [value]


class Kind(Enum):
    """Marks a number's type, so that a form can show it as people type it."""

    SIZE = "size"


def kind_of(field: FieldInfo) -> Kind | None:
    """The kind of a field's value, or of its items."""
    parts = [field.annotation, *field.metadata]
    while parts:
        part = parts.pop()
        if isinstance(part, Kind):
            return part
        parts += get_args(part)
    return None


def plain_name(name: object) -> str:
    """A key in any letter case, with hyphens or spaces, as its field's name."""
    return str(name).strip().lower().replace("-", "_").replace(" ", "_")


def dashed(name: object) -> str:
    """`CuPy_Pool` is `cupy-pool`."""
    return plain_name(name).replace("_", "-")


def known_name(kind: str, name: object, known: Collection[str]) -> str:
    clean = dashed(name)
    if clean not in known:
        raise unknown(kind, name, known)
    return clean


def _positive(size: int) -> int:
    if not size:
        raise InputError("the size must be at least 1 byte")
    return size


Size = Annotated[int, BeforeValidator(parse_size), Kind.SIZE]
Count = Annotated[int, BeforeValidator(parse_count)]
PositiveSize = Annotated[Size, AfterValidator(_positive)]
Listed = BeforeValidator(as_list)


class Schema(BaseModel):
    """A model that takes keys in any letter case and names the nearest key to a misspelt one."""

    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping) or data.keys() <= cls.__pydantic_fields__.keys():
            return data
        clean = {plain_name(key): value for key, value in data.items()}
        if len(clean) < len(data):
            raise InputError("a key is given twice")
        for key in clean:
            if key not in cls.model_fields:
                raise unknown("name", key, cls.model_fields)
        return clean

    @classmethod
    def parse(cls, data: Any, source: str = "") -> Self:
        """Validate, turning pydantic's report into one line in our own words."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            parts = [source, *_place(data, first["loc"]), _problem(first)]
            raise InputError(": ".join(filter(None, parts))) from None


# Our words for each of pydantic's types of error, found by how the type's name starts.
_EXPECTED = {
    ("model", "dict", "mapping"): "keys and values",
    ("list", "tuple", "set", "frozen_set"): "a list",
    ("string",): "text",
    ("int",): "a whole number",
    ("float", "finite"): "a number",
    ("bool",): "true or false",
    ("literal", "enum"): "{expected}",
    ("greater_than_equal",): "at least {ge}",
    ("greater_than",): "more than {gt}",
    ("less_than_equal",): "at most {le}",
    ("less_than",): "less than {lt}",
}
_PROBLEMS = {
    "value_error": "{error}",
    "missing": "this is needed, and was not given",
    "too_short": "give at least {min_length}",
    "too_long": "give at most {max_length}, not {actual_length}",
    "string_too_short": "this cannot be empty",
}


def _problem(error: Mapping[str, Any]) -> str:
    kind, given = error["type"], reprlib.repr(error["input"])
    details = {name: f"{value:,}" if type(value) is int else value for name, value in error.get("ctx", {}).items()}
    if kind in _PROBLEMS:
        return _PROBLEMS[kind].format_map(details)
    expected = next((words for starts, words in _EXPECTED.items() if kind.startswith(starts)), "another value")
    return f"expected {expected.format_map(details)}, not {given}"


def _place(data: Any, location: tuple[int | str, ...]) -> Iterator[str]:
    """The path to a bad value, with list items called by their names."""
    for step in location:
        if isinstance(step, str):
            yield step
            data = data.get(step) if isinstance(data, Mapping) else None
        elif isinstance(data, list) and isinstance(data[step], Mapping):
            data = data[step]
            name = data.get("name") or data.get("experiment")
            yield repr(name) if name else f"item {step + 1}"
