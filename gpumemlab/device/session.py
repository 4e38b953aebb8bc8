"""One measurement's hold on a GPU: its turn, its deadline and its fresh processes."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, Self, TypeVar

from ..model.errors import Cancelled, InputError, RunError
from . import driver
from .base import Startup
from .process import Worker
from .sharing import Ours
from .targets import Target, require_cupy
from .turns import locked

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
WATCH_SECONDS = 0.05


class TimedOut(RunError):
    """Whoever offers a way to raise the limit adds that to the message."""


from .workers import _open_sessions  # noqa: E402

_holders: Any = _open_sessions


def _key(gpu: Target) -> tuple[int, str, int]:
    return threading.get_ident(), gpu.spec, gpu.ordinal


def holder_of(gpu: Target) -> Session | None:
    """The session of this thread that has the GPU's turn. Waiting for that turn would be waiting for ourselves."""
    return _holders.get(_key(gpu))


def _start_driver(no_device: None) -> None:
    driver.start()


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
        self._preload = [] if target.simulated else ["gpumemlab.device.cuda", *preload]
        self._processes = processes
        self._spare: list[Worker] = []
        self._kept: Worker | None = None
        self._used: Worker | None = None  # the last fresh one, which ends when the next has started the driver
        self._awaited: Worker | None = None
        self._gates, self._exits = ExitStack(), ExitStack()
        self.startup: Startup | None = None
        self.versions: dict[str, str] = {}
        self.busy: str | None = None
        self.calls = 0

    def __enter__(self) -> Self:
        try:
            self.restart_clock()
            ended = threading.Event()
            self._exits.callback(ended.set)
            threading.Thread(target=self._watch, args=[ended], daemon=True).start()
            self.prepare(self._processes)
            for worker in self._spare:  # others can have the GPU meanwhile
                self._await_ready(worker)
            gpus = self.target.siblings() if self._all_gpus else [self.target]
            for gpu in sorted(gpus, key=lambda gpu: gpu.spec):
                self.take_turn(gpu)
            self.restart_clock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        workers = [worker for worker in (self._used, self._kept, *self._spare) if worker]
        self._used, self._kept, self._spare = None, None, []
        with self._exits:
            with self._gates:
                for worker in workers:
                    worker.dismiss()
            for worker in workers:
                worker.end()

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self._timeout

    def prepare(self, processes: int) -> None:
        """Start the workers of the next calls to `fresh`. One serves the simulator, whose state is one object."""
        while len(self._spare) < (1 if self.target.simulated else processes):
            self._spare.append(Worker(self._preload))

    def take_turn(self, gpu: Target) -> None:
        """Held until the session ends."""

        def waiting() -> None:
            self._check_cancel()
            self.progress(0, "waiting for another run on this GPU")

        self._check_cancel()
        if holder_of(gpu):  # on the simulator too, so that a notebook written there also runs on a GPU
            raise InputError(
                f"an open `with gpumemlab.gpu()` block holds {gpu.name}, and this needs the GPU to itself: "
                "move it out of that block"
            )
        if not gpu.simulated:
            self._gates.enter_context(locked(gpu, "gate", waiting))
            if self._spare and gpu == self.target:
                self.restart_clock()
                self._ask(self._spare[0], None, _start_driver, ())
            self._exits.enter_context(locked(gpu, "lock", waiting))
        _holders[_key(gpu)] = self
        self._exits.callback(_holders.pop, _key(gpu))

    def fresh(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(device, *arguments)` on a device that nothing has used, which on a GPU takes a new process."""
        self.prepare(1)
        self.calls += 1
        worker = self._spare.pop(0)
        try:
            if self._used:
                self._used.dismiss()
                self._ask(worker, None, _start_driver, ())
                self._used.end()
                self._used = None
            answer = self._ask(worker, self._opening(), function, arguments)
        except BaseException:
            worker.end()
            raise
        if self.target.simulated:
            self._spare.append(worker)
        elif self._kept:  # whose readings must not include this worker's memory
            worker.end()
        else:
            self._used = worker
        return answer

    def kept(self, function: Callable[..., T], *arguments: Any) -> T:
        """`function(device, *arguments)` on one device that lasts from call to call."""
        opening = None
        if not self._kept:
            opening = self._opening()
            self.prepare(1)
            self._kept = self._spare.pop(0)
        if self._kept.answering:  # nobody can say what an interrupted call has done
            self._kept.kill()
            raise RunError("an earlier call did not finish, so its blocks are gone: run the `with` block again")
        return self._ask(self._kept, opening, function, arguments)

    def alone(self) -> bool:
        """Whether the last worker had the GPU to itself."""
        return not self.busy

    def _opening(self) -> tuple[Target, dict[str, Ours], bool]:
        """The arguments of the worker's `open_device`."""
        ours = {gpu.spec: Ours.this_process(gpu) for gpu in [self.target, *self.target.siblings()]}
        if self._kept:
            ours[self.target.spec] = ours[self.target.spec].with_worker(self._kept.pid)
        return self.target, ours, self.allow_fill

    def _ask(self, worker: Worker, opening: object, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        self._await_ready(worker)
        worker.send((opening, function, arguments))
        while True:
            kind, value = self._receive(worker)
            if kind == "done":
                return value
            if kind == "error":
                raise value
            if kind == "progress":
                self.progress(*value)
            elif kind == "opened":
                startup, self.versions, self.busy = value
                self.startup = self.startup or startup

    def _await_ready(self, worker: Worker) -> None:
        while not worker.ready:
            self._receive(worker)

    def _receive(self, worker: Worker) -> tuple[str, Any]:
        self._check_limits()
        self._awaited = worker
        try:
            return worker.receive()
        except RunError:
            self._check_limits()  # the watch may be what killed it
            raise
        finally:
            self._awaited = None

    def _watch(self, ended: threading.Event) -> None:
        """Kills a worker that is awaited past the deadline or a cancel, as a read from its pipe has no timeout."""
        while not ended.wait(WATCH_SECONDS):
            worker = self._awaited
            if worker and (self._cancel.is_set() or time.monotonic() > self._deadline):
                worker.kill()

    def _check_limits(self) -> None:
        self._check_cancel()
        if time.monotonic() > self._deadline:
            raise TimedOut(f"the measurement timed out after {self._timeout:g} s")

    def _check_cancel(self) -> None:
        if self._cancel.is_set():
            raise Cancelled
