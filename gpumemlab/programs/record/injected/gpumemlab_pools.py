"""Watches PyTorch's and CuPy's pools, for both `record` and `trace`.

`trace` loads this file into the user's Python, which may be older and lack gpumemlab. So it imports only the standard
library and the library that it watches, and what it gives is plain data.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

CUPY_POOL = "cupy-pool"
FREE_FIELDS = 2


class TorchHistory:
    """PyTorch's own memory history. One that the user keeps is only read, as restarting it would erase it."""

    def __init__(self, most_entries: int) -> None:
        import torch

        self.torch = torch
        self.most_entries = most_entries  # the history is a ring, which keeps the newest
        self.configure = torch.cuda.memory._record_memory_history
        self.is_ours = False

    def problem(self) -> str:
        """Why nothing can be recorded, if that is so."""
        if not self.torch.cuda.is_available():
            return "PyTorch sees no GPU, so its tensors were not recorded."
        backend = self.torch.cuda.get_allocator_backend()
        if backend != "native":
            return f"PyTorch keeps no history with the allocator {backend}, so its tensors were not recorded."
        return ""

    def start(self) -> None:
        self.torch.cuda.init()  # asking about the history before this crashes the process
        self.is_ours = not self.torch._C._cuda_isHistoryEnabled()
        if self.is_ours:
            self.configure(context="alloc", stacks="python", max_entries=self.most_entries)

    def snapshot(self) -> dict[str, Any]:
        return self.torch.cuda.memory._snapshot()

    def stop(self) -> None:
        if self.is_ours:
            self.configure(None)


class CupyHistory:
    """CuPy's allocations, which `with history.hook:` records for one thread.

    An allocation is `(gpu, address, size, stack, allocator, stream, free_bytes)`, with address 0 if it failed. A free
    is `(gpu, address)`. Events are only appended, as a free can interrupt anything, from the garbage collector.
    """

    def __init__(self, most_events: int) -> None:
        import cupy

        self.cupy = cupy
        self.events: list[tuple[Any, ...]] = []
        self.starts_mid_run = False
        self._most_events = self._forget_at = most_events
        self._forgetting = threading.RLock()
        self.stacks: dict[Any, Any] = {}

        self.hook = type("Hook", (cupy.cuda.MemoryHook,), {"name": f"gpumemlab-{id(self)}"})()
        self.hook.malloc_postprocess = self._allocated
        self.hook.free_postprocess = self._freed

    def wrapped(self, allocate: Callable[[int], Any], allocator: str) -> Callable[[int], Any]:
        """An allocator that fires no hooks, made to record its blocks."""
        cuda, events = self.cupy.cuda, self.events

        class WatchedMemory(cuda.UnownedMemory):  # type: ignore[name-defined]
            def __getattr__(self, name: str) -> Any:  # such as `prefetch` and `advise` of managed memory
                return getattr(self.original, name)

            def __del__(self) -> None:
                events.append((self.device_id, self.ptr))

        def watched_allocate(size: int) -> Any:
            try:
                pointer = allocate(size)
            except (MemoryError, cuda.runtime.CUDARuntimeError):
                self._allocated(cuda.runtime.getDevice(), size, 0, allocator)
                raise
            if not size:
                return pointer
            self._allocated(pointer.device_id, size, pointer.ptr, allocator)
            memory = WatchedMemory(pointer.ptr, size, pointer, pointer.device_id)
            memory.original = pointer.mem
            return cuda.MemoryPointer(memory, 0)

        return watched_allocate

    def _allocated(self, device_id: int, size: int, mem_ptr: int, allocator: str = CUPY_POOL, **details: Any) -> None:
        if not size:
            return
        stream = self.cupy.cuda.get_current_stream(device_id).ptr
        free_bytes = None if mem_ptr else self._free_bytes()
        self.events.append((device_id, mem_ptr, size, self._stack(), allocator, stream, free_bytes))
        if len(self.events) > self._forget_at:
            self._forget_older_half()

    def _freed(self, device_id: int, mem_ptr: int, **details: Any) -> None:
        self.events.append((device_id, mem_ptr))

    def _free_bytes(self) -> int | None:
        try:
            return self.cupy.cuda.runtime.memGetInfo()[0]
        except self.cupy.cuda.runtime.CUDARuntimeError:  # the caller must get the first error, not this one
            return None

    def _stack(self) -> tuple[tuple[str, int, str], ...]:
        """The frames outside this file, innermost first. Equal stacks are one object."""
        frames = []
        frame: Any = sys._getframe()
        while frame:
            if frame.f_code.co_filename != __file__:
                frames.append((frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
            frame = frame.f_back
        stack = tuple(frames)
        return self.stacks.setdefault(stack, stack)

    def _forget_older_half(self) -> None:
        """Bounds the memory of a long job. Of the older events, only the allocations that outlasted them stay."""
        with self._forgetting:
            older = self.events[: -self._most_events // 2]
            last_at = {event[:FREE_FIELDS]: event for event in older}  # by GPU and address
            allocated = [event for (_, address), event in last_at.items() if address and len(event) > FREE_FIELDS]
            self.events[: len(older)] = allocated
            self._forget_at = len(self.events) + self._most_events // 2
            self.starts_mid_run = True
