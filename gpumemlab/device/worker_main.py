"""The worker process: it calls the functions that it is sent with its handle, and sends back their values."""

from __future__ import annotations

import faulthandler
import gc
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from textwrap import shorten
from typing import IO, Any

import psutil

from ..model.errors import Explained, RunError, Skipped
from .backends import Backend
from .backends.simulator import Simulator
from .devices import DeviceInfo, cupy_error
from .handle import GPU
from .messages import Failure, Request, receive, send
from .sharing import OwnProcesses

WATCH_SECONDS = 0.1
NO_CONTEXT_STATUSES = 2, 46  # out of memory, and a GPU in exclusive use
GPU_LIBRARIES = {"cupy", "torch", "rmm", "cuda", "numba", "pycuda", "jax", "tensorflow"}
PACKAGE = str(Path(__file__).parents[1]) + os.sep


class NeedsRealGpu(Skipped, ImportError):
    """Code that can do without a library still sees an ImportError."""


class NoGpuLibraries:
    """An import hook for the simulator, which cannot run real GPU code."""

    @staticmethod
    def find_spec(name: str, *details: object) -> None:
        if name in GPU_LIBRARIES:
            raise NeedsRealGpu(f"this code uses {name}, which needs a real GPU and not the simulator")


def open_backend(device: DeviceInfo, allow_fill: bool, own: OwnProcesses) -> Backend:
    if device.profile:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # for any library that the hook does not know
        sys.meta_path.insert(0, NoGpuLibraries)
        return Simulator(device.profile, device)
    try:
        from .backends.cuda import Cuda

        return Cuda(device, allow_fill, own)
    except Exception as error:  # a broken CuPy fails with ImportError, TypeError or a CUDA status
        if getattr(error, "status", None) in NO_CONTEXT_STATUSES:
            raise RunError(f"the GPU is too full or too busy for one more CUDA context ({error})") from None
        raise cupy_error(f"does not work ({shorten(str(error), 200)})") from None


def end_with(caller: int) -> None:
    """End this process when its caller dies, however it dies, and even in the middle of a call."""
    with suppress(psutil.Error):
        process = psutil.Process(caller)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(WATCH_SECONDS)
    os._exit(1)


def failure(error: BaseException, gpu: GPU | None) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)
    places = [(frame.filename, frame.lineno, frame.name, None) for frame in frames if PACKAGE not in frame.filename]
    if not isinstance(error, Explained):
        error = RunError(f"{type(error).__name__}: {error}")
    try:
        if gpu:
            gpu.synchronize()
    except Exception:  # after an illegal address and the like, every call fails
        return Failure(error, places, context_works=False)
    return Failure(error, places, context_works=True)


def serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    def ask_caller(service: str, *arguments: Any) -> Any:
        send(replies, Request(service, arguments))
        answer = receive(requests)
        if isinstance(answer, Exception):
            raise answer
        return answer

    gpu = None
    send(replies, "ready")
    while True:
        try:
            function, arguments, keywords = receive(requests)
            if function is None:
                backend = open_backend(*arguments)
                backend.ask_caller = ask_caller
                gpu = GPU(backend)
                value = backend.startup, backend.versions, backend.busy
            else:
                value = function(gpu, *arguments, **keywords)
            send(replies, value)
        except BaseException as error:  # a user's sys.exit() too. Where the pipes are closed, this ends the loop.
            send(replies, failure(error, gpu))


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Private copies of the pipes, so that what a library prints or reads cannot corrupt them.
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    faulthandler.enable(all_threads=False)
    _, caller, *modules = sys.argv
    threading.Thread(target=end_with, args=[int(caller)], daemon=True).start()
    for module in modules:
        with suppress(Exception):  # the step that needs it reports the failure
            import_module(module)
    # CuPy's pool collects garbage at each failed allocation, which takes 0.2 s if it has to walk PyTorch's modules.
    gc.freeze()
    serve(*pipes)
