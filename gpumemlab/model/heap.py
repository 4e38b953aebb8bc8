"""The device heap: chunks of equal slots, each chunk one slot of the level above."""

from __future__ import annotations

from pydantic import Field, NonNegativeInt, PositiveInt

from .schema import Schema
from .search import largest
from .sizes import round_up


class HeapRules(Schema):
    default_bytes: PositiveInt
    minimum_bytes: PositiveInt
    step_bytes: PositiveInt
    slot_bytes: PositiveInt
    slots_per_chunk: int = Field(ge=2)
    chunk_header_bytes: NonNegativeInt
    block_header_bytes: NonNegativeInt
    reserved_slots: NonNegativeInt = 0  # of the first chunk of the smallest slots
    overhead_bytes: NonNegativeInt = 0
    module_bytes: NonNegativeInt = 0  # taken by loading a kernel that calls malloc
    max_error: float = 0  # the worst relative miss on the measured capacities

    def limit(self, asked: int) -> int:
        """The limit that the driver sets when asked for this one."""
        return max(self.minimum_bytes, round_up(asked, self.step_bytes))

    def slot(self, block: int) -> int:
        """The size of the slots on the level that serves this block."""
        slot = self.slot_bytes
        while block + self.block_header_bytes > slot * self.slots_per_chunk:
            slot = self._chunk(slot)
        return slot

    def stride(self, block: int) -> int:
        return round_up(block + self.block_header_bytes, self.slot(block))

    def capacity(self, limit: int, block: int) -> int:
        """How many blocks of one size an empty heap holds."""
        slot = self.slot(block)
        needed = self.stride(block) // slot
        slots, _ = self._split(limit, slot)
        chunks, loose_slots = divmod(slots, self.slots_per_chunk)
        each = self.slots_per_chunk // needed
        blocks = chunks * each + loose_slots // needed
        if slot == self.slot_bytes:
            in_first_chunk = (self.slots_per_chunk - self.reserved_slots) // needed
            blocks -= each - in_first_chunk
        return max(0, blocks)

    def addresses(self, count: int, block: int) -> list[int]:
        """Where the first blocks of one size lie."""
        slot = self.slot(block)
        stride = self.stride(block)
        blocks_per_chunk = self.slots_per_chunk * slot // stride
        chunk_bytes = self._chunk(slot)
        first = self.chunk_header_bytes + slot
        places = (divmod(number, blocks_per_chunk) for number in range(count))
        return [first + chunk * chunk_bytes + index * stride for chunk, index in places]

    def minimum_limit(self, blocks: int, block: int) -> int:
        """The smallest limit under which a heap holds this many blocks of one size."""
        too_small = largest(lambda limit: self.capacity(limit, block) < blocks, step=self.step_bytes)
        return self.limit(too_small + self.step_bytes)

    def _chunk(self, slot: int) -> int:
        return slot * self.slots_per_chunk + self.chunk_header_bytes

    def _split(self, limit: int, slot: int) -> tuple[int, int]:
        """Whole slots of one level in a heap, and the bytes left over."""
        if slot > limit:
            return 0, limit
        chunks, rest = self._split(limit, self._chunk(slot))
        loose = min(rest // slot, self.slots_per_chunk)
        return chunks * self.slots_per_chunk + loose, rest - loose * slot
