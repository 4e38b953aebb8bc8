"""Validation that parameters, plans, sweeps and profiles share."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from .errors import InputError, unknown
from .sizes import parse_size

ALLOCATORS = ("malloc", "managed", "async", "pinned", "cupy-pool", "torch")


def allocator_name(name: object) -> str:
    if (clean := str(name).strip().lower()) not in ALLOCATORS:
        raise unknown("allocator", name, ALLOCATORS)
    return clean


def as_list(value: Any) -> list[Any]:
    """A list from `a,b`, `[a, b]` (papermill passes that as text) or a single value."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else [value]
    if re.search(r"\d,0\d", value):
        raise InputError(f"commas separate the values in {value!r}: write numbers without them")
    return [item for part in re.split("[,;]", value.strip(" []")) if (item := part.strip(" '\""))]


def _positive(size: int) -> int:
    if not size:
        raise InputError("the size must be at least 1 byte")
    return size


Size = Annotated[int, BeforeValidator(parse_size)]
PositiveSize = Annotated[Size, AfterValidator(_positive)]
AllocatorName = Annotated[str, BeforeValidator(allocator_name)]
Listed = BeforeValidator(as_list)


class Schema(BaseModel):
    """A model that takes keys in any letter case and names the nearest key to a misspelt one."""

    model_config = ConfigDict(frozen=True, defer_build=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        if data.keys() <= cls.__pydantic_fields__.keys():
            return data
        clean = {str(key).strip().lower().replace("-", "_").replace(" ", "_"): v for key, v in data.items()}
        if len(clean) < len(data):
            raise InputError("a key is given twice")
        for key in clean.keys() - cls.model_fields.keys():
            raise unknown("name", key, cls.model_fields)
        return clean

    @classmethod
    def parse(cls, data: Any, source: str = "") -> Self:
        """Validate, turning pydantic's report into one line."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            message = first["msg"].removeprefix("Value error, ")
            if first["type"] == "model_type":
                message = "expected keys and values"
            elif first["type"] not in ("value_error", "missing", "too_long", "too_short"):
                message += f", not {first['input']!r:.60}"
            raise InputError(": ".join(filter(None, [source, *_place(data, first["loc"]), message]))) from None


def _place(data: Any, location: tuple[int | str, ...]) -> list[str]:
    """The path to a bad value, with list items called by their names."""
    parts: list[str] = []
    for step in location:
        if isinstance(step, str):
            parts.append(step)
            data = _get(data, step)
        elif isinstance(data, list) and isinstance(data := data[step], Mapping):
            name = _get(data, "name") or _get(data, "experiment")
            parts.append(repr(name) if name else f"item {step + 1}")
    return parts


def _get(data: Any, key: str) -> Any:
    return {str(k).lower(): v for k, v in data.items()}.get(key) if isinstance(data, Mapping) else None
