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
from typing import Any, Self, TypeVar

from ..model.errors import Cancelled, Explained, InputError, RunError
from . import messages
from .allocators import Choice, allocator_class
from .backends.base import Startup
from .devices import DeviceInfo, require_cupy
from .lock import lock_file, locked
from .sharing import OwnProcesses

T = TypeVar("T")
TIMEOUT_SECONDS = 120.0
WATCH_SECONDS = 0.05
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

    def __init__(self, modules: Iterable[str], locks: list[int]) -> None:
        # Without the user's allocator settings, what is measured is the GPU's and not this shell's.
        variables = {name: text for name, text in child_environment().items() if not ALLOCATOR_SETTING.fullmatch(name)}
        self._output = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "gpumemlab.device.worker_main", *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=variables | {"OPENBLAS_NUM_THREADS": "1"},
            pass_fds=locks if os.name == "posix" else [],  # so that they outlast a killed caller
        )
        self.answering = True  # at first it owes the message that it has started

    def send(self, content: bytes) -> None:
        self.answering = True
        with suppress(OSError):  # `receive` reports a dead worker
            messages.write(self.process.stdin, content)

    def receive(self) -> tuple[str, Any]:
        try:
            content = messages.read(self.process.stdout)
        except (EOFError, pickle.UnpicklingError):
            death = f"the worker process died with exit code {self.process.wait()}"
            last_line = self.take_output().strip().rpartition("\n")[2]
            raise RunError(f"{death}: {last_line[:300]}" if last_line else death) from None
        return pickle.loads(content)

    def take_output(self) -> str:
        """Return what the process has printed since the last time."""
        self._output.seek(0)
        content = self._output.read()
        if content:
            self._output.truncate(0)
        return content.decode(errors="replace")

    def end(self) -> None:
        """Return once the process is gone, and its GPU memory with it."""
        if sys.platform == "win32":  # the real interpreter behind a virtual environment's launcher ends with its pipe
            with suppress(OSError, subprocess.TimeoutExpired):
                self.process.stdin.close()
                self.process.wait(0.5)
        self.process.kill()
        self.process.wait()

    def __del__(self) -> None:
        for file in self.process.stdin, self.process.stdout, self._output:
            with suppress(OSError):
                file.close()


_open_sessions: dict[tuple[int, str, int], Session] = {}


def _key(gpu: DeviceInfo) -> tuple[int, str, int]:
    return threading.get_ident(), gpu.spec, gpu.ordinal


def open_session(gpu: DeviceInfo) -> Session | None:
    """Return the session of this thread that holds the GPU. Waiting for its lock would be waiting for ourselves."""
    return _open_sessions.get(_key(gpu))


