"""Fresh kernels in the caller's interpreter, each used for one notebook."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.manager import KernelManager

from ..device.process import child_environment
from ..model.errors import Cancelled

MAX_SOCKET_PATH = 90
# What a kernel imports while its caller gets ready. One that starts ahead has time for the plotting libraries too.
FIRST_MODULES = "gpumemlab.device.handle"
USUAL_MODULES = f"{FIRST_MODULES} pandas matplotlib.pyplot gpumemlab.experiments.common.result"


class _ThisInterpreter(KernelSpecManager):
    """The installed `python3` kernel may belong to another environment."""

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        options = ["-f", "{connection_file}", "--HistoryManager.enabled=False"]
        return KernelSpec(argv=[sys.executable, "-P", "-m", f"{__package__}.kernel_main", *options])


class Kernel(KernelManager):
    """Works in `home`, has a scratch folder, and opens no port where the system has sockets on disk."""

    def __init__(self, home: str | None, preload: str) -> None:
        self.home = home
        self.folder = Path(tempfile.mkdtemp(prefix="gpumemlab-")).resolve()
        self._clients: list[Any] = []
        on_disk = sys.platform != "win32" and len(bytes(self.folder)) < MAX_SOCKET_PATH
        address = {"transport": "ipc", "ip": str(self.folder / "ipc")} if on_disk else {}
        super().__init__(
            connection_file=str(self.folder / "kernel.json"),
            kernel_spec_manager=_ThisInterpreter(),
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
            **address,
        )
        own = {
            "IPYTHONDIR": str(self.folder),  # keeps the user's start-up files out of a measurement
            "GPUMEMLAB_BATCH": "1",
            "GPUMEMLAB_PRELOAD": preload,
            "OPENBLAS_NUM_THREADS": "1",
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        }
        self.start_kernel(
            cwd=home if home and os.path.isdir(home) else None,  # a remote worker lacks the notebook's folder
            env=child_environment() | own,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def client(self, **options: Any) -> Any:
        """Remembered, as papermill leaves the clients of a kernel that it did not start open."""
        client = super().client(**options)
        self._clients.append(client)
        return client

    def kill(self) -> None:
        """Safe from any thread. The workers go with it."""
        pid = getattr(self.provisioner, "pid", None)
        if pid is None:
            return
        with suppress(psutil.Error):
            kernel = psutil.Process(pid)
            for process in [kernel, *kernel.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()

    def close(self) -> None:
        self.kill()
        for client in self._clients:
            client.stop_channels()
        if process := getattr(self.provisioner, "process", None):
            process.wait()
        self.cleanup_resources()
        shutil.rmtree(self.folder, ignore_errors=True)


class Kernels:
    """With `ahead`, the next kernel starts while the last one works."""

    def __init__(self, ahead: bool = False) -> None:
        self._ahead = ahead
        self._lock = threading.Lock()
        self._stopped = False
        self._spare: list[Kernel] = []
        self._lent: set[Kernel] = set()

    def take(self, home: str | None) -> Kernel:
        with self._lock:
            if self._stopped:
                raise Cancelled
            while self._spare and not (self._spare[0].home == home and self._spare[0].is_alive()):
                self._spare.pop(0).close()
            kernel = self._spare.pop(0) if self._spare else Kernel(home, FIRST_MODULES)
            self._lent.add(kernel)
            if self._ahead:
                self._spare.append(Kernel(home, USUAL_MODULES))
        return kernel

    def give_back(self, kernel: Kernel) -> None:
        with self._lock:
            self._lent.discard(kernel)
        kernel.close()

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for kernel in self._lent:
                kernel.kill()
            while self._spare:
                self._spare.pop().close()
