"""The caller's end of a worker process."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import IO, Any, cast

from ..model.errors import RunError


def child_environment() -> dict[str, str]:
    """An environment in which a child imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)}


class Worker:
    def __init__(self, preload: Iterable[str]) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "gpumemlab.devices.worker", *preload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=child_environment() | {"OPENBLAS_NUM_THREADS": "1"},
        )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies: SimpleQueue[tuple[str, Any] | None] = SimpleQueue()
        self.ready = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stdout) as pipe, suppress(EOFError, pickle.UnpicklingError):
            while True:
                self._replies.put(pickle.load(pipe))
        self._replies.put(None)

    def send(self, request: object) -> None:
        with suppress(OSError):  # a dead worker is reported by `receive`
            pickle.dump(pickle.dumps(request), self._requests)
            self._requests.flush()

    def receive(self, seconds: float) -> tuple[str, Any]:
        try:
            message = self._replies.get(timeout=seconds)
        except Empty:
            return "waiting", None
        if message is None:
            code = self._process.wait()
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RunError(f"the worker process died with exit code {code}{': ' * bool(last)}{last[:300]}")
        self.ready = True
        return message

    def end(self) -> None:
        """Returns once the process is gone, and its GPU memory with it."""
        # Closing the pipe also ends the real interpreter behind a Windows virtual environment's launcher.
        with suppress(OSError):
            self._requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5 if sys.platform == "win32" else 0)
        self._process.kill()
        self._process.wait()
        self._log.close()
