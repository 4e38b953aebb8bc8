"""Fresh kernels in the caller's interpreter, each used for one notebook."""

from __future__ import annotations

import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

from ..devices.process import child_environment
from ..model.errors import Cancelled

MAX_SOCKET_PATH = 90


class Kernel(KernelManager):
    """Has a scratch folder, and opens no port where the system has sockets on disk."""

    def __init__(self) -> None:
        self.folder, self._clients = Path(tempfile.mkdtemp(prefix="gpumemlab-")), list[Any]()
        on_disk = sys.platform != "win32" and len(bytes(self.folder)) < MAX_SOCKET_PATH
        address = {"transport": "ipc", "ip": str(self.folder / "ipc")} if on_disk else {}
        super().__init__(connection_file=str(self.folder / "kernel.json"), **address)
        self.client_class = "jupyter_client.asynchronous.AsyncKernelClient"
        options = ["-f", "{connection_file}", "--HistoryManager.enabled=False"]
        self._kernel_spec = KernelSpec(argv=[sys.executable, "-P", "-m", f"{__package__}.kernel_main", *options])
        # Its own IPython folder keeps the user's start-up files out of a measurement.
        own = {"IPYTHONDIR": str(self.folder), "GPUMEMLAB_BATCH": "1", "OPENBLAS_NUM_THREADS": "1"}
        self.start_kernel(env=child_environment() | own, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    def client(self, **options: Any) -> Any:
        self._clients.append(client := super().client(**options))
        return client

    def kill(self) -> None:
        """Safe from any thread. The workers go with it."""
        import psutil

        with suppress(psutil.Error, AttributeError):
            kernel = psutil.Process(self.provisioner.pid)  # type: ignore[union-attr]
            family = kernel.children(recursive=True)
            for process in [kernel, *family]:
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
        self._ahead, self._lock, self._stopped = ahead, threading.Lock(), False
        self._spare: list[Kernel] = []
        self._lent: set[Kernel] = set()

    def take(self) -> Kernel:
        with self._lock:
            if self._stopped:
                raise Cancelled
            while self._spare and not self._spare[0].is_alive():
                self._spare.pop(0).close()
            self._lent.add(kernel := self._spare.pop(0) if self._spare else Kernel())
            if self._ahead:
                self._spare.append(Kernel())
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
