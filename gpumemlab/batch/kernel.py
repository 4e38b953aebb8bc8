"""A fresh Jupyter kernel in this interpreter, for one notebook."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

from ..device.workers import child_environment

MAX_SOCKET_PATH = 90
POLL_SECONDS = 0.1


class _ThisInterpreter(KernelSpecManager):
    """The installed `python3` kernel may belong to another environment."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        options = ["-f", "{connection_file}", "--HistoryManager.enabled=False"]
        return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", *options])


class Kernel(KernelManager):
    """A kernel that keeps its files in `scratch`, and opens no port where the system has sockets on disk."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.clients: list[Any] = []
        super().__init__(
            connection_file=str(scratch / "kernel.json"),
            kernel_spec_manager=_ThisInterpreter(),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
        )
        if sys.platform != "win32" and len(bytes(scratch)) < MAX_SOCKET_PATH:
            self.transport, self.ip = "ipc", str(scratch / "ipc")

    def client(self, **options: Any) -> Any:
        """Remember each client, because papermill leaves it open unless it started the kernel itself."""
        self.clients.append(super().client(**options))
        return self.clients[-1]


@contextmanager
def fresh_kernel(folder: str | None, cancelled: Callable[[], bool]) -> Iterator[Kernel]:
    """Start a kernel in `folder`. It is killed, with its children, at the end or as soon as it is `cancelled`."""
    with tempfile.TemporaryDirectory(prefix="gpumemlab-", ignore_cleanup_errors=True) as scratch:
        kernel: Any = Kernel(Path(scratch).resolve())
        settings = {
            "IPYTHONDIR": scratch,  # keeps the user's start-up files out of a measurement
            "GPUMEMLAB_BATCH": "1",
            "OPENBLAS_NUM_THREADS": "1",
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        }
        folder = folder or scratch  # ours run where no file of the user's can hide a library
        kernel.start_kernel(
            cwd=folder if os.path.isdir(folder) else None,  # another machine may lack the folder
            env=child_environment() | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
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
            for client in kernel.clients:
                client.stop_channels()
            kernel.cleanup_resources()


def _kill_when(kernel: psutil.Process, finished: threading.Event, cancelled: Callable[[], bool]) -> None:
    while not (finished.wait(POLL_SECONDS) or cancelled()):
        pass
    with suppress(psutil.Error):
        for process in [kernel, *kernel.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