class Session:
    """One measurement's hold on a GPU: its lock, its deadline and its worker processes."""

    def __init__(
        self,
        device: DeviceInfo,
        *,
        allow_fill: bool = False,
        timeout: float = TIMEOUT_SECONDS,
        all_gpus: bool = False,
        processes: int = 1,
        allocators: Iterable[Choice] = (),
        progress: Callable[[float, str], None] = lambda share, text: None,
        cancel: threading.Event | None = None,
    ) -> None:
        """`processes` workers start at once, and import the libraries of `allocators` before the GPU is locked."""
        require_cupy(device)
        self.device, self.progress = device, progress
        self.startup: Startup | None = None
        self.versions: dict[str, str] = {}
        self.busy: str | None = None
        self.lasting_worker: Worker | None = None  # a handle's, which keeps its context from call to call
        # What a worker may ask of this process.
        self.services: dict[str, Callable[..., Any]] = {"progress": progress, "lock": self.lock, "opened": self._opened}
        self._allow_fill, self._timeout, self._cancel = allow_fill, timeout, cancel or threading.Event()
        self._gpus = sorted(device.siblings(), key=lambda gpu: gpu.spec) if all_gpus else [device]
        self._processes = processes
        libraries = [allocator_class(allocator).module for allocator in allocators]
        self._modules = [] if device.simulated else ["gpumemlab.device.backends.cuda", *libraries]
        self._lock_files: dict[str, int] = {}
        self._workers: list[Worker] = []
        self._spare: list[Worker] = []
        self._exits = ExitStack()
        self._awaited: Worker | None = None
        self.restart_clock()

    def __enter__(self) -> Self:
        try:
            ended = threading.Event()
            self._exits.callback(ended.set)
            threading.Thread(target=self._watch, args=[ended], daemon=True).start()
            for gpu in self._gpus:
                self._lock_file(gpu)
            self.prepare(self._processes)
            for worker in self._spare:  # others can have the GPU meanwhile
                self._answer(worker)
            for gpu in self._gpus:
                self.lock(gpu)
            self.restart_clock()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._exits:
            while self._workers:
                self._workers.pop().end()

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Return `function(gpu, *arguments)`, from a GPU that nothing has used."""
        worker = self.new_worker()
        try:
            return self.call(worker, function, arguments, {}, opens=True)
        finally:
            if self.device.simulated and not worker.answering:  # whose whole state is one object
                self._spare.append(worker)
            else:
                worker.end()

    def call(
        self, worker: Worker, function: Callable[..., T], arguments: tuple[Any, ...], keywords: Any, opens: bool = False
    ) -> T:
        if opens:  # before the function is loaded, which may import a library that the simulator must refuse
            own = {gpu.spec: OwnProcesses.this_process(gpu) for gpu in [self.device, *self.device.siblings()]}
            if self.lasting_worker:
                own[self.device.spec] = own[self.device.spec].with_worker(self.lasting_worker.process.pid)
            worker.send(messages.pack(((self.device, self._allow_fill, own), bool, (), {})))
            self._answer(worker)
        worker.send(messages.pack((None, function, arguments, keywords)))
        return self._answer(worker)

    def prepare(self, processes: int) -> None:
        """Start the workers of the next calls to `run`, so that their imports overlap."""
        while len(self._spare) < (1 if self.device.simulated else processes):
            self._workers.append(Worker(self._modules, list(self._lock_files.values())))
            self._spare.append(self._workers[-1])

    def new_worker(self) -> Worker:
        self.prepare(1)
        worker = self._spare.pop(0)
        if worker.answering:
            self._answer(worker)
        return worker

    def lock(self, gpu: DeviceInfo) -> None:
        """Hold a GPU until the session ends."""

        def waiting() -> None:
            if self._cancel.is_set():
                raise Cancelled
            self.progress(0, "waiting for another run on this GPU")

        holder = open_session(gpu)
        if holder is self:
            return
        if holder:  # on the simulator too, so that a notebook written there also runs on a GPU
            raise InputError(
                f"an open `with gpumemlab.gpu()` block holds {gpu.name}, and this needs the GPU to itself: "
                "move it out of that block"
            )
        if not gpu.simulated:
            self._exits.enter_context(locked(self._lock_file(gpu), waiting))
        _open_sessions[_key(gpu)] = self
        self._exits.callback(_open_sessions.pop, _key(gpu))

    def alone(self) -> bool:
        """Return whether the last worker had the GPU to itself."""
        return not self.busy

    def restart_clock(self) -> None:
        self._give_up = time.monotonic() + self._timeout

    def _lock_file(self, gpu: DeviceInfo) -> int:
        if not gpu.simulated and gpu.spec not in self._lock_files:
            self._lock_files[gpu.spec] = self._exits.enter_context(lock_file(gpu))
        return self._lock_files.get(gpu.spec, -1)

    def _opened(self, startup: Startup, versions: dict[str, str], busy: str | None) -> None:
        self.startup, self.versions, self.busy = self.startup or startup, versions, busy

    def _answer(self, worker: Worker) -> Any:
        """Serve the worker until it has answered. If that is cut short, nobody can say what it did, so it is ended."""
        try:
            kind, value = self._receive(worker)
            while kind not in ("done", "failed"):
                if kind != "working":
                    worker.send(messages.pack(self._serve(kind, value)))
                kind, value = self._receive(worker)
        except BaseException:
            worker.end()
            raise
        if kind == "done":
            worker.answering = False
            return value
        error, places, usable = value
        worker.answering = not usable
        if places:
            text = "In the worker process:\n" + "".join(traceback.format_list(places)).rstrip()
            if type(error) is RunError:
                error = RunError(f"{error}\n{text}")
            else:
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
        self._awaited = worker
        try:
            self._check_limits()
            return worker.receive()
        except RunError:
            self._check_limits()  # the watch may be what killed it
            raise
        finally:
            self._awaited = None

    def _watch(self, ended: threading.Event) -> None:
        """Kill a worker that is awaited past the deadline or a cancel, as a read from its pipe has no timeout."""
        while not ended.wait(WATCH_SECONDS):
            worker = self._awaited
            if worker and (self._cancel.is_set() or time.monotonic() > self._give_up):
                worker.process.kill()

    def _check_limits(self) -> None:
        if self._cancel.is_set():
            raise Cancelled
        if time.monotonic() > self._give_up:
            raise TimedOut(f"the measurement timed out after {self._timeout:g} s")
