"""Where users put code of their own into an experiment: an allocator, a pattern or a loop."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from ..device.allocators import allocator_class
from ..device.backends import Backend
from ..device.handle import GPU, Block, positive_size
from ..model.errors import InputError, OutOfMemory, Skipped
from ..model.schema import Listed, known_name
from ..plots.text import Row

MAX_ALLOCATIONS = 100_000
Method = str | Callable[..., object]  # one of ours by its name, or the user's function or class


def method_name(method: Method) -> str:
    """Return the name under which a method's results are stored."""
    if isinstance(method, str):
        return method
    return getattr(method, "name", None) or getattr(method, "__name__", "your own")


def _distinct(methods: list[Method]) -> list[Method]:
    distinct = list(dict.fromkeys(methods))
    if len(set(map(method_name, distinct))) < len(distinct):
        raise InputError("two of them have the same name: give each its own")
    return distinct


def one_of(kind: str, ours: Collection[str]) -> BeforeValidator:
    """Return a validator that takes a function, or one of our names."""
    return BeforeValidator(lambda method: method if callable(method) else known_name(kind, method, ours))


Distinct = AfterValidator(_distinct)
StoredByName = PlainSerializer(method_name, return_type=str)
AllocatorChoice = Annotated[Any, BeforeValidator(allocator_class), StoredByName]
Allocators = Annotated[
    list[AllocatorChoice], Listed, Distinct, Field(description="empty: all that the GPU has and that are safe")
]


class LoggedGPU(GPU):
    """The handle that a pattern or a loop is given. It keeps a row for each block size, and stops an endless loop."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(backend)
        self.rows: list[Row] = []
        self._allocations = 0

    def allocate(self, size: float | str, *arguments: Any, **keywords: Any) -> Block:
        size = positive_size(size)
        self._allocations += 1
        if self._allocations > MAX_ALLOCATIONS:
            raise Skipped(f"it makes more than the limit of {MAX_ALLOCATIONS:,} allocations")
        if not self.rows or self.rows[-1]["block_bytes"] != size:
            self.rows.append({"step": len(self.rows), "block_bytes": size, "blocks": 0, "refused": False})
        row = self.rows[-1]
        try:
            block = super().allocate(size, *arguments, **keywords)
        except OutOfMemory:
            row["refused"] = True
            raise
        finally:
            row["free_bytes"] = self.free_memory()
        row["blocks"] += 1
        return block
