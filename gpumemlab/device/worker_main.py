"""The worker process: it calls the functions that it is sent with its handle, and sends back their values."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from ..model.errors import Explained, RunError, Skipped
from . import messages
from .backends.base import Backend
from .backends.simulator import Simulator
from .devices import DeviceInfo, cupy_error
from .handle import GPU
from .sharing import OwnProcesses

HEARTBEAT_SECONDS = 0.1
NO_CONTEXT_STATUSES = 2, 46  # out of memory, and a GPU in exclusive use
GPU_LIBRARIES = {"cupy", "cupyx", "torch", "rmm", "cuda", "numba", "pycuda", "triton", "jax", "tensorflow", "cudf"}
PACKAGE = str(Path(__file__).parents[1]) + os.sep


class NoGpuLibraries:
    """An import hook for the simulator, which cannot run real GPU code."""

    @staticmethod
    def find_spec(name: str, *details: object) -> None:
        if name in GPU_LIBRARIES:
            raise Skipped(f"this code uses {name}, which needs a real GPU and not the simulator")


def open_backend(device: DeviceInfo, allow_fill: bool, own: dict[str, OwnProcesses]) -> Backend:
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
        raise cupy_error(f"does not work ({' '.join(str(error).split())[:200]})") from None


class Server:
    def __init__(self) -> None:
        # Private copies of the pipes, so that what a library prints or reads cannot corrupt them.
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._sending = threading.Lock()
        self._working = True
        self._gpu: GPU | None = None
        threading.Thread(target=self._heartbeat, daemon=True).start()

    def serve(self) -> None:
        self._send("done", None)
        while True:
            try:
                opening, function, arguments, keywords = self._receive()
                if opening:  # otherwise the call is for the GPU as the last one left it
                    backend = open_backend(*opening)
                    backend.ask_caller = self._ask
                    self._gpu = GPU(backend)
                    self._ask("opened", backend.startup, backend.versions, backend.busy)
                self._send("done", function(self._gpu, *arguments, **keywords))
            except BaseException as error:  # a user's sys.exit() too
                self._send_failure(error)

    def _send_failure(self, error: BaseException) -> None:
        """Send the error with the frames that are not ours. The caller has their source, if it is a notebook's."""
        frames = traceback.extract_tb(error.__traceback__)
        places = [(frame.filename, frame.lineno, frame.name, None) for frame in frames if PACKAGE not in frame.filename]
        if not isinstance(error, Explained):
            error = RunError(f"{type(error).__name__}: {error}")
        usable = True
        try:
            if self._gpu:
                self._gpu.synchronize()
        except Exception:  # after an illegal address and the like, every call in this context fails
            usable = False
        self._send("failed", (error, places, usable))

    def _ask(self, service: str, *arguments: Any) -> Any:
        self._send(service, arguments)
        answer = self._receive()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _receive(self) -> Any:
        self._working = False
        try:
            content = messages.read(self._requests)
        except EOFError:
            os._exit(1)
        self._working = True
        return pickle.loads(content)

    def _send(self, kind: str, value: object) -> None:
        content = messages.pack((kind, value))
        with self._sending:
            try:
                messages.write(self._replies, content)
            except OSError:
                os._exit(1)

    def _heartbeat(self) -> None:
        """The pipes close when the caller dies, however it dies. A worker must notice that even while it works."""
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            if self._working:
                self._send("working", None)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    server = Server()
    for module in sys.argv[1:]:
        with suppress(Exception):  # the step that needs it reports the failure
            import_module(module)
    # CuPy's pool collects garbage at each failed allocation, which takes 0.2 s if it has to walk PyTorch's modules.
    gc.freeze()
    server.serve()
