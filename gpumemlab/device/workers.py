"""Worker processes, and the session that holds a GPU for them.

A CUDA context that is made while another exists, or is still ending, has a largest block that is one page smaller.
So a session holds the GPU's lock for as long as any of its workers has a context, and each worker is gone before the
next one starts CUDA.
"""

from __future__ import annotations

import os
import pickle
import re
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from threading import Event, Thread, get_ident
from typing import Any, Self, TypeVar

from ..model.errors import Cancelled, Explained, InputError, RunError
from .allocators import Choice, allocator_class
from .backends import Startup
from .devices import DeviceInfo, require_cupy
from .lock import locked
from .messages import Failure, Request, receive, send
from .sharing import OwnProcesses

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
WATCH_SECONDS = 0.05
OUTPUT_CHARACTERS = 2000  # of a dead worker's output, its error has the last so many
IN_WORKER = "GPUMEMLAB_WORKER"
ALLOCATOR_SETTING = re.compile(
    r"""PYTORCH_\w*ALLOC_CONF | PYTORCH_NO_\w*MEMORY_CACHING | TORCH_CUDA_EXPANDABLE_\w+
    | CUPY_GPU_MEMORY_LIMIT | CUPY_ENABLE_UMP
    | CUDA_MODULE_(DATA_)?LOADING | CUDA_MANAGED_FORCE_DEVICE_ALLOC | CUDA_DEVICE_MAX_(COPY_)?CONNECTIONS
    | CUDA_SCALE_LAUNCH_QUEUES | CUDA_INJECTION64_PATH""",
    re.VERBOSE,
)


class TimedOut(RunError):
    """Whoever offers a way to raise the limit adds that to the message."""


def child_environment() -> dict[str, str]:
    """Return an environment in which a child imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


class Worker(Popen):
    """The caller's end of a worker process."""

    stdin: Any
    stdout: Any

    @property
    def alive(self) -> bool:
        return self.returncode is None

    def end(self) -> None:
        """Return once the process is gone, and its GPU memory with it."""
        with suppress(OSError), self:  # which closes the pipes, where a request may lie unread, and waits
            self.kill()  # on Windows, a virtual environment's launcher takes its interpreter with it


_holders: dict[tuple[int, str, int], Session] = {}


def _key(gpu: DeviceInfo) -> tuple[int, str, int]:
    return get_ident(), gpu.spec, gpu.ordinal


def open_session(gpu: DeviceInfo) -> Session | None:
    """Return the session of this thread that holds the GPU. Waiting for its lock would be waiting for ourselves."""
    return _holders.get(_key(gpu))


