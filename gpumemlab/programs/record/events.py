"""From the events that recorder.c wrote for one process to a trace and an account for each GPU."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...model.sizes import format_size
from ...model.trace import MAX_EVENTS, AccountRow, Trace
from .ledger import Ledger
from .lines import Lines, kernel_name

# As in cuda.h.
MANAGED_TYPE, DEVICE, LOCALITY_DOMAIN = "2", "1", "6"
DEFAULT_STREAMS = "0", "1"
# As recorder.c writes them.
NO_POOL, UNKNOWN = "0", "-1"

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
    gpu: int
    number: int
    cause: str  # empty for managed memory, which is on the GPU only while it is used there
    context: str  # the one whose end frees it, if any does
    references: int = 1  # memory from cuMemCreate lasts while it has a handle or a mapping


class Process:
    """Reads the file. Each line is given to the method `_on_KIND`, with its fields as text."""

    def __init__(self, path: Path, pool_module: str | None = None) -> None:
        """What is allocated through the shared library `pool_module` belongs to a pool that was recorded too."""
        self.path = path
        self.pid = path.stem.partition("-")[0]
        self.name = f"Process {self.pid}"
        self.by_gpu: dict[int, Trace] = defaultdict(Trace)
        self.uuids: dict[int, str] = {}
        self.problem = PROBLEMS[""]
        self.notes: list[str] = []

        self.ledgers: dict[int, Ledger] = defaultdict(Ledger)
        self._streams = dict.fromkeys(DEFAULT_STREAMS, 0)
        self._pools: dict[str, tuple[str, int | None]] = {}
        self._blocks: dict[str, Block] = {}  # by address
        self._handles: dict[str, Block] = {}
        self._mappings: dict[int, Block] = {}
        self._orphans: list[Block] = []  # those whose context has ended
        self._pool_module = pool_module

        self._name_stacks()
        for kind, *fields in self._lines():
            if handle := getattr(self, f"_on_{kind}", None):
                handle(*fields)

    def still_runs(self) -> bool:
        """The recorder locks its file for as long as its process lives."""
        with self.path.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except OSError as error:
                return isinstance(error, PermissionError | BlockingIOError)  # others: this disk has no locks
        return False

    def account(self, gpu: int) -> list[AccountRow]:
        """The rows to store with that GPU's trace."""
        ledger = self.ledgers[gpu]
        sentences = {"failure": ledger.failure, "partial": self.problem and f"{self.name} {self.problem}"}
        return ledger.rows() + [AccountRow(kind, 0, sentence) for kind, sentence in sentences.items() if sentence]

    def _lines(self, *kinds: str) -> Iterator[list[str]]:
        with self.path.open(encoding="utf-8", errors="replace", newline="\n") as file:
            for line in file:
                if line.startswith(kinds or "") and line.endswith("\n"):  # a kill may have cut the last
                    yield line[:-1].split("\t")

    def _name_stacks(self) -> None:
        native, python = {}, {}
        for kind, stack, *fields in self._lines("native", "python"):
            if kind == "native":
                native[stack] = list(zip(fields[::2], map(int, fields[1::2]), strict=True))
            else:
                python[stack] = list(zip(fields[::3], fields[1::3], fields[2::3], strict=True))
        lines = Lines(native.values())
        self._where = defaultdict(str)
        self._in_pool = set()
        for stack, addresses in native.items():
            self._where[stack] = lines.where(addresses, python.get(stack, ()))
            if self._pool_module and any(self._pool_module in module for module, _ in addresses):
                self._in_pool.add(stack)
        if lines.without_lines:
            modules = ", ".join(sorted(lines.without_lines))
            self.notes.append(f"To see files and lines in {modules}, build with -g, and have binutils installed.")

    def _place(self, stack: str, kernel: str) -> str:
        return f"{kernel_name(kernel)} at {self._where[stack]}" if kernel else self._where[stack]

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
        self._free_orphans()
        trace, where = self.by_gpu[gpu], self._where[stack]
        cause = "pool" if stack in self._in_pool else "allocations"
        if allocator == "managed":
            cause = ""
        outlives_context = pool != NO_POOL or allocator == "async"
        block = Block(gpu, len(trace.ids), cause, "" if outlives_context else context)
        if allocator == "virtual":
            self._handles[address] = block
        else:
            self._on_free(address)  # a CUDA graph frees blocks without a call that the recorder sees
            self._blocks[address] = block
        trace.allocate(block.number, int(size), where, allocator, self._stream(stream))
        if cause:
            self.ledgers[gpu].allocate(cause, where, int(size))

    def _on_failed(
        self, allocator: str, current_gpu: str, pool: str, size: str, stream: str, stack: str, free: str
    ) -> None:
        allocator, gpu = self._resolve(allocator, current_gpu, pool)
        where = self._where[stack]
        if gpu is not None:
            free_bytes = None if free == UNKNOWN else int(free)
            self.by_gpu[gpu].fail(int(size), where, allocator, self._stream(stream), free_bytes)
            if self._pool_module and stack not in self._in_pool:
                self.ledgers[gpu].failure = f"Out of memory outside the pool, for {format_size(int(size))} at {where}."

    def _on_failed_call(self, gpu: str, call: str, stack: str, kernel: str) -> None:
        self.ledgers[int(gpu)].failure = f"Out of memory in {call}: {self._place(stack, kernel)}."

    def _on_free(self, address: str) -> None:
        """Ignores the null pointer, a second free and another process's memory."""
        self._let_go(self._blocks.pop(address, None))

    def _on_release(self, handle: str) -> None:
        self._let_go(self._handles.get(handle))

    def _on_retain(self, handle: str) -> None:
        if handle in self._handles:
            self._handles[handle].references += 1

    def _on_map(self, address: str, handle: str) -> None:
        """Handles that were imported, or are of the host's memory, are unknown here."""
        if handle in self._handles:
            self._on_retain(handle)
            self._mappings[int(address)] = self._handles[handle]

    def _on_unmap(self, address: str, size: str) -> None:
        unmapped = range(int(address), int(address) + int(size))
        for start in [start for start in self._mappings if start in unmapped]:
            self._let_go(self._mappings.pop(start))

    def _on_context_ends(self, context: str) -> None:
        for address in [address for address, block in self._blocks.items() if block.context == context]:
            self._orphans.append(self._blocks.pop(address))
            self._unbill(self._orphans[-1])

    def _free_orphans(self) -> None:
        """This waits until the program allocates again, so that a cudaDeviceReset at its end hides no leak."""
        while self._orphans:
            block = self._orphans.pop()
            self.by_gpu[block.gpu].free(block.number)

    def _let_go(self, block: Block | None) -> None:
        if block:
            block.references -= 1
            if block.references == 0:
                self._unbill(block)
                self.by_gpu[block.gpu].free(block.number)

    def _unbill(self, block: Block) -> None:
        trace = self.by_gpu[block.gpu]
        if block.cause:
            self.ledgers[block.gpu].free(block.cause, trace.where[block.number], trace.sizes[block.number])

    def _stream(self, handle: str) -> int:
        """Streams are numbered from 1 as they appear."""
        return self._streams.setdefault(handle, len(self._streams) - 1)
