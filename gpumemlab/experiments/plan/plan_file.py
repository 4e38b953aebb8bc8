"""The keys of a plan file."""

from __future__ import annotations

from typing import Self

from pydantic import Field, model_validator

from ...device.allocators import AllocatorName
from ...model.errors import InputError
from ...model.schema import Count, PositiveSize, Schema, Size
from ...model.sizes import MiB

DEFAULT_RESERVE = 256 * MiB
MAX_BUFFERS = 1_000_000
MAX_COUNT = 10**12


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
        if not self.size and not {"size", "size_per_item"} & self.model_fields_set:
            raise InputError("give a size or a size_per_item")
        return self

    @property
    def base_count(self) -> int:
        """How many there are at n = 0."""
        if self.count is not None:
            return self.count
        return 1 if self.count_per_item is None else 0

    @property
    def counted(self) -> bool:
        return self.count_per_item is not None or self.base_count != 1

    @property
    def grows(self) -> bool:
        if self.count_per_item:
            return bool(self.size or self.size_per_item)
        return bool(self.size_per_item and self.base_count)


class Fft(Schema):
    """The work area of a complex64 cuFFT plan for batch + batch_per_item × n transforms."""

    name: str = "FFT work area"
    length: Count = Field(ge=1, lt=2**31)
    batch: Count = Field(default=0, ge=0, lt=2**31)
    batch_per_item: Count = Field(default=0, ge=0, lt=2**31)

    def batch_at(self, n: int) -> int:
        return max(1, self.batch + self.batch_per_item * n)


class PlanFile(Schema):
    buffers: list[Buffer] = Field(default=[], max_length=MAX_BUFFERS)
    reserve: Size = DEFAULT_RESERVE
    heap: PositiveSize | None = None
    stack: PositiveSize | None = None
    allocator: AllocatorName = "malloc"
    multiple_of: Count = Field(default=1, ge=1, le=MAX_COUNT)
    fft: list[Fft] = Field(default=[], max_length=20)
