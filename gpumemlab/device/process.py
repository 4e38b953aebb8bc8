"""The caller's end of a worker process."""

from __future__ import annotations

import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, Any, cast

from ..model.errors import RunError

ALLOCATOR_SETTING = re.compile(
    r"""PYTORCH_\w*ALLOC_CONF | PYTORCH_NO_\w*MEMORY_CACHING | TORCH_CUDA_EXPANDABLE_\w+
    | CUPY_GPU_MEMORY_LIMIT | CUPY_ENABLE_UMP
    | CUDA_MODULE_(DATA_)?LOADING | CUDA_MANAGED_FORCE_DEVICE_ALLOC | CUDA_DEVICE_MAX_(COPY_)?CONNECTIONS
    | CUDA_SCALE_LAUNCH_QUEUES | CUDA_INJECTION64_PATH""",
    re.VERBOSE,
)


def child_environment() -> dict[str, str]:
    """An environment in which a child imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}


def worker_environment() -> dict[str, str]:
    """Without the user's allocator settings, so that what is measured is the GPU's and not this shell's."""
    kept = {name: value for name, value in child_environment().items() if not ALLOCATOR_SETTING.fullmatch(name)}
    return kept | {"OPENBLAS_NUM_THREADS": "1"}


class Worker:
    def __init__(self, preload: Iterable[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpumemlab.device.worker", *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=worker_environment(),
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self.pid = self._process.pid
        self.ready = False
        self.answering = False  # a request is under way, so the next reply is still that one's

    def send(self, request: object) -> None:
        content = pickle.dumps(request)
        self.answering = True
        with suppress(OSError):  # a dead worker is reported by `receive`
            self._requests.write(content)
            self._requests.flush()

    def receive(self) -> tuple[str, Any]:
        """The next message's kind and value. A `kill` from another thread ends the wait."""
        try:
            kind, value = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            raise self._death() from None
        if kind == "ready":
            self.ready = True
        elif kind in ("done", "error"):
            self.answering = False
        return kind, value

    def kill(self) -> None:
        self._process.kill()

    def dismiss(self) -> None:
        """Make the process end, without waiting for the driver to clean up after it."""
        # Closing the pipes also ends the real interpreter behind a Windows virtual environment's launcher.
        for pipe in self._requests, self._replies:
            with suppress(OSError):
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5 if sys.platform == "win32" else 0)
        self._process.kill()

    def end(self) -> None:
        """Returns once the process is gone, and its GPU memory with it."""
        self.dismiss()
        self._process.wait()
        self._log.close()

    def _death(self) -> RunError:
        death = f"the worker process died with exit code {self._process.wait()}"
        self._log.seek(0)
        last_line = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return RunError(f"{death}: {last_line[:300]}" if last_line else death)
