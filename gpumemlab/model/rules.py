"""The figures that describe one allocator."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from .errors import InputError, unknown
from .pool import KINDS
from .schema import Schema
from .sizes import MiB, round_up


class Check(Schema):
    """How far the rules were from the device on a random trace."""

    events: int
    max_error_bytes: int
    peak_error: float


class Rules(Schema):
    """One allocator. A rule left out follows from `page_bytes`."""

    granule_bytes: PositiveInt
    page_bytes: PositiveInt
    kind: str = Field(default="pages", description="the class that follows these rules: a key of `pool.KINDS`")
    shared_max_bytes: NonNegativeInt | None = None
    large_granule_bytes: PositiveInt | None = None
    medium_max_bytes: NonNegativeInt = 0
    medium_page_bytes: NonNegativeInt = 0
    ties: Literal["oldest", "address", "segment age"] = Field(default="oldest", description="among equal gaps")
    check: Check | None = None

    # Only PyTorch's settings change these.
    max_split_bytes: PositiveInt | None = None
    oversize_slack_bytes: PositiveInt = 20 * MiB
    allowance_percent: NonNegativeInt = Field(default=0, description="on a range's pages, for those kept after frees")
    divisions: tuple[NonNegativeInt, ...] = Field(default=(), description="for each octave from 1 MiB")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind not in KINDS:
            raise unknown("kind", self.kind, KINDS)
        if max(self.granule_bytes, self.shared_max) > self.page_bytes:
            raise InputError("granule_bytes and shared_max_bytes cannot exceed page_bytes")
        if self.medium_max_bytes > self.medium_page_bytes:
            raise InputError("medium_max_bytes cannot exceed medium_page_bytes")
        return self

    @property
    def caches(self) -> bool:
        """Whether freed memory stays with the allocator until it is trimmed."""
        return KINDS[self.kind].caches

    @property
    def straddles(self) -> bool:
        """Whether a block may lie across pages that it shares."""
        return KINDS[self.kind].straddles

    @property
    def draws_on_malloc(self) -> bool:
        return KINDS[self.kind].draws_on_malloc

    @property
    def shared_max(self) -> int:
        """The largest block that goes into a shared page."""
        return self.page_bytes if self.shared_max_bytes is None else self.shared_max_bytes

    @property
    def large_page(self) -> int:
        """The page of an address range of large blocks."""
        return self.medium_page_bytes or self.page_bytes

    @property
    def large_granularity(self) -> int:
        """The step in which a block that shares no page is rounded."""
        return self.large_granule_bytes or self.page_bytes

    def rounded(self, size: int) -> int:
        """The block for a request."""
        if self.divisions:
            octave = (size // MiB).bit_length() - 1
            divisions = self.divisions[min(max(octave, 0), len(self.divisions) - 1)]
            if divisions > 1 and size > self.granule_bytes * divisions:
                power_below = 1 << (size.bit_length() - 1)
                return round_up(size, power_below // divisions)
        return round_up(size, self.granule_bytes)

    def segment(self, block: int) -> int:
        """What the allocator takes from its source when no gap holds a rounded block."""
        if block <= self.shared_max:
            return self.page_bytes
        if block <= self.medium_max_bytes:
            return self.medium_page_bytes
        return round_up(block, self.large_granularity)
