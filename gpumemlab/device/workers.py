"""Worker processes, and the session that holds a GPU for them.

A CUDA context that is made while another exists, or is still ending, has a largest block that is one page smaller.
So a session holds the GPU's lock for as long as any of its workers has a context, and each worker is gone before the
next one starts CUDA.
"""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from ..model.errors import Cancelled, Explained, InputError, RunError, Skipped
from .allocators import Choice, allocator_class
from .backends.base import Startup
from .devices import DeviceInfo, require_cupy
from .handle import GPU
from .lock import locked
from .messages import SIMPLE_TYPES, receive, send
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
    return os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}


class Worker:
    """The caller's end of a worker process."""

    def __init__(self, modules: Iterable[str]) -> None:
        # Without the user's allocator settings, what is measured is the GPU's and not this shell's.
        variables = {name: text for name, text in child_environment().items() if not ALLOCATOR_SETTING.fullmatch(name)}
        self.output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-Pu", "-m", "gpumemlab.device.worker_main", str(os.getpid()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.output,
            env=variables | {"OPENBLAS_NUM_THREADS": "1", IN_WORKER: "1"},
        )
        self.started = False

    @property
    def alive(self) -> bool:
        return self.process.returncode is None

    def take_output(self) -> str:
        """Return what the process has printed since the last time."""
        self.output.seek(0)
        content = self.output.read()
        self.output.truncate(0)
        return content.decode(errors="replace")

    def end(self) -> None:
        """Return once the process is gone, and its GPU memory with it."""
        self.process.kill()  # on Windows, a virtual environment's launcher takes its interpreter with it
        self.process.wait()
        with suppress(OSError):  # it may hold a request that was never read
            self.process.stdin.close()


_open_sessions: dict[tuple[int, str, int], Session] = {}


def _key(gpu: DeviceInfo) -> tuple[int, str, int]:
    return threading.get_ident(), gpu.spec, gpu.ordinal


def open_session(gpu: DeviceInfo) -> Session | None:
    """Return the session of this thread that holds the GPU. Waiting for its lock would be waiting for ourselves."""
    return _open_sessions.get(_key(gpu))


