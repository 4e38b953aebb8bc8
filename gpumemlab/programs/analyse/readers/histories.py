"""One GPU's part of a PyTorch snapshot, turned into a trace.

A snapshot has the pool's final segments and a ring buffer of the entries that led to them. The buffer may start
mid-run, so the first state is found by undoing it.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise, takewhile
from operator import itemgetter
from typing import Any

from ....model.errors import InputError
from ....model.memory import Segments
from ....model.replay import FirstSegment, Replay
from ....model.rules import Rules
from ....model.sizes import MAX_BYTES
from ....model.trace import Trace
from .frames import Frame, user_line

Entry = dict[str, Any]

GROWS = {"segment_alloc", "segment_map"}
SHRINKS = {"segment_free", "segment_unmap"}
DEFAULT_POOL = (0, 0)

by_address = itemgetter("address")
_frame_content = itemgetter("filename", "line", "name")


class History:
    """What PyTorch was asked for, as `trace`, and what it did, as `recorded`."""

    def __init__(self, segments: list[Entry], entries: list[Entry], rules: Rules, step_ends: list[int]) -> None:
        """`segments` are in address order, and `step_ends` are times."""
        self.trace = Trace()
        self.recorded = Replay()
        self._rules = self.recorded.rules[""] = rules
        self.stacks: list[Sequence[Frame]] = []  # the distinct ones, each with its innermost frame first
        self.stack_of: list[int] = []  # for each block, its place in `stacks`
        self.forced_trims: list[int] = []  # the events at which a full GPU made PyTorch release its cache
        self.room_bytes: int | None = None  # the pool and the free memory together, at the last failed allocation
        self.retried = False  # whether a failed allocation was followed at once by a smaller one

        self._reserved = self.recorded.segments
        self._pool_numbers: dict[tuple[int, ...], int] = {DEFAULT_POOL: 0}
        self._known_stacks: dict[tuple[Any, ...], tuple[int, str]] = {}  # the place in `stacks` and the line

        # A block that another stream still uses is free only later, but a history may leave that entry out.
        actions = {entry["action"] for entry in entries}
        self._frees = next((name for name in ("free_completed", "free") if name in actions), "free_requested")
        events = [entry for entry in entries if entry["action"] in ("alloc", self._frees)]
        changes = [entry for entry in entries if entry["action"] in GROWS or entry["action"] in SHRINKS]

        self.first_segments = self._start(self._undo(segments, changes), self._earlier_blocks(segments, events))
        self.earlier = len(self.trace)  # how many of the trace's first blocks were allocated before the history
        self._read(entries, events, [segment for segment in segments if self._pool_number(segment)])
        if not rules.straddles:
            self._note_addresses(changes)
        for end in sorted(step_ends):
            before = bisect_right(events, end, key=lambda entry: entry.get("time_us", math.inf))
            if before:
                self.trace.steps.append(self.earlier + before)

    def _read(self, entries: list[Entry], events: list[Entry], private_segments: list[Entry]) -> None:
        trace = self.trace
        reserved = self._reserved
        made = {entry["addr"]: index for index, entry in enumerate(entries) if entry["action"] == "segment_alloc"}
        for index, (entry, following) in enumerate(pairwise([*entries, {"action": "end"}])):
            action = entry["action"]
            if action == "alloc":
                home = entry
                if private_segments:  # up to PyTorch 2.11, only the final segments name their pools
                    segment = private_segments[bisect_right(private_segments, entry["addr"], key=by_address) - 1]
                    lies_in_it = 0 <= entry["addr"] - segment["address"] < segment["total_size"]
                    if lies_in_it and index > made.get(segment["address"], -1):
                        home = segment
                self._allocate(entry, self._pool_number(home))
            elif action == self._frees:
                trace.free(hex(entry["addr"]))
                self.recorded.used.append(reserved.total_bytes)
            elif action == "free_requested":
                if following["action"] != self._frees and (name := hex(entry["addr"])) in trace.unfreed:
                    trace.free_requested[trace.unfreed[name]] = len(trace)
            elif action in GROWS:
                _grow(reserved, entry)
            elif action in SHRINKS:
                self._release(entry, following)
            elif action == "oom":
                next_event = len(trace) - self.earlier
                if next_event < len(events) and _is_smaller_retry(entry, events[next_event]):
                    self.retried = True
                else:
                    self._fail(entry)

    def _allocate(self, entry: Entry, pool: int) -> None:
        size = _size(entry)
        stack, line = self._stack(entry.get("frames", ()))
        self.trace.allocate(hex(entry["addr"]), size, line if "frames" in entry else "", "", _stream(entry), pool)
        self.stack_of.append(stack)
        self.recorded.addresses.append(entry["addr"])
        self.recorded.block_bytes.append(self._rules.rounded(size))
        self.recorded.used.append(self._reserved.total_bytes)

    def _stack(self, frames: Sequence[Frame]) -> tuple[int, str]:
        """PyTorch makes one object of each frame, so a stack that was seen before is known by its frames' ids."""
        known = self._known_stacks
        ids = tuple(map(id, frames))
        if ids not in known:
            content = tuple(map(_frame_content, frames))
            if content not in known:
                known[content] = len(self.stacks), user_line(frames)
                self.stacks.append(frames)
            known[ids] = known[content]
        return known[ids]

    def _release(self, entry: Entry, following: Entry) -> None:
        """A release for lack of memory carries the stack of the request; one by `empty_cache` has another."""
        self._reserved.unmap(entry["addr"], _size(entry))
        if pool := self._pool_number(entry):
            self.trace.deleted_pools.setdefault(pool, len(self.trace))
        if following["action"] in SHRINKS:
            return  # the last of a series stands for it
        same_call = following["action"] in GROWS and "frames" in entry and entry["frames"] == following.get("frames")
        forced = same_call or following["action"] == "oom"
        (self.forced_trims if forced else self.trace.trims).append(len(self.trace))

    def _fail(self, entry: Entry) -> None:
        where = user_line(entry["frames"]) if "frames" in entry else ""
        free = _size(entry, "device_free") if "device_free" in entry else None
        self.trace.fail(_size(entry), where, stream=_stream(entry), free_bytes=free)
        self.room_bytes = None if free is None else self._reserved.total_bytes + free

    def _start(self, segments: list[FirstSegment], blocks: list[Entry]) -> list[FirstSegment]:
        """Put the earlier blocks at the head of the trace, and into their segments.

        Returns no segments if the two disagree, as when the recording stopped early or left entries out.
        """
        for segment in segments:
            self._reserved.add(segment.address, segment.size)
        starts = [segment.address for segment in segments]
        agree = True
        end = 0
        for block in blocks:
            index = bisect_right(starts, block["addr"]) - 1
            home = segments[index] if index >= 0 else FirstSegment(0, 0, small=False)
            self._allocate(block, home.pool)
            size = block.get("block_size") or self._rules.rounded(block["size"])
            home.blocks.append((block["addr"], size))
            home.small = block["size"] <= self._rules.shared_max
            agree = agree and end <= block["addr"] < block["addr"] + size <= home.address + home.size
            end = block["addr"] + size
        return segments if agree else []

    def _undo(self, final: list[Entry], changes: list[Entry]) -> list[FirstSegment]:
        """The pool's segments before the history."""
        segments = Segments()
        described = {segment["address"]: segment for segment in final}  # or by the entry that released it
        for segment in final:
            segments.add(segment["address"], _size(segment, "total_size"))
        for entry in reversed(changes):
            if entry["action"] in GROWS:
                segments.unmap(entry["addr"], _size(entry))
            else:
                _grow(segments, entry)
                described[entry["addr"]] = entry
        first = []
        for address, size, _, _ in sorted(segments.reserved.values()):
            # A run of mapped pages that nothing describes is like its nearest neighbour.
            about = described.get(address) or described[min(described, key=lambda start: abs(start - address))]
            small = (
                about["segment_type"] == "small" if "segment_type" in about else size <= self._rules.medium_max_bytes
            )
            first.append(FirstSegment(address, size, small, _stream(about), self._pool_number(about)))
        return first

    def _earlier_blocks(self, final: list[Entry], events: list[Entry]) -> list[Entry]:
        """The blocks that the history frees before it allocates them, or never mentions, as entries."""
        first_events = {entry["addr"]: entry for entry in reversed(events)}
        blocks = [
            {"addr": address, "size": entry["size"], "stream": _stream(entry)}
            for address, entry in first_events.items()
            if entry["action"] != "alloc"
        ]
        allocated = {"active_allocated"}
        if self._frees != "free_requested" or not events:
            allocated |= {"active_pending_free", "active_awaiting_free"}
        for segment in final:
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] in allocated and address not in first_events:
                    blocks.append(_request_of(block) | {"addr": address, "stream": _stream(segment)})
                address += _size(block)
        return sorted(blocks, key=itemgetter("addr"))

    def _note_addresses(self, changes: list[Entry]) -> None:
        """Keep the segments' addresses up to the first release, after which the driver may give one again."""
        placed = [(segment.address, segment.size) for segment in reversed(self.first_segments)]
        for entry in takewhile(lambda entry: entry["action"] in GROWS, changes):
            placed.append((entry["addr"], entry["size"]))
        if any(address + size > following for (address, size), (following, _) in pairwise(sorted(placed))):
            return  # the history leaves releases out
        for address, size in placed:
            self.trace.placed.setdefault(size, []).append(address)

    def _pool_number(self, entry: Entry) -> int:
        """0, or the number of the private pool that an entry or a segment names."""
        name = tuple(entry.get("pool_id") or entry.get("segment_pool_id") or DEFAULT_POOL)
        return self._pool_numbers.setdefault(name, len(self._pool_numbers))


def _request_of(block: Entry) -> Entry:
    """The size and stack of the request that a block of the final segments serves."""
    about = (block.get("history") or [block])[0]  # up to PyTorch 2.0
    size = about.get("real_size", block.get("requested_size", block["size"]))
    request = {"size": size, "block_size": _size(block)}
    return request | {"frames": about["frames"]} if about.get("frames") else request


def _is_smaller_retry(failure: Entry, event: Entry) -> bool:
    same_call = bool(failure.get("frames")) and event.get("frames") == failure["frames"]
    return same_call and event["action"] == "alloc" and event["size"] < failure["size"]


def _stream(entry: Entry) -> int:
    return entry.get("stream", 0)


def _grow(segments: Segments, entry: Entry) -> None:
    """Add an entry's memory. Mapped pages join their neighbours; segments do not."""
    add = segments.map if entry["action"] in ("segment_map", "segment_unmap") else segments.add
    add(entry["addr"], _size(entry))


def _size(entry: Entry, key: str = "size") -> int:
    size = entry[key]
    if type(size) is not int or not 0 <= size <= MAX_BYTES:
        raise InputError("it holds a size that is not a count of bytes")
    return size
