"""Watches what CuPy allocates, on every GPU and from any of its allocators."""

from __future__ import annotations

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import cupy

from ...model.trace import Trace
from ..analyse.readers.frames import Frame, blamed_frame, is_the_users, user_line
from ..analyse.readers.trace_cells import ALLOC, FREE, REFUSED
from ..analyse.sources import Source, Watched

POOL = "cupy-pool"


class Event(NamedTuple):
    op: str
    gpu: int
    address: int = 0
    size: int = 0
    where: str = ""
    allocator: str = ""
    stream: int = 0
    free_bytes: int | None = None


class _Watch(cupy.cuda.MemoryHook):
    """Only notes events as they come: a free can interrupt anything, from the garbage collector or another thread."""

    def __init__(self, watched: Watched) -> None:
        self.name = f"gpumemlab-{id(self)}"
        self.watched = watched
        self.events: list[Event] = []

    def malloc_postprocess(self, device_id: int, size: int, mem_ptr: int, **details: Any) -> None:
        self.requested(device_id, mem_ptr, size, POOL)

    def free_postprocess(self, device_id: int, mem_ptr: int, **details: Any) -> None:
        self.events.append(Event(FREE, device_id, mem_ptr))

    def requested(self, gpu: int, address: int, size: int, allocator: str) -> None:
        if not size:
            return
        stack = _stack()
        where, stream = user_line(stack), cupy.cuda.get_current_stream(gpu).ptr
        self.watched.frames[where] = blamed_frame(stack)
        if address:
            self.events.append(Event(ALLOC, gpu, address, size, where, allocator, stream))
        else:
            self.events.append(Event(REFUSED, gpu, 0, size, where, allocator, stream, _free_bytes()))

    def wrapped(self, allocate: Callable[[int], Any]) -> Callable[[int], Any]:
        """For an allocator that fires no hooks. The block is handed on under an owner whose end we can see."""
        allocator = _model_of(allocate)

        def watched_allocate(size: int) -> Any:
            try:
                pointer = allocate(size)
            except (MemoryError, cupy.cuda.runtime.CUDARuntimeError):
                self.requested(cupy.cuda.runtime.getDevice(), 0, size, allocator)
                raise
            if not size:
                return pointer
            self.requested(pointer.device_id, pointer.ptr, size, allocator)
            owner = _Owner(pointer)
            weakref.finalize(owner, self.events.append, Event(FREE, pointer.device_id, pointer.ptr))
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(pointer.ptr, size, owner, pointer.device_id), 0)

        return watched_allocate


class _Owner:
    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer


@contextmanager
def watch(watched: Watched) -> Iterator[None]:
    hook, allocate = _Watch(watched), cupy.cuda.get_allocator()
    try:
        with hook, ExitStack() as stack:
            in_use = allocate if _fires_hooks(allocate) else hook.wrapped(allocate)
            if in_use is not allocate:
                stack.enter_context(_allocating_with(in_use))
            stack.callback(_note_a_change, in_use, watched)
            yield
    finally:
        for gpu, trace in _traces(hook.events).items():
            watched.sources[f"CuPy on cuda:{gpu}"] = Source(trace, POOL)


@contextmanager
def _allocating_with(allocate: Callable[[int], Any]) -> Iterator[None]:
    """Sets it for the process where it can, as `using_allocator` would forbid the watched code to set its own."""
    before = cupy.cuda.get_allocator()
    try:
        cupy.cuda.set_allocator(allocate)
    except ValueError:  # inside the caller's own using_allocator
        for_the_process = False
    else:
        for_the_process = True
    if not for_the_process:
        with cupy.cuda.using_allocator(allocate):
            yield
        return
    try:
        yield
    finally:
        if cupy.cuda.get_allocator() is allocate:
            cupy.cuda.set_allocator(before)


def _note_a_change(expected: Callable[[int], Any], watched: Watched) -> None:
    current = cupy.cuda.get_allocator()
    if current != expected and not _fires_hooks(current):
        watched.notes.append("CuPy's allocator was changed while recording, which hid its blocks: set it beforehand.")


def _fires_hooks(allocate: Callable[[int], Any]) -> bool:
    return isinstance(getattr(allocate, "__self__", None), cupy.cuda.MemoryPool)


def _model_of(allocate: Callable[[int], Any]) -> str:
    """Which of our allocators stands for one of CuPy's."""
    if isinstance(getattr(allocate, "__self__", None), cupy.cuda.MemoryAsyncPool):
        return "async"
    return {cupy.cuda.malloc_async: "async", cupy.cuda.malloc_managed: "managed"}.get(allocate, "malloc")


def _free_bytes() -> int | None:
    try:
        return cupy.cuda.runtime.memGetInfo()[0]
    except cupy.cuda.runtime.CUDARuntimeError:  # the caller must get the first error, not this one
        return None


def _stack() -> list[Frame]:
    """From the caller of this package outwards, as far as the first line of the user's."""
    stack: list[Frame] = []
    frame = inspect.currentframe()
    while frame:
        if frame.f_code.co_filename != __file__:
            stack.append({"filename": frame.f_code.co_filename, "line": frame.f_lineno, "name": frame.f_code.co_name})
            if is_the_users(frame.f_code.co_filename):
                break
        frame = frame.f_back
    return stack


def _traces(events: list[Event]) -> dict[int, Trace]:
    by_gpu: dict[int, Trace] = defaultdict(Trace)
    for event in list(events):
        trace, name = by_gpu[event.gpu], hex(event.address)
        if name in trace.live:  # for an allocation, this means that another thread freed the address unseen
            trace.free(name)
        if event.op == ALLOC:
            trace.allocate(name, event.size, event.where, event.allocator, event.stream)
        elif event.op == REFUSED:
            trace.refuse(event.size, event.where, event.allocator, event.stream, event.free_bytes)
    return {gpu: trace for gpu, trace in by_gpu.items() if trace or trace.refused}
