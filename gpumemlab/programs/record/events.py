"""From the events that recorder.c wrote for one process to a trace and an account for each GPU."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from ...model.sizes import format_size
from ...model.trace import MAX_EVENTS, AccountRow
from .ledger import Ledger
from .lines import Stacks, kernel_name

# As in cuda.h.
MANAGED_TYPE = "2"
DEVICE = "1"
LOCALITY_DOMAIN = "6"
DEFAULT_STREAMS = "0", "1"
# As recorder.c writes them.
NO_POOL = "0"
UNKNOWN = "-1"

# By the state in the file's first line. Each completes a sentence after the process's name.
PROBLEMS = {
    "recording": "",
    "": "was not traced, because it could not write: is the disk full, or ulimit -f low?",
    "unwritable": "was traced only in part, because it could not write: is the disk full, or ulimit -f low?",
    "limit": f"was traced only in part, because it reached the limit of {MAX_EVENTS:,} events or 1 GiB.",
    "profiler": "was traced only in part, because its own profiler started, and CUPTI serves one tool at a time.",
    "taken": "was not traced, because another profiler holds CUPTI, which serves one tool at a time.",
    "unloadable": "was not traced, because CUPTI does not load: set GPUMEMLAB_CUPTI to the path of libcupti.so.",
    "no_start": "was not traced, because CUPTI does not start: set GPUMEMLAB_CUPTI to one of the driver's version.",
}


@dataclass(slots=True)
class Block:
    ledger: Ledger
    number: int  # in the ledger's trace
    cause: str
    where: str
    billed_bytes: int
    context: str  # the one whose end frees it, if any does
    references: int = 1  # memory from cuMemCreate lasts while it has a handle or a mapping

    def unbill(self) -> None:
        self.ledger.free(self.cause, self.where, self.billed_bytes)
        self.billed_bytes = 0

    def let_go(self) -> None:
        self.references -= 1
        if self.references == 0:
            self.unbill()
            self.ledger.trace.free(self.number)


def _is_locked(file: TextIO) -> bool:
    """The recorder locks its file for as long as its process lives."""
    try:
        os.lockf(file.fileno(), os.F_TEST, 0)
    except OSError as error:
        return isinstance(error, PermissionError | BlockingIOError)  # others: this disk has no locks
    return False


class Process:
    """Reads the file. Each line is given to the method `_on_KIND`, with its fields as text."""

    def __init__(self, path: Path, pid: str, pool_module: str = "") -> None:
        """What is allocated through the shared library `pool_module` belongs to a pool that was recorded too."""
        self.pid = pid
        self.name = f"Process {pid}"
        self.problem = PROBLEMS[""]
        self.ledgers: dict[int, Ledger] = defaultdict(Ledger)  # by GPU
        self.uuids: dict[int, str] = {}

        self._streams = dict.fromkeys(DEFAULT_STREAMS, 0)
        self._pools: dict[str, tuple[str, int | None]] = {}
        self._blocks: dict[str, Block] = {}  # by address
        self._handles: dict[str, Block] = {}
        self._mappings: dict[int, Block] = {}
        self._orphans: list[str] = []  # the addresses whose context has ended
        self._pool_module = pool_module

        with path.open(encoding="utf-8", errors="replace", newline="\n") as file:
            self.still_runs = _is_locked(file)  # asked first, as it may write more before it ends
            self.stacks = Stacks(file)
            file.seek(0)
            for line in file:
                kind, *fields = line[:-1].split("\t")
                handle = getattr(self, f"_on_{kind}", None)
                if handle and line.endswith("\n"):  # a kill may have cut the last
                    handle(*fields)

    def account(self, gpu: int) -> list[AccountRow]:
        """The rows to store with that GPU's trace."""
        ledger = self.ledgers[gpu]
        sentences = {"failure": ledger.failure, "partial": self.problem and f"{self.name} {self.problem}"}
        return ledger.rows() + [AccountRow(kind, 0, sentence) for kind, sentence in sentences.items() if sentence]

    def _place(self, stack: str, kernel: str) -> str:
        where = self.stacks.where(stack)
        return f"{kernel_name(kernel)} at {where}" if kernel else where

    def _on_state(self, state: str) -> None:
        self.problem = PROBLEMS[state.strip()]

    def _on_program(self, name: str) -> None:
        self.name = f"{name} (process {self.pid})"

    def _on_gpu(self, gpu: str, uuid: str) -> None:
        self.uuids[int(gpu)] = uuid

    def _on_measured(self, gpu: str, change: str, call: str, handle: str, stack: str, kernel: str) -> None:
        self.ledgers[int(gpu)].measured(int(change), call, handle, self._place(stack, kernel))

    def _on_limits(self, gpu: str, *limits: str) -> None:
        self.ledgers[int(gpu)].limits(*map(int, limits))

    def _on_pool(self, pool: str, kind: str, location: str, identifier: str) -> None:
        """A pool on the host has no GPU. A locality domain's identifier has its GPU in the lowest byte."""
        gpu = int(identifier) & 0xFF if location in (DEVICE, LOCALITY_DOMAIN) else None
        self._pools[pool] = kind, gpu

    def _resolve(self, allocator: str, current_gpu: str, pool: str) -> tuple[str, int | None]:
        """The allocator and GPU of a request. A pool on the host has no GPU."""
        kind, gpu = self._pools.get(pool, ("", int(current_gpu)))
        return ("managed", int(current_gpu)) if kind == MANAGED_TYPE else (allocator, gpu)

    def _on_alloc(
        self,
        allocator: str,
        current_gpu: str,
        pool: str,
        size: str,
        stream: str,
        stack: str,
        address: str,
        context: str,
    ) -> None:
        allocator, gpu = self._resolve(allocator, current_gpu, pool)
        if gpu is None or size == "0":
            return
        # These wait until the program allocates again, so that a cudaDeviceReset at its end hides no leak.
        while self._orphans:
            self._on_free(self._orphans.pop())
        ledger = self.ledgers[gpu]
        where = self.stacks.where(stack)
        in_pool = self._pool_module and self._pool_module in self.stacks.native[stack]
        cause = "pool" if in_pool else "allocations"
        billed_bytes = 0 if allocator == "managed" else int(size)  # which is on the GPU only while it is used there
        outlives_context = pool != NO_POOL or allocator == "async"
        block = Block(ledger, len(ledger.trace.ids), cause, where, billed_bytes, "" if outlives_context else context)
        if allocator == "virtual":
            self._handles[address] = block
        else:
            self._on_free(address)  # a CUDA graph frees blocks without a call that the recorder sees
            self._blocks[address] = block
        ledger.trace.allocate(block.number, int(size), where, allocator, self._stream(stream))
        ledger.allocate(cause, where, billed_bytes)

    def _on_failed(
        self, allocator: str, current_gpu: str, pool: str, size: str, stream: str, stack: str, free: str
    ) -> None:
        allocator, gpu = self._resolve(allocator, current_gpu, pool)
        if gpu is None:
            return
        ledger = self.ledgers[gpu]
        where = self.stacks.where(stack)
        ledger.trace.fail(int(size), where, allocator, self._stream(stream), None if free == UNKNOWN else int(free))
        if self._pool_module and self._pool_module not in self.stacks.native[stack]:
            ledger.failure = f"Out of memory outside the pool, for {format_size(int(size))} at {where}."

    def _on_failed_call(self, gpu: str, call: str, stack: str, kernel: str) -> None:
        self.ledgers[int(gpu)].failure = f"Out of memory in {call}: {self._place(stack, kernel)}."

    def _on_free(self, address: str) -> None:
        """Ignores the null pointer, a second free and another process's memory."""
        if block := self._blocks.pop(address, None):
            block.let_go()

    def _on_release(self, handle: str) -> None:
        if block := self._handles.get(handle):
            block.let_go()

    def _on_retain(self, handle: str) -> None:
        if block := self._handles.get(handle):
            block.references += 1

    def _on_map(self, address: str, handle: str) -> None:
        """Handles that were imported, or are of the host's memory, are unknown here."""
        if block := self._handles.get(handle):
            block.references += 1
            self._mappings[int(address)] = block

    def _on_unmap(self, address: str, size: str) -> None:
        unmapped = range(int(address), int(address) + int(size))
        for start in list(self._mappings):
            if start in unmapped:
                self._mappings.pop(start).let_go()

    def _on_context_ends(self, context: str) -> None:
        for address, block in self._blocks.items():
            if block.context == context:
                block.unbill()
                self._orphans.append(address)

    def _stream(self, handle: str) -> int:
        """Streams are numbered from 1 as they appear."""
        return self._streams.setdefault(handle, len(self._streams) - 1)
