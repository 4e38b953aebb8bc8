"""The figures that describe one allocator."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from .errors import InputError, Skipped
from .memory import UNLIMITED
from .schema import Schema
from .sizes import MiB, round_up


class Check(Schema):
    """How far the replay was from the GPU on a random trace."""

    events: int
    max_error_bytes: int
    peak_error: float


class Rules(Schema):
    """One allocator. A rule that is left out follows from `page_bytes`."""

    granule_bytes: PositiveInt  # the granularity: every request is rounded up to a multiple of it
    page_bytes: PositiveInt
    kind: Literal["pages", "range", "cache", "expandable"] = "pages"  # each is a class in pool.py
    shared_max_bytes: NonNegativeInt | None = None
    large_granule_bytes: PositiveInt | None = None
    medium_max_bytes: NonNegativeInt = 0
    medium_page_bytes: NonNegativeInt = 0
    ties: Literal["oldest", "address", "segment age"] = "oldest"  # which of several equal gaps is taken
    check: Check | None = None

    # Only PyTorch's settings change these.
    max_split_bytes: PositiveInt | None = None
    oversize_slack_bytes: PositiveInt = 20 * MiB
    allowance_percent: NonNegativeInt = 0  # added to a range's pages, for those that the driver keeps after frees
    divisions: tuple[NonNegativeInt, ...] = ()  # for each power of two from 1 MiB

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if max(self.granule_bytes, self.shared_max) > self.page_bytes:
            raise InputError("granule_bytes and shared_max_bytes cannot exceed page_bytes")
        if self.medium_max_bytes > self.medium_page_bytes:
            raise InputError("medium_max_bytes cannot exceed medium_page_bytes")
        return self

    @property
    def caches(self) -> bool:
        """Whether freed memory stays with the allocator until it is trimmed."""
        return self.kind in ("cache", "expandable")

    @property
    def straddles(self) -> bool:
        """Whether a block may lie across pages that it shares."""
        return self.kind in ("range", "expandable")

    @property
    def draws_on_malloc(self) -> bool:
        return self.kind == "cache"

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
        """The size of the block that serves a request."""
        if self.divisions:
            octave = max(size // MiB, 1).bit_length() - 1
            divisions = self.divisions[min(octave, len(self.divisions) - 1)]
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

    def split_limits(self, block: int) -> tuple[int, int]:
        """The largest remainder that stays with a rounded block, and the smallest gap that is too large for it."""
        max_split = self.max_split_bytes or UNLIMITED
        too_large = max_split if block < max_split else block + self.oversize_slack_bytes
        if self.straddles or block <= self.shared_max:
            return 0, too_large
        splits = self.caches and block < max_split
        return self.shared_max if splits else UNLIMITED, too_large


def malloc_rules(allocators: Mapping[str, Rules], user: str) -> Rules:
    """The rules of the malloc from which the pool `user` takes its segments."""
    if "malloc" not in allocators or allocators["malloc"].kind != "pages":
        raise Skipped(f"{user} draws on malloc, for which the profile has no figures")
    return allocators["malloc"]
