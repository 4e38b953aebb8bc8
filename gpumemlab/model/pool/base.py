"""What every kind of allocator can do."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, ClassVar

from .card import DeviceMemory
from .packers import Packer
from .segments import Segment, Segments
from .spans import Lane, Span

if TYPE_CHECKING:
    from ..rules import Rules


class Pool(ABC):
    caches: ClassVar[bool] = False  # it keeps freed memory, in a lane for each stream, until it is trimmed
    straddles: ClassVar[bool] = False  # a block may lie across pages that it shares
    draws_on_malloc: ClassVar[bool] = False

    def __init__(self, rules: Rules, card: DeviceMemory, malloc: Pool | None = None) -> None:
        self.rules = rules
        self.card = card
        self.malloc = malloc
        self.segments = Segments()
        self._lanes = {(0, 0): Lane(self)}
        self._blocks: dict[int, Span] = {}

    @abstractmethod
    def take(self, size: int, lane: Lane) -> Span:
        """A block for a request of at least one byte, or OutOfMemory."""

    @abstractmethod
    def give(self, block: Span) -> None: ...

    @abstractmethod
    def packer(self, gaps: Iterable[int] = ()) -> Packer:
        """The shortcut for runs of equal blocks that are never freed."""

    def trim(self) -> None:  # noqa: B027 - most kinds have no cache
        """Give back what the cache can."""

    def restore(self, layout: Sequence[Segment]) -> dict[int, Span]:
        """Start from recorded segments. Returns the blocks that lie in them, by their numbers in the trace."""
        blocks = {}
        for segment, whole in self._rebuild(layout):
            origin = whole.start
            rest: Span | None = whole
            for resident in segment.residents:
                assert rest is not None, "residents lie inside their segment"
                if rest.start < origin + resident.offset:
                    gap, rest = rest, rest.split(origin + resident.offset - rest.start)
                    self.give(gap)
                blocks[resident.block] = rest
                rest = rest.split(resident.size) if resident.size < rest.size else None
            if rest is not None:
                self.give(rest)
        return blocks

    def _rebuild(self, layout: Sequence[Segment]) -> list[tuple[Segment, Span]]:
        """Take each segment from the card, as one block. Only a cache has any use for them."""
        return []

    @property
    def held_bytes(self) -> int:
        """What a limit on the pool is tested against."""
        return self.segments.total_bytes

    def lane(self, stream: int = 0, private_pool: int = 0) -> Lane:
        key = (stream, private_pool) if self.caches else (0, 0)
        if key not in self._lanes:
            self._lanes[key] = Lane(self, private=bool(private_pool))
        return self._lanes[key]

    def allocate(self, size: int, stream: int = 0) -> int:
        """`take`, for callers who know a block by its address."""
        block = self.take(size, self.lane(stream))
        self._blocks[block.start] = block
        return block.start

    def free(self, address: int) -> None:
        self.give(self._blocks.pop(address))
