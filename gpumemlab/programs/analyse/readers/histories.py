"""One GPU's part of a PyTorch snapshot, turned into a trace.

A snapshot has the pool's final segments and a ring buffer of what led to them. The buffer may start mid-run,
so the first state is found by undoing it.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from ....model.errors import InputError
from ....model.pool.segments import Resident, Segment, Segments
from ....model.replay import Replay
from ....model.rules import Rules
from ....model.sizes import MAX_BYTES
from ....model.trace import Trace
from .frames import Frame, user_line

Entry = dict[str, Any]

GROWS = {"segment_alloc", "segment_map"}
SHRINKS = {"segment_free", "segment_unmap"}
DEFAULT_POOL = (0, 0)


@dataclass(frozen=True)
class _Earlier:
    """A block that was allocated before the history starts."""

    address: int
    size: int
    stream: int
    held: int = 0  # where the final segments tell
    frames: Sequence[Frame] = ()


class History:
    def __init__(self, segments: list[Entry], entries: list[Entry]) -> None:
        self._final = sorted(segments, key=lambda segment: segment["address"])
        actions = [entry["action"] for entry in entries]
        # A block that another stream still uses is free only later, but a history may leave that entry out.
        self._frees = next((name for name in ("free_completed", "free") if name in actions), "free_requested")
        self.events: list[Entry] = []  # allocations and frees
        self._between: list[tuple[int, Entry]] = []  # the others, each with how many events came before it
        for action, next_action, entry in zip(actions, [*actions[1:], None], entries, strict=False):
            if action == "alloc" or action == self._frees:
                self.events.append(entry)
            elif action == "free_requested":
                if next_action != self._frees:  # it waits for another stream
                    self._between.append((len(self.events), entry))
            elif action in GROWS or action in SHRINKS or action == "oom":
                self._between.append((len(self.events), entry))
        self.expandable = any(segment.get("is_expandable") for segment in segments) or any(
            entry["action"] == "segment_map" for _, entry in self._between
        )

        self.trace, self.recorded = Trace(), Replay()
        self.stacks: list[Sequence[Frame]] = []
        self.earlier = self.retried = 0
        self.layout: list[Segment] = []
        self.forced_trims: list[int] = []
        self.room_bytes: int | None = None
        self._pool_numbers: dict[tuple[int, ...], int] = {DEFAULT_POOL: 0}
        self._segments = Segments(self.recorded.log_segment)

    def read(self, rules: Rules) -> None:
        self._start(rules)
        self.recorded.rules[""] = rules
        done = 0
        for index, (position, entry) in enumerate(self._between):
            self._read_events(self.events[done:position])
            done = position
            action = entry["action"]
            if action in GROWS:
                _grow(self._segments, entry)
            elif action in SHRINKS:
                self._note_trim(index)
                self._segments.unmap(entry["addr"], _size(entry))
            elif action == "oom":
                self._refuse(entry, position)
            elif hex(entry["addr"]) in self.trace.unfreed:
                self.trace.free_requested[self.trace.unfreed[hex(entry["addr"])]] = len(self.trace)
        self._read_events(self.events[done:])

        sizes = self.trace.sizes
        if sizes and not 0 <= min(sizes) <= max(sizes) <= MAX_BYTES:
            raise InputError("it holds a size that is not a count of bytes")
        rounded = {size: rules.rounded(size) for size in set(sizes)}
        self.recorded.block_bytes.extend([rounded[size] for size in sizes])
        self._find_private_pools()
        if not self.expandable:
            self._note_placements()

    def _read_events(self, events: list[Entry]) -> None:
        trace, recorded = self.trace, self.recorded
        for entry in events:
            address = entry["addr"]
            if entry["action"] == "alloc":
                where = user_line(entry["frames"]) if "frames" in entry else ""
                trace.allocate(hex(address), entry["size"], where, "", entry.get("stream", 0))
                recorded.addresses.append(address)
                self.stacks.append(entry.get("frames", ()))
            else:
                trace.free(hex(address))
        recorded.used.extend([self._segments.total_bytes] * len(events))

    def _refuse(self, entry: Entry, position: int) -> None:
        following = self.events[position] if position < len(self.events) else {}
        same_call = bool(entry.get("frames")) and following.get("frames") == entry["frames"]
        if same_call and following["action"] == "alloc" and following["size"] < entry["size"]:
            self.retried += 1
            return
        where = user_line(entry["frames"]) if "frames" in entry else ""
        free = _size(entry, "device_free") if "device_free" in entry else None
        self.trace.fail(_size(entry), where, stream=entry.get("stream", 0), free_bytes=free)
        self.room_bytes = None if free is None else self._segments.total_bytes + free

    def _note_trim(self, index: int) -> None:
        """A release that makes room carries the stack of the request; one by `empty_cache` has another."""
        position, entry = self._between[index]
        forced = False
        if index + 1 < len(self._between) and self._between[index + 1][0] == position:
            following = self._between[index + 1][1]
            if following["action"] in SHRINKS:
                return  # the last of a series stands for it
            same_call = "frames" in entry and entry["frames"] == following.get("frames")
            forced = same_call or following["action"] == "oom"
        (self.forced_trims if forced else self.trace.trims).append(len(self.trace))

    def _start(self, rules: Rules) -> None:
        """Put the pool as it was before the history at the head of the trace."""
        layout = self._first_segments(rules)
        for segment in layout:
            self._segments.add(segment.address, segment.size)
        starts = [segment.address for segment in layout]
        for number, block in enumerate(self._earlier_blocks()):
            index = bisect_right(starts, block.address) - 1
            home = layout[index] if index >= 0 else Segment(0, 0, small=False)
            held = block.held or rules.rounded(block.size)
            home.residents.append(Resident(number, block.address - home.address, held))
            home.small = block.size <= rules.shared_max
            self.stacks.append(block.frames)
            where = user_line(block.frames) if block.frames else ""
            self.trace.allocate(hex(block.address), block.size, where, stream=block.stream, pool=home.pool)
            self.recorded.addresses.append(block.address)
            self.recorded.used.append(self._segments.total_bytes)
        self.earlier = len(self.trace)
        # The history and the final segments disagree if the recording stopped early, or left entries out.
        settled = sum(len(segment.residents) for segment in layout if _holds_its_residents(segment))
        self.layout = layout if settled == self.earlier else []

    def _first_segments(self, rules: Rules) -> list[Segment]:
        segments = Segments()
        described: dict[int, Entry] = {}  # by address: a final segment, or the entry that released one
        for segment in self._final:
            segments.add(segment["address"], _size(segment, "total_size"))
            described[segment["address"]] = segment
        for _, entry in reversed(self._between):
            if entry["action"] in GROWS:
                segments.unmap(entry["addr"], _size(entry))
            elif entry["action"] in SHRINKS:
                _grow(segments, entry)
                described[entry["addr"]] = entry
        layout = []
        for address, size in sorted(segments.sizes.items()):
            about = described.get(address)
            if about is None:  # a run of mapped pages, which is like its nearest neighbour
                about = described[min(described, key=lambda start: abs(start - address))]
            small = about["segment_type"] == "small" if "segment_type" in about else size <= rules.medium_max_bytes
            layout.append(Segment(address, size, small, about.get("stream", 0), self._pool_number(about)))
        return layout

    def _earlier_blocks(self) -> list[_Earlier]:
        first_events = {entry["addr"]: entry for entry in reversed(self.events)}
        blocks = [
            _Earlier(address, _size(entry), entry.get("stream", 0))
            for address, entry in first_events.items()
            if entry["action"] != "alloc"
        ]
        live_states = {"active_allocated"}
        if self._frees != "free_requested" or not self.events:
            live_states |= {"active_pending_free", "active_awaiting_free"}
        for segment in self._final:
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] in live_states and address not in first_events:
                    blocks.append(_from_final_block(block, address, segment.get("stream", 0)))
                address += _size(block)
        return sorted(blocks, key=lambda block: block.address)

    def _note_placements(self) -> None:
        """Up to the first release, after which the driver may give an address again."""
        placements = [(segment.address, segment.size) for segment in reversed(self.layout)]
        for _, entry in self._between:
            if entry["action"] in SHRINKS:
                break
            if entry["action"] in GROWS:
                placements.append((entry["addr"], entry["size"]))
        if any(address + size > following for (address, size), (following, _) in pairwise(sorted(placements))):
            return  # the history leaves releases out
        for address, size in placements:
            self.trace.placed.setdefault(size, []).append(address)

    def _find_private_pools(self) -> None:
        """Only the final segments name their pools. A block is in one if it lies there, and came after it."""
        private = [segment for segment in self._final if self._pool_number(segment)]
        if not private:
            return
        starts = [segment["address"] for segment in private]
        made = {entry["addr"]: position for position, entry in self._between if entry["action"] == "segment_alloc"}
        for position, entry in enumerate(self.events):
            index = bisect_right(starts, entry["addr"]) - 1
            if index < 0 or entry["addr"] >= starts[index] + private[index]["total_size"]:
                continue
            if position >= made.get(starts[index], 0):
                self.trace.pools[self.trace.blocks[self.earlier + position]] = self._pool_number(private[index])

    def _pool_number(self, segment: Entry) -> int:
        name = tuple(segment.get("segment_pool_id") or segment.get("pool_id") or DEFAULT_POOL)
        return self._pool_numbers.setdefault(name, len(self._pool_numbers))


def _from_final_block(block: Entry, address: int, stream: int) -> _Earlier:
    if block.get("history"):  # up to PyTorch 2.0
        request = block["history"][0]
        size = _size(request, "real_size")
    else:
        request = block
        size = _size(block, "requested_size" if "requested_size" in block else "size")
    return _Earlier(address, size, stream, _size(block), request.get("frames") or ())


def _holds_its_residents(segment: Segment) -> bool:
    end = 0
    for block in segment.residents:
        if block.offset < end or not block.size:
            return False
        end = block.offset + block.size
    return end <= segment.size


def _grow(segments: Segments, entry: Entry) -> None:
    """Add an entry's memory. Mapped pages join their neighbours; segments do not."""
    add = segments.map if entry["action"] in ("segment_map", "segment_unmap") else segments.add
    add(entry["addr"], _size(entry))


def _size(entry: Entry, key: str = "size") -> int:
    size = entry[key]
    if type(size) is not int or not 0 <= size <= MAX_BYTES:
        raise InputError("it holds a size that is not a count of bytes")
    return size
