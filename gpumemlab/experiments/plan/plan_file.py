"""What a plan asks for: the keys of its file, and its buffers at any n."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import count, islice
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from ...device.allocators import AllocatorName
from ...model.errors import InputError
from ...model.reading import read_yaml
from ...model.schema import Count, PositiveSize, Schema, Size
from ...model.sizes import MAX_BYTES, MiB, parse_size

BASE_ALIGNMENT = 256  # what CUDA promises of every allocation
MAX_BUFFERS = 1_000_000
MAX_COUNT = 10**12
Source = str | Path | Mapping[str, Any] | Callable[[int], Any]


@dataclass(slots=True)
class Request:
    """A buffer at one n."""

    key: str | int  # its name, or else its number
    size: int
    copies: int = 1
    alignment: int = BASE_ALIGNMENT
    is_list: bool = False  # it has a count, even where that is 1 at this n

    @property
    def name(self) -> str:
        return self.key if isinstance(self.key, str) else f"buffer {self.key}"

    @property
    def padded_size(self) -> int:
        """A size that surely holds the buffer at an aligned address."""
        return self.size + self.alignment - BASE_ALIGNMENT if self.size else 0


class Buffer(Schema):
    name: str = ""
    size: Size = 0
    size_per_item: Size = 0
    count: Count | None = Field(default=None, ge=0, le=MAX_COUNT)
    count_per_item: Count | None = Field(default=None, ge=0, le=MAX_COUNT)
    alignment: PositiveSize = 1
    host_copy: bool = False

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.alignment.bit_count() != 1:
            raise InputError(f"the alignment must be a power of two, not {self.alignment}")
        if not {"size", "size_per_item"} & self.model_fields_set:
            raise InputError("give a size or a size_per_item")
        return self

    def at(self, n: int, number: int) -> Request:
        is_list = self.count_per_item is not None
        default_count = 0 if is_list else 1
        copies = default_count if self.count is None else self.count
        return Request(
            self.name or number,
            self.size + self.size_per_item * n,
            copies + (self.count_per_item or 0) * n,
            max(self.alignment, BASE_ALIGNMENT),
            is_list or copies != 1,
        )


class Fft(Schema):
    """The workspace of a complex64 cuFFT plan for batch + batch_per_item × n transforms."""

    name: str = "FFT workspace"
    length: Count = Field(ge=1, lt=2**31)
    batch: Count = Field(default=0, ge=0, lt=2**31)
    batch_per_item: Count = Field(default=0, ge=0, lt=2**31)

    def batch_at(self, n: int) -> int:
        return max(1, self.batch + self.batch_per_item * n)


def _few_enough(buffers: Any) -> Any:
    """This runs before each buffer is read, which would take seconds."""
    if isinstance(buffers, list) and len(buffers) > MAX_BUFFERS:
        raise InputError(f"give at most {MAX_BUFFERS:,} buffers, or use count or count_per_item")
    return buffers


class PlanFile(Schema):
    buffers: Annotated[list[Buffer], BeforeValidator(_few_enough)] = []
    reserve: Size = 256 * MiB
    heap: PositiveSize | None = None
    stack: PositiveSize | None = None
    allocator: AllocatorName = "malloc"
    multiple_of: Count = Field(default=1, ge=1, le=MAX_COUNT)
    fft: list[Fft] = Field(default=[], max_length=20)

    @property
    def limits(self) -> dict[str, int]:
        return self.model_dump(include={"heap", "stack"}, exclude_none=True)

    @property
    def ffts_grow(self) -> bool:
        return any(fft.batch_per_item for fft in self.fft)


class Demand:
    """The buffers of a plan file, of its content, or of a function from n to sizes. `options` replace its keys."""

    def __init__(self, source: Source, options: Mapping[str, Any]) -> None:
        given = PlanFile.parse(options)
        self._function = source if callable(source) else None
        self.spec = _read(source).model_copy(update={key: getattr(given, key) for key in given.model_fields_set})
        if bool(self._function) == bool(self.spec.buffers):
            raise InputError("buffers: give either a list of buffers or a function of n")
        for name, uses in Counter(buffer.name for buffer in self.spec.buffers).items():
            if name and uses > 1:
                raise InputError(f"buffers: the name {name!r} is given twice")
        per_item = any({"size_per_item", "count_per_item"} & buffer.model_fields_set for buffer in self.spec.buffers)
        self.grows = bool(self._function) or per_item or self.spec.ffts_grow

    def at(self, n: int) -> list[Request]:
        if not self._function:
            return [buffer.at(n, number) for number, buffer in enumerate(self.spec.buffers, 1)]
        sizes = self._function(n)
        keys: Iterable[str | int] = count(1)
        if isinstance(sizes, Mapping):
            keys = map(str, sizes)
            sizes = sizes.values()
        if isinstance(sizes, str) or not isinstance(sizes, Iterable):
            sizes = [sizes]
        sizes = _few_enough(list(islice(sizes, MAX_BUFFERS + 1)))
        return list(map(_request, keys, sizes))


def _read(source: Source) -> PlanFile:
    if callable(source):
        return PlanFile()
    if isinstance(source, Mapping):
        return PlanFile.parse(source)
    if isinstance(source, str | Path):
        return PlanFile.parse(read_yaml(Path(source).expanduser()), str(source))
    raise InputError(f"a plan is a file's path, its content as a dict, or a function of n, not {source!r:.60}")


def _request(key: str | int, size: Any) -> Request:
    """The search may try an n whose sizes are beyond what `parse_size` allows. Those need only not fit."""
    is_whole = type(size) is int or (isinstance(size, Real) and size % 1 == 0)
    if is_whole and size >= 0:
        return Request(key, int(size) if size < MAX_BYTES else MAX_BYTES)
    try:
        return Request(key, parse_size(size))
    except InputError as error:
        raise InputError(f"buffer {key!r}: {error}") from None
