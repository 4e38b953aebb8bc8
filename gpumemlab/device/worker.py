"""The worker process: runs the functions that it is sent on its device, and sends back their answers."""

from __future__ import annotations

import gc
import os
import pickle
import signal
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import Any

from ..model.errors import InputError, OutOfMemory, RunError, Skipped
from .base import Device
from .sharing import Ours
from .simulator import Simulator
from .targets import Target, cupy_error

TOUCH_SECONDS = 0.1
NO_ROOM_FOR_A_CONTEXT = 2, 46  # out of memory, and a GPU in exclusive use


def open_device(target: Target, ours: dict[str, Ours], allow_fill: bool) -> Device:
    if target.profile:
        return Simulator(target.profile)
    try:
        from .cuda import CudaDevice

        return CudaDevice(target, ours, allow_fill)
    except Exception as error:  # a broken CuPy fails with ImportError, TypeError or a CUDA status
        if getattr(error, "status", None) in NO_ROOM_FOR_A_CONTEXT:
            raise RunError(f"the GPU is too full or too busy for one more CUDA context ({error})") from None
        raise cupy_error(f"does not work ({' '.join(str(error).split())[:200]})") from None


class Caller:
    """The other end of the pipes."""

    def __init__(self) -> None:
        # Private copies of the pipes, so that what a library prints or reads cannot corrupt them.
        self._requests, self._replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self._sending = threading.Lock()
        self._working = True
        threading.Thread(target=self._keep_in_touch, daemon=True).start()

    def next_request(self) -> Any:
        self._working = False
        try:
            request = pickle.load(self._requests)
        except EOFError:
            os._exit(1)
        self._working = True
        return request

    def send(self, kind: str, value: object = None) -> None:
        content = pickle.dumps((kind, value))
        with self._sending:
            try:
                self._replies.write(content)
                self._replies.flush()
            except OSError:
                os._exit(1)

    def _keep_in_touch(self) -> None:
        """The pipes close when the caller dies, however it dies; a worker must notice that even while it works."""
        while True:
            time.sleep(TOUCH_SECONDS)
            if self._working:
                self.send("working")


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    caller = Caller()
    for module in sys.argv[1:]:
        with suppress(Exception):  # the step that needs it reports the failure
            import_module(module)
    # CuPy's pool collects garbage at each refusal, which takes 0.2 s if it has to walk all of PyTorch's modules.
    gc.freeze()
    caller.send("ready")
    device: Device | None = None
    while True:
        opening, function, arguments = caller.next_request()
        try:
            if opening:  # otherwise the call is for the device as the last one left it
                device = open_device(*opening)
                device.progress = lambda share, text: caller.send("progress", (share, text))
                caller.send("opened", (device.startup, device.versions, device.busy))
            caller.send("done", function(device, *arguments))
        except (InputError, RunError, Skipped, OutOfMemory) as error:
            caller.send("error", error)
        except Exception as error:
            caller.send("error", RunError(f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    main()
