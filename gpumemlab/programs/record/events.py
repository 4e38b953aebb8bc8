"""From the driver calls that recorder.c wrote for one process to a trace for each GPU."""

from __future__ import annotations

import os
import struct
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from ...model.trace import Trace

# As in recorder.c.
NONE, MALLOC, MANAGED, ASYNC, CREATE, FREE, RELEASE, RETAIN, MAP, UNMAP, CONTEXT_ENDS, UNSIZED = range(12)
EVENT = struct.Struct("=6Q2iQ")
CHUNK_BYTES = 4096 * EVENT.size
UNKNOWN = 2**64 - 1

ALLOCATOR_OF = {MALLOC: "malloc", MANAGED: "managed", ASYNC: "async", CREATE: "virtual"}
LEGACY_STREAM = 1  # another handle for the default stream


@dataclass(slots=True)
class Block:
    trace: Trace
    number: int
    context: int | None = None  # the one whose end frees it
    references: int = 1  # memory from cuMemCreate lasts while it has a handle or a mapping


class Events:
    """Blocks are named by their numbers. Until `name_lines`, each one's `where` is the number of its stack."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.by_gpu: dict[int, Trace] = defaultdict(Trace)
        self.unsized: list[str] = []  # where CUDA arrays and graph nodes were made
        self.left_to_reset: list[Block] = []  # those that only the end of their context freed

        self._read_bytes = 0
        self._stacks: dict[int, str] = {}
        self._streams = {0: 0, LEGACY_STREAM: 0}
        self._held: dict[int, Block] = {}  # by address
        self._handles: dict[int, Block] = {}
        self._mappings: dict[int, Block] = {}
        self._orphans: list[int] = []  # addresses whose context has ended

    def read_finished_chunk(self) -> bool:
        """While the process runs, its last chunk is still being written."""
        return self.path.stat().st_size >= self._read_bytes + 2 * CHUNK_BYTES and self._read_chunk()

    def read_rest(self) -> None:
        while self._read_chunk():
            pass

    def still_written(self) -> bool:
        """The recorder locks its file for as long as its process lives."""
        with self.path.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                return isinstance(error, (PermissionError, BlockingIOError))  # others: this disk has no locks
        return False

    def stacks(self) -> list[int]:
        return list(self._stacks)

    def name_lines(self, lines: dict[int, str]) -> None:
        line_of = {number: lines[stack] for stack, number in self._stacks.items()}
        self.unsized = [line_of[number] for number in self.unsized]
        for trace in self.by_gpu.values():
            trace.where = [line_of[number] for number in trace.where]
            trace.refused = [replace(refusal, where=line_of[refusal.where]) for refusal in trace.refused]

    def _read_chunk(self) -> bool:
        with self.path.open("rb") as file:
            file.seek(self._read_bytes)
            chunk = file.read(CHUNK_BYTES)
        if len(chunk) < CHUNK_BYTES:
            return False
        self._read_bytes += CHUNK_BYTES
        for address, size, stream, context, stack, detail, gpu, status, op in EVENT.iter_unpack(chunk):
            if op == FREE:
                self._free(address)
            elif status:
                free_bytes = None if detail == UNKNOWN else detail
                self.by_gpu[gpu].refuse(size, self._stack(stack), ALLOCATOR_OF[op], self._stream(stream), free_bytes)
            elif op in ALLOCATOR_OF and size:
                self._allocate(op, address, size, stream, context, stack, self.by_gpu[gpu])
            elif op == CONTEXT_ENDS:
                self._orphans += [start for start, block in self._held.items() if block.context == context]
            elif op == UNSIZED:
                self.unsized.append(self._stack(stack))
            elif op != NONE:
                self._count_references(op, address, size, detail)
        return True

    def _allocate(self, op: int, address: int, size: int, stream: int, context: int, stack: int, trace: Trace) -> None:
        if self._orphans:
            self._free_orphans()
        if address in self._held:  # a CUDA graph frees its blocks without a call that the recorder sees
            self._free(address)
        number = len(trace.ids)
        trace.allocate(number, size, self._stack(stack), ALLOCATOR_OF[op], self._stream(stream))
        if op == CREATE:
            self._handles[address] = Block(trace, number)
        elif op == ASYNC:  # a pool outlives a context
            self._held[address] = Block(trace, number)
        else:
            self._held[address] = Block(trace, number, context)

    def _free(self, address: int) -> None:
        """Ignores the null pointer, a second free and another process's memory."""
        if block := self._held.pop(address, None):
            block.trace.free(block.number)

    def _free_orphans(self) -> None:
        """Done only when the program allocates again, so that a cudaDeviceReset at its end hides no leak."""
        for address in self._orphans:
            if address in self._held:
                self.left_to_reset.append(self._held[address])
                self._free(address)
        self._orphans = []

    def _count_references(self, op: int, address: int, size: int, handle: int) -> None:
        """Handles that were imported, or are of the host's memory, are unknown here."""
        if op == MAP and handle in self._handles:
            self._mappings[address] = self._handles[handle]
            self._handles[handle].references += 1
        elif op == RETAIN and address in self._handles:
            self._handles[address].references += 1
        elif op == RELEASE and address in self._handles:
            self._let_go(self._handles[address])
        elif op == UNMAP:
            for start in [start for start in self._mappings if address <= start < address + size]:
                self._let_go(self._mappings.pop(start))

    def _let_go(self, block: Block) -> None:
        block.references -= 1
        if block.references == 0 and block.number in block.trace.live:
            block.trace.free(block.number)

    def _stack(self, stack: int) -> str:
        if stack not in self._stacks:
            self._stacks[stack] = str(stack)
        return self._stacks[stack]

    def _stream(self, handle: int) -> int:
        """Streams are numbered from 1 as they appear."""
        if handle not in self._streams:
            self._streams[handle] = len(self._streams) - 1
        return self._streams[handle]
