"""A fresh Jupyter kernel in this interpreter, for one notebook."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from ..device.workers import child_environment

MAX_SOCKET_PATH = 90
POLL_SECONDS = 0.1


@contextmanager
def fresh_kernel(folder: str | Path, scratch: Path, cancelled: Callable[[], bool]) -> Iterator[KernelManager]:
    """Start a kernel in `folder`. It is killed, with its children, at the end or as soon as it is `cancelled`."""
    kernel: Any = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # an installed kernel may be of another environment
        client_class="jupyter_client.asynchronous.AsyncKernelClient",
    )
    kernel.client = cache(kernel.client)  # one for papermill, which leaves it open, and for us to close
    if sys.platform != "win32" and len(bytes(scratch)) < MAX_SOCKET_PATH:
        kernel.transport, kernel.ip = "ipc", str(scratch / "ipc")  # so that it opens no port
    settings = {
        "IPYTHONDIR": str(scratch),  # keeps the user's start-up files out of a measurement
        "OPENBLAS_NUM_THREADS": "1",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    kernel.start_kernel(
        cwd=folder if os.path.isdir(folder) else None,  # another machine may lack the folder
        env=child_environment() | settings,
        extra_arguments=["--HistoryManager.enabled=False"],
        stdout=DEVNULL,
        stderr=DEVNULL,
    )
    process, finished = psutil.Process(kernel.provisioner.pid), threading.Event()
    guard = threading.Thread(target=_kill_when, args=[process, finished, cancelled])
    guard.start()
    try:
        yield kernel
    finally:
        finished.set()
        guard.join()
        kernel.provisioner.process.wait()  # so that a CUDA context of its own is gone before the next run
        kernel.client().stop_channels()
        kernel.cleanup_resources()


def _kill_when(kernel: psutil.Process, finished: threading.Event, cancelled: Callable[[], bool]) -> None:
    while not (finished.wait(POLL_SECONDS) or cancelled()):
        pass
    with suppress(psutil.Error):
        for process in [kernel, *kernel.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
