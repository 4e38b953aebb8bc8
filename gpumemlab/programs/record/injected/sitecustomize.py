"""Python runs this at the start of a traced program, as `trace` puts its folder first on PYTHONPATH.

It waits for the program to import PyTorch or CuPy, watches their pools, and saves what it saw beside recorder.c's file.
"""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import Any

from gpumemlab_pools import CupyHistory, TorchHistory

MOST_EVENTS = 500_000


class ImportWatcher:
    """Gives each module that `WATCHES` names to its watch, when the program has imported it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in WATCHES:
            return None
        watch = WATCHES.pop(name)  # for the time of the search, which asks this finder too
        spec: Any = find_spec(name)
        WATCHES[name] = watch
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_watch(module: Any) -> None:
                execute(module)
                harmless(watch)(module)

            spec.loader.exec_module = execute_and_watch
        return spec


def harmless(function: Callable[..., None]) -> Callable[..., None]:
    """Whatever goes wrong in recording, the program must go on."""

    def guarded(*arguments: Any) -> None:
        try:
            function(*arguments)
        except Exception as error:
            print(f"gpumemlab: cannot record the pool of process {os.getpid()}: {error!r}", file=sys.stderr)

    return guarded


def call_before(owner: Any, name: str, action: Callable[[], Any]) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def preceded(*arguments: Any, **keywords: Any) -> Any:
        harmless(action)()
        return function(*arguments, **keywords)

    setattr(owner, name, preceded)


def save(library: str, content: Any) -> None:
    import pickle
    from pathlib import Path

    partial = Path(FOLDER, f"{os.getpid()}.{library}.partial")
    partial.write_bytes(pickle.dumps(content, protocol=4))
    partial.replace(partial.with_suffix(""))


def at_the_end(action: Callable[[], None]) -> None:
    """Also at the SIGTERM with which torchrun or a scheduler ends a job, and in a child of multiprocessing."""
    from multiprocessing.util import Finalize

    # Unlike atexit, this also runs in those children, and is not inherited by a fork.
    ENDINGS.append(Finalize(None, harmless(action), exitpriority=0))
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # only the main thread can catch signals
            signal.signal(signal.SIGTERM, on_sigterm)
            listen_for_sigterm()


def listen_for_sigterm() -> None:
    """Python's handlers wait for the main thread, which may be waiting for ever for a rank that has died."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    programs_own = signal.set_wakeup_fd(writer)
    if programs_own != -1:
        signal.set_wakeup_fd(programs_own)
        return

    def listen() -> None:
        while True:
            [number] = os.read(reader, 1)
            on_sigterm(number)

    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
    threading.Thread(target=listen, name="gpumemlab", daemon=True).start()


def on_sigterm(number: int, frame: Any = None) -> None:
    if signal.getsignal(number) is on_sigterm:  # else the program has set its own handler since, which decides
        with IS_ENDING:
            for ending in ENDINGS:
                ending()
            ctypes.CDLL(None).signal(number, 0)  # the default, which Python lets only the main thread set
            os.kill(os.getpid(), number)


class TorchWatch(TorchHistory):
    """A history that starts with CUDA, and saves itself."""

    def __init__(self, torch: Any) -> None:
        super().__init__(MOST_EVENTS)
        self.saved_worth = (False, 0)  # whether the saved history has a failure, and its length
        # Starting CUDA now would defeat a later fork or a change to CUDA_VISIBLE_DEVICES.
        torch.cuda._lazy_call(harmless(self.on_cuda_start))
        call_before(torch.autograd.profiler, "_prepare_profiler", lambda: ctypes.CDLL(RECORDER).gpumemlab_leave_cupti())
        torch.cuda.memory._record_memory_history = self.hand_over
        if STEPS:
            end_after_steps()

    def on_cuda_start(self) -> None:
        if not self.problem():
            self.start()
            self.torch._C._cuda_attach_out_of_memory_observer(harmless(self.save_first_failure))
            at_the_end(self.save)

    def save_first_failure(self, *details: int) -> None:
        """A job that is out of memory may end without Python's help. One that goes on may fail very often."""
        has_failure, _ = self.saved_worth
        if not has_failure:
            self.save()

    def hand_over(self, *arguments: Any, **keywords: Any) -> None:
        """The program's own history starts empty and with its own settings. Ours goes on when that one stops."""
        self.torch.cuda.init()
        harmless(self.save)()
        self.stop()
        self.configure(*arguments, **keywords)
        self.start()

    def save(self) -> None:
        """Of several histories, it keeps one with an out-of-memory error, or else the longest."""
        snapshot = self.snapshot()
        actions = [entry["action"] for entries in snapshot["device_traces"] for entry in entries]
        worth = ("oom" in actions, len(actions))
        if worth >= self.saved_worth and "alloc" in actions:
            self.saved_worth = worth
            save("torch", snapshot)


def end_after_steps() -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    counts: Counter[int] = Counter()  # by optimizer, as a job may have several

    def count_step(optimizer: Any, arguments: Any, keywords: Any) -> None:
        counts[id(optimizer)] += 1
        if counts[id(optimizer)] >= STEPS:
            sys.exit(0)

    register_optimizer_step_post_hook(count_step)


def watch_cupy(cupy: Any) -> None:
    history = CupyHistory(MOST_EVENTS)
    history.hook.__enter__()
    call_before(threading.Thread, "_bootstrap_inner", history.hook.__enter__)  # a hook serves only its own thread

    def save_events() -> None:
        if events := history.events():
            save("cupy", (events, history.starts_mid_run))

    at_the_end(save_events)


WATCHES: dict[str, Any] = {"torch": TorchWatch, "cupy": watch_cupy}
IS_ENDING = threading.RLock()
ENDINGS: list[Callable[[], Any]] = []
FOLDER = os.environ.get("GPUMEMLAB_EVENTS", "")
RECORDER = os.environ.get("CUDA_INJECTION64_PATH", "")
STEPS = int(os.environ.get("GPUMEMLAB_STEPS") or 0)
if FOLDER:
    sys.meta_path.insert(0, ImportWatcher())

# This file hides any sitecustomize of the user's, so it runs that one too.
sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if PathFinder.find_spec("sitecustomize"):
    del sys.modules["sitecustomize"]
    import sitecustomize  # noqa: F401