@dataclass(eq=False)
class Session:
    """One measurement's hold on a GPU: its lock, its deadline and its worker processes."""

    device: DeviceInfo
    allow_fill: bool = False
    timeout: float = TIMEOUT_SECONDS
    all_gpus: bool = False
    processes: int = 1  # so many workers start at once
    allocators: Iterable[Choice] = ()  # the workers import their libraries before the GPU is locked
    modules: Iterable[str] = ()  # and these too
    progress: Callable[[float, str], None] = lambda share, text: None
    cancel: Event | None = None

    def __post_init__(self) -> None:
        if IN_WORKER in os.environ:  # it would wait for the lock that its own caller holds
            raise InputError("a function in the worker must use the `gpu` that it is given, and cannot open another")
        require_cupy(self.device)
        self.startup: Startup | None = None
        self.versions: dict[str, str] = {}
        self.busy: str | None = None
        self.services: dict[str, Callable[..., Any]] = {"progress": self.progress, "lock": self.lock}  # for workers
        self._workers: list[Worker] = []
        self._spare: list[Worker] = []  # those without a context
        self._awaited: Worker | None = None
        self._held = ExitStack()

    def __enter__(self) -> Self:
        try:
            self.restart_clock()
            self._output = self._held.enter_context(TemporaryFile("a+b", buffering=0))
            ended = Event()
            self._held.callback(ended.set)
            Thread(target=self._watch, args=[ended], daemon=True).start()
            self.prepare(self.processes)  # others can have the GPU meanwhile
            gpus = self.device.siblings() if self.all_gpus else [self.device]
            for gpu in sorted(gpus, key=lambda gpu: gpu.spec):  # in one order, or two runs could wait for each other
                self.lock(gpu)
            self.restart_clock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._held:
            for worker in self._workers:
                worker.end()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(gpu, *arguments)`, from a GPU that nothing has used."""
        worker = self.open_worker()
        try:
            return self.call(worker, function, *arguments)
        finally:
            if self.device.simulated and worker.alive:  # its whole state is one object, so the process can serve again
                self._spare.append(worker)
            else:
                worker.end()

    def prepare(self, processes: int) -> None:
        """Start the workers of the next calls to `run`, so that their imports overlap."""
        libraries = [allocator_class(each).module for each in self.allocators]
        modules = ["gpumemlab.device.backends.cuda", *libraries, *self.modules]
        if self.device.simulated:
            processes = 1
            modules = []
        starting = [self._start(modules) for _ in range(processes - len(self._spare))]
        for worker in starting:
            self._answer(worker)  # it says when it is ready
            self._spare.append(worker)

    def open_worker(self) -> Worker:
        """Return a worker with a new context. An earlier one is still there only beside an open handle."""
        self.prepare(1)
        own = OwnProcesses()
        for earlier in self._workers:
            if earlier.alive and earlier not in self._spare:
                own.add(earlier.pid, self.device)
        worker = self._spare.pop()
        startup, self.versions, self.busy = self.call(worker, None, self.device, self.allow_fill, own)
        self.startup = self.startup or startup
        return worker

    def call(self, worker: Worker, function: Callable[..., Any] | None, /, *arguments: Any, **keywords: Any) -> Any:
        """Return `function(gpu, ...)` from a worker. Without a function, the worker opens its GPU."""
        with suppress(OSError):  # a dead worker is reported below
            send(worker.stdin, (function, arguments, keywords))
        return self._answer(worker)

    def lock(self, gpu: DeviceInfo) -> None:
        """Hold a GPU until the session ends."""

        def waiting() -> None:
            self.restart_clock()
            self._check_limits()
            self.progress(0, "waiting for another run on this GPU")

        if not open_session(gpu):
            if gpu.uuid:
                self._held.enter_context(locked(gpu, waiting))
            _holders[_key(gpu)] = self
            self._held.callback(_holders.pop, _key(gpu))
        if open_session(gpu) is not self:  # on the simulator too, so that a notebook written there also runs on a GPU
            raise InputError(
                f"an open `with gpumemlab.gpu()` block holds {gpu.name}, and this needs the GPU to itself: "
                "move it out of that block"
            )

    def alone(self) -> bool:
        """Return whether the last worker had the GPU to itself."""
        return not self.busy

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self.timeout

    def take_output(self) -> str:
        """Return what the workers have printed since the last time."""
        self._output.seek(0)
        content = self._output.read()
        self._output.truncate(0)
        return content.decode(errors="replace")

    def _start(self, modules: list[str]) -> Worker:
        # Without the user's allocator settings, what is measured is the GPU's and not this shell's.
        variables = {name: text for name, text in child_environment().items() if not ALLOCATOR_SETTING.fullmatch(name)}
        worker = Worker(
            [sys.executable, "-Pu", "-m", "gpumemlab.device.worker_main", str(os.getpid()), *modules],
            stdin=PIPE,
            stdout=PIPE,
            stderr=self._output,
            env=variables | {"OPENBLAS_NUM_THREADS": "1", IN_WORKER: "1"},
        )
        self._workers.append(worker)
        return worker

    def _answer(self, worker: Worker) -> Any:
        """Serve the worker until it has answered. If that is cut short, nobody can say what it did, so it is ended."""
        try:
            while isinstance(reply := self._receive(worker), Request):
                send(worker.stdin, self._serve(*reply))
        except BaseException:
            worker.end()
            raise
        if not isinstance(reply, Failure):
            return reply
        if not reply.context_works:
            worker.end()
        raise reply.error_with_traceback()

    def _serve(self, service: str, arguments: tuple[Any, ...]) -> Any:
        if service not in self.services:
            return InputError(f"gpu.{service} cannot be used within an experiment: use it in `with gpumemlab.gpu()`")
        try:
            return self.services[service](*arguments)
        except Explained as error:
            return error

    def _receive(self, worker: Worker) -> Any:
        self._awaited = worker
        try:
            return receive(worker.stdout)
        except (EOFError, pickle.UnpicklingError):
            death = f"the worker process died with exit code {worker.wait()}."
            output = self.take_output().partition("Extension modules:")[0]  # with which faulthandler ends
            raise RunError(f"{death}\n{output[-OUTPUT_CHARACTERS:]}".strip()) from None
        finally:
            self._awaited = None
            self._check_limits()  # if the watch ended the worker, this is the error to give

    def _watch(self, ended: Event) -> None:
        """End a worker that is awaited past the deadline or a cancel, as a read from its pipe has no timeout."""
        while not ended.wait(WATCH_SECONDS):
            try:
                self._check_limits()
            except (Cancelled, TimedOut):
                if worker := self._awaited:
                    worker.kill()

    def _check_limits(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise Cancelled from None
        if time.monotonic() > self._deadline:
            raise TimedOut(f"the measurement timed out after {self.timeout:g} s") from None
