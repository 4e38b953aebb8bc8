"""One measurement's hold on a GPU: its turn, its deadline and its fresh processes."""

from __future__ import annotations

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self, TypeVar

from ..model.errors import Cancelled, RunError
from .base import Startup
from .process import Worker
from .targets import Target, require_cupy

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
TURN_SECONDS = 600.0
POLL_SECONDS = 0.02


class Session:
    def __init__(
        self,
        target: Target,
        *,
        allow_fill: bool = False,
        timeout: float = TIMEOUT_SECONDS,
        all_gpus: bool = False,
        processes: int = 1,
        preload: Iterable[str] = (),
        progress: Callable[[float, str], None] = lambda share, text: None,
        cancel: threading.Event | None = None,
    ) -> None:
        """`processes` workers start at once, so that their imports overlap; none has a context before its call."""
        require_cupy(target)
        self.target, self.allow_fill, self.progress = target, allow_fill, progress
        self._timeout, self._all_gpus, self._cancel = timeout, all_gpus, cancel or threading.Event()
        self._preload = [] if target.simulated else ["gpumemlab.devices.cuda", *preload]
        self._expected = 1 if target.simulated else processes
        self._workers: list[Worker] = []
        self._exits = ExitStack()
        self.startup: Startup | None = None
        self.versions: dict[str, str] = {}
        self.busy: str | None = None
        self.calls = 0

    def __enter__(self) -> Self:
        try:
            self._workers += [Worker(self._preload) for _ in range(self._expected)]
            self._deadline = time.monotonic() + self._timeout
            while not self._workers[0].ready:  # others can have the GPU meanwhile
                self._receive()
            if not self.target.simulated:
                for gpu in sorted(self.target.siblings() if self._all_gpus else [self.target], key=lambda g: g.spec):
                    self._take_turn(gpu)
            self._deadline = time.monotonic() + self._timeout
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exits:
            while self._workers:
                self._workers.pop().end()

    def fresh(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(device, *arguments)` on a device that nothing has used.

        On a GPU that takes a new process. The simulator has no state outside its object, so it keeps one.
        """
        self._workers = self._workers or [Worker(self._preload)]
        self.calls += 1
        try:
            while not self._workers[0].ready:
                self._receive()
            self._workers[0].send(((self.target, os.getpid(), self.allow_fill), function, arguments))
            while True:
                kind, value = self._receive()
                if kind == "done":
                    return value
                if kind == "error":
                    raise value
                if kind == "progress":
                    self.progress(*value)
                elif kind == "opened":
                    startup, self.versions, self.busy = value
                    self.startup = self.startup or startup
        finally:
            if not self.target.simulated:
                self._workers.pop(0).end()

    def alone(self) -> bool:
        """Whether the last worker had the GPU to itself."""
        return not self.busy

    def _receive(self) -> tuple[str, Any]:
        self._check_cancel()
        if time.monotonic() > self._deadline:
            raise RunError(f"the measurement timed out after {self._timeout:g} s; raise the timeout parameter")
        return self._workers[0].receive(POLL_SECONDS)

    def _check_cancel(self) -> None:
        if self._cancel.is_set():
            raise Cancelled

    def _take_turn(self, gpu: Target) -> None:
        from filelock import FileLock, Timeout

        lock = FileLock(Path(tempfile.gettempdir(), f"gpumemlab-{gpu.uuid}.lock"), mode=0o666)
        give_up = time.monotonic() + TURN_SECONDS
        while time.monotonic() < give_up:
            self._check_cancel()
            try:
                self._exits.enter_context(lock.acquire(timeout=0.25, poll_interval=POLL_SECONDS))
                return
            except Timeout:
                self.progress(0, "waiting for another run on this GPU")
            except OSError as error:
                raise RunError(f"cannot take the GPU's lock {lock.lock_file}: {error.strerror}") from None
        raise RunError(f"another gpumemlab run has held {gpu.uuid} for {TURN_SECONDS:.0f} s")
