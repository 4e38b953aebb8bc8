"""Watches PyTorch's and CuPy's pools, for both `record` and `trace`.

`trace` loads this file into the user's Python, which may be older and lack gpumemlab. So it imports only the standard
library and the library that it watches, and what it gives is plain data.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from traceback import walk_stack
from typing import Any

CUPY_POOL = "cupy-pool"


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

    An event is `(gpu, address, request)`. A free has no request. An allocation's is `(size, stack, allocator, stream,
    free_bytes)`, and its address is 0 if it failed. A free only appends: the garbage collector may make it anywhere.
    """

    def __init__(self, most_events: int) -> None:
        import cupy

        self.cuda = cupy.cuda
        self.stacks: dict[Any, Any] = {}
        self.starts_mid_run = False
        self._most_events = most_events
        self._recent: deque[Any] = deque()
        self._outlasting: dict[Any, Any] = {}  # the allocations before those that are not yet freed, by GPU and address
        self._forgetting = threading.RLock()

        class Hook(cupy.cuda.MemoryHook):
            name = f"gpumemlab-{id(self)}"
            malloc_postprocess = self._allocated
            free_postprocess = self._freed

        self.hook = Hook()

    def events(self) -> list[Any]:
        return [*self._outlasting.values(), *self._recent]

    def wrapped(self, allocate: Callable[[int], Any], allocator: str) -> Callable[[int], Any]:
        """An allocator that fires no hooks, made to record its blocks."""
        cuda = self.cuda
        freed = self._freed

        class WatchedMemory(cuda.UnownedMemory):  # type: ignore[name-defined]
            def __getattr__(self, name: str) -> Any:  # such as `prefetch` and `advise` of managed memory
                return getattr(self.original, name)

            def __del__(self) -> None:
                freed(self.device_id, self.ptr)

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
        stream = self.cuda.get_current_stream(device_id).ptr
        free_bytes = None
        if not mem_ptr:
            with suppress(self.cuda.runtime.CUDARuntimeError):  # the caller must get the first error, not this one
                free_bytes, _ = self.cuda.runtime.memGetInfo()
        self._recent.append((device_id, mem_ptr, (size, self._stack(), allocator, stream, free_bytes)))
        self._forget_the_oldest()

    def _freed(self, device_id: int, mem_ptr: int, **details: Any) -> None:
        self._recent.append((device_id, mem_ptr, None))

    def _stack(self) -> tuple[tuple[str, int, str], ...]:
        """The frames outside this file, innermost first. Equal stacks are one object."""
        stack = tuple(
            (frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in walk_stack(sys._getframe(1))
            if frame.f_code.co_filename != __file__
        )
        return self.stacks.setdefault(stack, stack)

    def _forget_the_oldest(self) -> None:
        """Bounds the memory of a long job."""
        with self._forgetting:
            while len(self._recent) > self._most_events:
                gpu, address, request = event = self._recent.popleft()
                if address and request:
                    self._outlasting[gpu, address] = event
                else:
                    self._outlasting.pop((gpu, address), None)
                self.starts_mid_run = True
