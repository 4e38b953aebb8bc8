"""Validation that parameters, plans, sweeps and profiles share."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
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


def holds_sizes(field: FieldInfo) -> bool:
    """Whether a field's value or its items are sizes, which a form shows as people type them."""
    return _mentions_size(field.rebuild_annotation())


def _mentions_size(annotation: object) -> bool:
    return annotation is _AS_SIZE or any(map(_mentions_size, get_args(annotation)))


def plain_name(name: object) -> str:
    """A key in any letter case, with hyphens or spaces, as its field's name."""
    return re.sub("[- ]", "_", str(name).strip().lower())


def dashed(name: object) -> str:
    """`CuPy_Pool` is `cupy-pool`."""
    return plain_name(name).replace("_", "-")


def known_name(kind: str, name: object, known: Collection[str]) -> str:
    clean = dashed(name)
    if clean not in known:
        raise unknown(kind, name, known)
    return clean


_AS_SIZE = BeforeValidator(parse_size)
Size = Annotated[int, _AS_SIZE]
Count = Annotated[int, BeforeValidator(parse_count)]
PositiveSize = Annotated[Size, Field(ge=1)]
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


# Our words for pydantic's types of error, by a pattern for the start of the type's name. The first that matches counts.
_PROBLEMS = {
    "value_error": "{error}",
    "missing": "this is needed, and was not given",
    "too_short": "give at least {min_length}",
    "too_long": "give at most {max_length:,}",
    "string_too_short": "this cannot be empty",
    "model|dict|mapping": "expected keys and values, not {given}",
    "list|tuple|set|frozen_set": "expected a list, not {given}",
    "string": "expected text, not {given}",
    "int": "expected a whole number, not {given}",
    "float|finite": "expected a number, not {given}",
    "bool": "expected true or false, not {given}",
    "literal|enum": "expected {expected}, not {given}",
    "greater_than_equal": "expected at least {ge:,}, not {given}",
    "greater_than": "expected more than {gt:,}, not {given}",
    "less_than_equal": "expected at most {le:,}, not {given}",
    "less_than": "expected less than {lt:,}, not {given}",
    "": "expected another value, not {given}",
}


def _problem(error: Mapping[str, Any]) -> str:
    words = next(words for kind, words in _PROBLEMS.items() if re.match(kind, error["type"]))
    return words.format(given=reprlib.repr(error["input"]), **error.get("ctx", {}))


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
