"""What every experiment takes, and the kinds of value that several take."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypedDict

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from ...device.allocators import AllocatorName
from ...device.session import TIMEOUT_SECONDS
from ...model.errors import InputError
from ...model.names import known_name
from ...model.schema import Listed, Schema

# What the public functions accept: values, or text such as "1.5 GiB" and "400, 1 MiB".
Amount = int | float | str
Amounts = Amount | Iterable[Amount]
Names = str | Iterable[str]

Method = str | Callable[..., object]  # one of ours by its name, or the user's own function
Methods = Method | Iterable[Method]

Distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))
Allocators = Annotated[list[AllocatorName], Listed, Distinct]
ALLOCATORS_HELP = "empty: those that the device has and that are safe"


class Parameters(Schema):
    """What every experiment takes."""

    allow_fill: bool = Field(default=False, description="fill the GPU even if it is shared or drives a display")
    timeout: float = Field(default=TIMEOUT_SECONDS, gt=0, le=86400, description="seconds for the measurement")
    label: str = Field(default="", max_length=200, description="your own note, shown in reports")


class Common(TypedDict, total=False):
    """The keywords that every experiment's function takes: those of `Parameters`, and a folder to save under."""

    allow_fill: bool
    timeout: float
    label: str
    out: str | Path | None


def method_name(method: Method) -> str:
    return method if isinstance(method, str) else getattr(method, "__name__", "your own")


def _named_apart(methods: list[Method]) -> list[Method]:
    if len(set(map(method_name, methods))) < len(methods):
        raise InputError("two of them have the same name: give each function its own")
    return methods


def one_of(kind: str, ours: Mapping[str, Any]) -> BeforeValidator:
    """Checks a Method's name."""

    def check(method: object) -> object:
        return method if callable(method) else known_name(kind, method, ours)

    return BeforeValidator(check)


NamedApart = AfterValidator(_named_apart)
StoredByName = PlainSerializer(method_name, return_type=str)
