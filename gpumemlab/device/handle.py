"""The handle: the one interface to a GPU, for experiments, users' functions and users' allocators."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from inspect import getmembers
from itertools import count
from operator import index
from typing import Any

from ..model.errors import Disturbed, InputError, OutOfMemory, RunError, Skipped
from ..model.rules import Rules
from ..model.schema import dashed, known_name
from ..model.sizes import MAX_BYTES, parse_count, parse_size
from ..model.trace import Trace
from .allocators import HEAP, Allocator, Choice, allocator_class, is_failed_allocation
from .backends import Backend
from .devices import DeviceInfo
from .probes.largest import take_largest
from .sharing import DISTURBED, retry_if_disturbed

FAILED = -1  # the serial number of a block that could not be allocated
MAX_THREADS = 4_194_304
MAX_STREAMS = 1024
LIMITS = "heap", "stack"
_serial_numbers = count(secrets.randbits(48))  # so that one worker's block is never taken for another's


@dataclass(slots=True, unsafe_hash=True)
class Block:
    address: int
    size: int
    allocator: str
    stream: int
    serial: int


@dataclass(frozen=True)
class Run:
    """What `gpu.run` found."""

    value: Any
    used_bytes: int  # the fall in free memory
    seconds: float | None  # None on the simulator


class GPU:
    """A GPU, real or simulated. A size is a number of bytes, or text such as "1.5 GiB".

    An allocator is a name or a subclass of `gpumemlab.Allocator`. Left out, it is "malloc", or within a `scope` that
    scope's.
    """

    def __init__(self, backend: Backend, allocator: Choice = "malloc") -> None:
        self._describe(backend.device)
        self._backend = backend
        self.allocator = allocator
        self.startup = backend.startup
        self.total_bytes = backend.startup.total_bytes
        self._classes: dict[Choice | None, type[Allocator]] = {}
        self._instances: dict[str, Allocator] = {}
        self._lenders: list[GPU] = []  # the handles from which the allocators without a model take their memory
        self._allocated: dict[int, Block] = {}  # by serial number
        # Each block when it is allocated and again when it is freed, and None for a trim.
        # A Trace is made from these on demand, as keeping one would double the cost of a call.
        self._events: list[Block | None] = []
        self._start_bytes = self.backend.free_memory(allocator_class(allocator).host)

    def _describe(self, device: DeviceInfo) -> None:
        self.device = device
        self.name = device.name
        self.simulated = device.simulated
        self.origin = device.origin

    @property
    def backend(self) -> Backend:
        """The context, made current if the process has several."""
        if self._backend.peers:
            self._backend.select()
        return self._backend

    @property
    def allocators(self) -> list[str]:
        """The names of the allocators that this GPU offers."""
        return self.device.allocators()

    @property
    def ordinals(self) -> list[int]:
        """The N of cuda:N for each GPU of the machine, this one first."""
        ordinals = range(len(self.device.siblings()))
        return sorted(ordinals, key=lambda ordinal: ordinal != self.device.ordinal)

    # Blocks

    def allocate(self, size: float | str, allocator: Choice | None = None, stream: int = 0) -> Block:
        """Return a new block, or raise OutOfMemory. `stream` is 0 for the current stream, or a number for another."""
        # This is called in long loops, so the usual case avoids each call that it can.
        if type(size) is not int or not 0 < size <= MAX_BYTES:
            size = positive_size(size)
        backend = self._backend
        if backend.peers:
            backend.select()
        kind = self._classes.get(allocator) or self._class(allocator)
        try:
            instance = self._instances.get(kind.name) or self._instance(kind)
            if not kind.host:
                backend.before_taking(size)
            if stream:
                with self.stream(stream):
                    address = instance.allocate(size)
            else:
                address = instance.allocate(size)
        except Exception as error:
            if not is_failed_allocation(error):
                raise
            self._events.append(Block(0, size, kind.name, stream, FAILED))
            raise OutOfMemory(size) from None
        serial = next(_serial_numbers)
        block = self._allocated[serial] = Block(index(address), size, kind.name, stream, serial)
        self._events.append(block)
        return block

    def try_allocate(self, size: float | str, allocator: Choice | None = None) -> Block | None:
        """Return a new block, or None if the allocation fails."""
        try:
            return self.allocate(size, allocator)
        except OutOfMemory:
            return None

    def fits(self, size: float | str, allocator: Choice | None = None) -> bool:
        """Allocate a block and free it again, and return whether that worked."""
        block = self.try_allocate(size, allocator)
        if block:
            self.free(block)
        return bool(block)

    def free(self, blocks: Block | Iterable[Block]) -> None:
        """Free one block or several. All are checked before any is freed."""
        chosen = list(blocks) if isinstance(blocks, Iterable) else [blocks]
        if not all(isinstance(block, Block) for block in chosen):
            raise InputError(f"free takes the blocks that allocate gave, not {blocks!r:.60}")
        allocated = {block.serial for block in chosen if block.serial in self._allocated}
        if len(allocated) < len(chosen):
            raise InputError("a block is already freed, is listed twice, or is another handle's")
        backend = self.backend
        in_heap = []
        for block in chosen:
            block = self._allocated.pop(block.serial)
            if block.allocator == HEAP:
                in_heap.append(block.address)
            else:
                self._instances[block.allocator].free(block.address)
                self._events.append(block)
        if in_heap:
            backend.heap_free(in_heap)

    def free_all(self) -> None:
        """Free every block of this handle, and trim."""
        self.free(reversed(self.blocks))
        self.trim()

    def trim(self) -> None:
        """Make the allocators that were used give back what they have cached."""
        self._backend.select()
        for instance in self._instances.values():
            instance.trim()
        for lender in self._lenders:
            lender.trim()
        self._events.append(None)

    @property
    def blocks(self) -> list[Block]:
        """The blocks that are allocated now."""
        return list(self._allocated.values())

    @property
    def trace(self) -> Trace:
        """The allocations, frees, failed allocations and trims so far."""
        trace = Trace(device=self.device.spec)
        ids: dict[int, int] = {}
        for block in self._events:
            if block is None:
                trace.trims.append(len(trace))
            elif block.serial == FAILED:
                trace.fail(block.size, allocator=block.allocator, stream=block.stream)
            else:
                number = ids.setdefault(block.serial, len(ids))  # from 0, as people see it in a CSV or a page map
                if number in trace.unfreed:
                    trace.free(number)
                else:
                    trace.allocate(number, block.size, allocator=block.allocator, stream=block.stream)
        return trace

    def play(self, trace: Trace, allocator: Choice | None = None) -> tuple[list[int], list[int]]:
        """Make a trace's allocations and frees. Return each block's address, and the memory used after each event."""
        start = self.free_memory(allocator)
        blocks = []
        used = []
        for allocates, number in trace.events():
            if allocates:
                blocks.append(self.allocate(trace.sizes[number], allocator))
            else:
                self.free(blocks[number])
            used.append(start - self.free_memory(allocator))
        return [block.address for block in blocks], used

    @contextmanager
    def scope(self, allocator: Choice = "malloc", checked: bool = True) -> Iterator[GPU]:
        """Give a handle whose default is this allocator, and all of whose memory is freed at the end.

        With `checked`, free memory must then be back at its start, or else the readings count as disturbed.
        """
        self.require(allocator)
        scope = GPU(self.backend, allocator)
        try:
            yield scope
        finally:
            scope._close()
        if checked and scope.used_memory():
            raise Disturbed(DISTURBED)

    def _close(self) -> None:
        self.free_all()
        self._instances.clear()
        for lender in self._lenders:  # with it goes the memory that an allocator never gave back
            lender._close()

    # Readings

    def free_memory(self, allocator: Choice | None = None, *, on: int | str | None = None) -> int:
        """Return the free bytes that the driver reports, or the host's for "pinned". `on` is one of `ordinals`."""
        if on is not None:
            return self.peer(on).free_memory(allocator)
        kind = self._class(allocator)
        if kind.frees_at_sync:
            self.synchronize()
        return self.backend.free_memory(kind.host)

    def used_memory(self) -> int:
        """Return the fall in free memory since this handle or scope began."""
        return self._start_bytes - self.free_memory()

    def largest_block(self, allocator: Choice | None = None) -> int:
        """Return the largest request that would succeed now, to the byte, after a `trim`."""
        kind = self._class(allocator)
        if not kind.may_fill:
            raise Skipped(f"taking all the {kind.name} memory there is could stall the machine")
        self.require_fill()
        self.trim()

        def measure() -> int:
            with self.scope(kind) as scope:
                return take_largest(scope).size

        return retry_if_disturbed(self, measure)

    def rules(self, allocator: Choice | None = None) -> Rules:
        """Return the allocator's granularity, page size and other rules, measured in a process of their own."""
        kind = allocator_class(allocator or self.allocator)
        if not kind.has_model:
            raise Skipped(f"there is no model of {kind.name}: measure its costs with gpumemlab.allocation_sweep")
        return self._backend.ask_caller("rules", kind, {})

    def least_heap(self, size: float | str, threads: int | str = 1) -> int:
        """Return the smallest heap limit at which each thread gets its block, tried in processes of their own."""
        return self._backend.ask_caller("least_heap", positive_size(size), _threads(threads))

    # Kernels

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Run:
        """Call `function(gpu, ...)` in the worker process, where it may use CuPy, PyTorch or RMM on a real GPU."""
        self.synchronize()
        before = self.backend.free_memory()
        start = time.perf_counter()
        value = function(self, *arguments, **keywords)
        self.synchronize()
        seconds = None if self.simulated else time.perf_counter() - start
        return Run(value, before - self.backend.free_memory(), seconds)

    def synchronize(self) -> None:
        """Wait for all work on the GPU."""
        self.backend.synchronize()

    def stream(self, number: int) -> AbstractContextManager[Any]:
        """Return the stream of this number, for a `with` block. On a real GPU it is a `cupy.cuda.Stream`."""
        if number not in range(MAX_STREAMS):
            raise InputError(f"a stream is a number from 0 to {MAX_STREAMS - 1}, not {number!r:.60}")
        return self.backend.stream(number)

    def limit(self, name: str) -> int:
        """Return the "heap" limit, or the "stack" limit of each thread."""
        return self.backend.limit(known_name("limit", name, LIMITS))

    def set_limit(self, name: str, size: float | str) -> int:
        """Set a limit, and return it as the driver rounded it."""
        name = known_name("limit", name, LIMITS)
        if name == "heap" and self._backend.heap_exists:
            raise RunError("the heap limit cannot change after a kernel has called malloc: set it first")
        self.backend.set_limit(name, positive_size(size))
        return self.limit(name)

    def launch(self, calls_malloc: bool = False) -> None:
        """Run an empty kernel, from a module without or with a call to malloc."""
        self.backend.launch(calls_malloc)

    def malloc_in_kernel(self, size: float | str, threads: int | str = 1, in_order: bool = False) -> list[Block]:
        """Have each thread call malloc once, and return the blocks of those that got one."""
        size = positive_size(size)
        addresses = self.backend.heap_allocate(_threads(threads), size, in_order)
        self._backend.heap_exists = True
        blocks = [Block(address, size, HEAP, 0, next(_serial_numbers)) for address in addresses]
        self._allocated |= {block.serial: block for block in blocks}
        return blocks

    def plan_fft(self, length: int, batch: int, keep: bool = False) -> int:
        """Return the workspace of a complex64 cuFFT plan, in bytes. With `keep` it stays allocated."""
        return self.backend.plan_fft(length, batch, keep)

    # Other GPUs and other processes

    def peer(self, ordinal: int | str) -> GPU:
        """Return a handle on one of `ordinals`."""
        devices = {f"cuda:{device.ordinal}": device for device in self.device.siblings()}
        number = dashed(ordinal).removeprefix("cuda:")
        return GPU(self._backend.peer(devices[known_name("GPU", f"cuda:{number}", devices)]))

    def alone(self) -> bool:
        """Return whether no other process can move free memory just now."""
        return self._backend.alone()

    def require_fill(self) -> None:
        """Raise Skipped where filling the GPU could harm someone. Ask before a loop that would fill it."""
        self._backend.require_fill()

    def require(self, allocator: Choice) -> None:
        """Raise Skipped unless the allocator can be used here, and import its library."""
        self._class(allocator)

    def progress(self, share: float, text: str) -> None:
        """Tell whoever waits for the measurement how far it is."""
        self._backend.ask_caller("progress", share, text)

    def _class(self, choice: Choice | None) -> type[Allocator]:
        if choice not in self._classes:
            kind = allocator_class(self.allocator if choice is None else choice)
            self.backend.require(kind)
            if self._classes.setdefault(kind.name, kind) is not kind:
                raise InputError(f"two allocators have the name {kind.name}: give each class its own `name`")
            self._classes[choice] = kind
        return self._classes[choice]

    def _instance(self, kind: type[Allocator]) -> Allocator:
        if kind.has_model:
            instance = self._backend.allocators[kind]
        else:
            instance = kind.__new__(kind)
            instance.gpu = GPU(self._backend)  # its own blocks are no part of this handle's trace
            self._lenders.append(instance.gpu)
            for name, value in getmembers(kind):  # `slabs = []` in the class must not outlive an instance's memory
                if isinstance(value, list | dict | set) and not name.startswith("__"):
                    setattr(instance, name, deepcopy(value))
            kind.__init__(instance)
        self._instances[kind.name] = instance
        return instance


def positive_size(value: object) -> int:
    size = parse_size(value)
    if not size:
        raise InputError("the size must be at least 1 byte")
    return size


def _threads(value: object) -> int:
    threads = parse_count(value)
    if not 1 <= threads <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS:,}, not {threads:,}")
    return threads