@dataclass(eq=False)
class Session:
    """One measurement's hold on a GPU: its lock, its deadline and its worker processes."""

    device: DeviceInfo
    allow_fill: bool = False
    timeout: float = TIMEOUT_SECONDS
    all_gpus: bool = False
    processes: int = 1  # so many workers start at once
    allocators: Iterable[Choice] = ()  # they import the libraries of these before the GPU is locked
    progress: Callable[[float, str], None] = lambda share, text: None
    cancel: threading.Event | None = None

    def __post_init__(self) -> None:
        if IN_WORKER in os.environ:  # it would wait for the lock that its own caller holds
            raise InputError("a function in the worker must use the `gpu` that it is given, and cannot open another")
        require_cupy(self.device)
        self.startup: Startup | None = None
        self.versions: dict[str, str] = {}
        self.busy: str | None = None
        self.services: dict[str, Callable[..., Any]] = {"progress": self.progress, "lock": self.lock}  # for workers
        self._spare: list[Worker] = []
        self._opened: list[Worker] = []
        self._awaited: Worker | None = None
        self._locks, self._workers = ExitStack(), ExitStack()

    def __enter__(self) -> Self:
        try:
            self.restart_clock()
            ended = threading.Event()
            self._locks.callback(ended.set)
            threading.Thread(target=self._watch, args=[ended], daemon=True).start()
            self.prepare(self.processes)
            for worker in self._spare:  # others can have the GPU meanwhile
                self._await_start(worker)
            gpus = self.device.siblings() if self.all_gpus else [self.device]
            for gpu in sorted(gpus, key=lambda gpu: gpu.spec):  # in one order, or two runs could wait for each other
                self.lock(gpu)
            self.restart_clock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._locks:
            self._workers.close()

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
        modules = ["gpumemlab.device.backends.cuda", *(allocator_class(each).module for each in self.allocators)]
        if self.device.simulated:
            processes, modules = 1, []
        while len(self._spare) < processes:
            worker = Worker(modules)
            self._workers.enter_context(worker.output)
            self._workers.enter_context(worker.process)  # which closes its pipes
            self._workers.callback(worker.end)
            self._spare.append(worker)

    def open_worker(self) -> Worker:
        """Return a worker with a new context. An earlier one is still there only beside an open handle."""
        self.prepare(1)
        worker = self._spare.pop(0)
        self._await_start(worker)
        own = {gpu.spec: OwnProcesses.this_process(gpu) for gpu in self.device.siblings()}
        for earlier in self._opened:
            if earlier.alive:
                own[self.device.spec] = own[self.device.spec].with_worker(earlier.process.pid)
        self._opened.append(worker)
        startup, self.versions, self.busy = self.call(worker, None, self.device, self.allow_fill, own)
        self.startup = self.startup or startup
        return worker

    def call(self, worker: Worker, function: Callable[..., Any] | None, /, *arguments: Any, **keywords: Any) -> Any:
        """Return `function(gpu, ...)` from a worker. Without a function, the worker opens its GPU."""
        types = set(map(type, [*arguments, *keywords.values()]))
        simple = types <= SIMPLE_TYPES and getattr(function, "__module__", None) == GPU.__module__
        with suppress(OSError):  # a dead worker is reported below
            send(worker.process.stdin, (function, arguments, keywords), simple)
        return self._answer(worker)

    def lock(self, gpu: DeviceInfo) -> None:
        """Hold a GPU until the session ends."""

        def waiting() -> None:
            self.restart_clock()
            self._check_limits()
            self.progress(0, "waiting for another run on this GPU")

        holder = open_session(gpu)
        if holder is self:
            return
        if holder:  # on the simulator too, so that a notebook written there also runs on a GPU
            raise InputError(
                f"an open `with gpumemlab.gpu()` block holds {gpu.name}, and this needs the GPU to itself: "
                "move it out of that block"
            )
        if gpu.uuid:
            self._locks.enter_context(locked(gpu, waiting))
        _open_sessions[_key(gpu)] = self
        self._locks.callback(_open_sessions.pop, _key(gpu))

    def alone(self) -> bool:
        """Return whether the last worker had the GPU to itself."""
        return not self.busy

    def restart_clock(self) -> None:
        self._deadline = time.monotonic() + self.timeout

    def _await_start(self, worker: Worker) -> None:
        if not worker.started:
            self._answer(worker)
            worker.started = True

    def _answer(self, worker: Worker) -> Any:
        """Serve the worker until it has answered. If that is cut short, nobody can say what it did, so it is ended."""
        try:
            kind, value = self._receive(worker)
            while kind not in ("done", "failed"):
                send(worker.process.stdin, self._serve(kind, value))
                kind, value = self._receive(worker)
        except BaseException:
            worker.end()
            raise
        if kind == "done":
            return value
        error, places, usable = value
        if not usable:
            worker.end()
        if places and not isinstance(error, Skipped):
            # Formatted here, because only this process has the source of a notebook's cells.
            text = "In the worker process:\n" + "".join(traceback.format_list(places)).rstrip()
            if type(error) is RunError:
                raise RunError(f"{error}\n{text}")
            error.add_note(text)
        raise error

    def _serve(self, service: str, arguments: tuple[Any, ...]) -> Any:
        if service not in self.services:
            return InputError(f"gpu.{service} cannot be used within an experiment: use it in `with gpumemlab.gpu()`")
        try:
            return self.services[service](*arguments)
        except Explained as error:
            return error

    def _receive(self, worker: Worker) -> tuple[str, Any]:
        self._check_limits()
        self._awaited = worker
        try:
            return receive(worker.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            self._check_limits()  # the watch may be what ended it
            death = f"the worker process died with exit code {worker.process.wait()}."
            output = worker.take_output().partition("Extension modules:")[0]  # with which faulthandler ends
            raise RunError(f"{death}\n{output[-OUTPUT_CHARACTERS:]}".strip()) from None
        finally:
            self._awaited = None

    def _watch(self, ended: threading.Event) -> None:
        """End a worker that is awaited past the deadline or a cancel, as a read from its pipe has no timeout."""
        while not ended.wait(WATCH_SECONDS):
            try:
                self._check_limits()
            except (Cancelled, TimedOut):
                if worker := self._awaited:
                    worker.end()

    def _check_limits(self) -> None:
        if self.cancel and self.cancel.is_set():
            raise Cancelled
        if time.monotonic() > self._deadline:
            raise TimedOut(f"the measurement timed out after {self.timeout:g} s")
