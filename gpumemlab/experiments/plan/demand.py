"""A plan's buffers as a function of n."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from operator import mul
from typing import Any

from ...model.errors import InputError
from ...model.sizes import parse_size
from .plan_file import MAX_BUFFERS, PlanFile

BASE_ALIGNMENT = 256  # what CUDA promises of every allocation
Sizes = Callable[[int], Mapping[str, Any] | Iterable[Any]]


def padded(size: int, alignment: int) -> int:
    """A request that surely holds `size` bytes at an aligned address."""
    return size + alignment - BASE_ALIGNMENT if size else 0


@dataclass(frozen=True)
class Blocks:
    """The buffers at one n. They are kept in columns, as there may be a million."""

    names: list[str]
    sizes: list[int]
    counts: list[int]
    alignments: list[int]  # BASE_ALIGNMENT or more

    @classmethod
    def single(cls, names: list[str], sizes: list[int]) -> Blocks:
        return cls(names, sizes, [1] * len(sizes), [BASE_ALIGNMENT] * len(sizes))

    def __add__(self, more: Blocks) -> Blocks:
        return Blocks(
            self.names + more.names,
            self.sizes + more.sizes,
            self.counts + more.counts,
            self.alignments + more.alignments,
        )

    @property
    def total_bytes(self) -> int:
        return sum(map(mul, self.sizes, self.counts))

    def runs(self) -> Iterable[tuple[int, int]]:
        """The (size, count) requests, in order."""
        return zip(map(padded, self.sizes, self.alignments), self.counts, strict=True)


@dataclass(frozen=True)
class _Column:
    """Each buffer's size, or its count."""

    base: list[int]
    per_item: list[int]

    def at(self, n: int) -> list[int]:
        if not any(self.per_item):
            return self.base
        return [base + per_item * n for base, per_item in zip(self.base, self.per_item, strict=True)]


class Demand:
    """The buffers that a plan file lists."""

    def __init__(self, spec: PlanFile) -> None:
        self.spec, buffers = spec, spec.buffers
        self.grows = any(buffer.grows for buffer in buffers) or any(fft.batch_per_item for fft in spec.fft)
        self._names = [buffer.name or f"buffer {number}" for number, buffer in enumerate(buffers, 1)]
        self._sizes = _Column([buffer.size for buffer in buffers], [buffer.size_per_item for buffer in buffers])
        self._counts = _Column(
            [buffer.base_count for buffer in buffers], [buffer.count_per_item or 0 for buffer in buffers]
        )
        self._alignments = [max(buffer.alignment, BASE_ALIGNMENT) for buffer in buffers]

    def check(self) -> None:
        if not self._names:
            raise InputError("buffers: the plan lists none")
        name, uses = Counter(self._names).most_common(1)[0]
        if uses > 1:
            raise InputError(f"buffers: the name {name!r} is given twice")
        if self.grows:
            return
        for name, buffer in zip(self._names, self.spec.buffers, strict=True):
            if {"size_per_item", "count_per_item"} & buffer.model_fields_set:
                raise InputError(f"buffers: {name!r}: its cost never grows with n, as a size or count is 0")

    def at(self, n: int) -> Blocks:
        return Blocks(self._names, self._sizes.at(n), self._counts.at(n), self._alignments)

    def host_bytes(self, n: int) -> int:
        """What the host copies need."""
        if not any(buffer.host_copy for buffer in self.spec.buffers):
            return 0
        blocks = self.at(n)
        rows = zip(self.spec.buffers, blocks.sizes, blocks.counts, strict=True)
        return sum(size * count for buffer, size, count in rows if buffer.host_copy)

    def counted_names(self) -> set[str]:
        """The buffers that are a list of blocks, even where the list has one."""
        return {name for name, buffer in zip(self._names, self.spec.buffers, strict=True) if buffer.counted}


class FunctionDemand(Demand):
    """The buffers that a function of n returns: one size, a list of them, or a dict by name."""

    def __init__(self, spec: PlanFile, function: Sizes) -> None:
        super().__init__(spec)
        self.grows = True
        self._function = function
        self._numbered: list[str] = []

    def check(self) -> None:
        if self.spec.buffers:
            raise InputError("buffers: give a function or a list of buffers, not both")

    def at(self, n: int) -> Blocks:
        given = self._function(n)
        sizes = _listed(given)
        if len(sizes) > MAX_BUFFERS:
            raise InputError(f"at n = {n:,} there are over {MAX_BUFFERS:,} buffers: use count_per_item instead")
        names = list(map(str, given)) if isinstance(given, Mapping) else self._numbered_names(len(sizes))
        plain_bytes = set(map(type, sizes)) == {int} and min(sizes) >= 0  # these need no slow reading one by one
        if not plain_bytes:
            sizes = list(map(_named_size, names, sizes))
        return Blocks.single(names, sizes)

    def _numbered_names(self, count: int) -> list[str]:
        self._numbered += [f"buffer {number + 1}" for number in range(len(self._numbered), count)]
        return self._numbered[:count]


def _listed(given: Any) -> list[Any]:
    if isinstance(given, Mapping):
        return list(given.values())
    if isinstance(given, Iterable) and not isinstance(given, str):
        return list(given)
    return [given]


def _named_size(name: str, size: Any) -> int:
    """The search may ask for more than `parse_size` allows, so whole numbers of any type pass by it."""
    is_number = isinstance(size, Real) and not isinstance(size, bool)
    if is_number and size >= 0 and size % 1 == 0:
        return int(size)
    try:
        return parse_size(size)
    except InputError as error:
        raise InputError(f"buffers: {name!r}: {error}") from None
