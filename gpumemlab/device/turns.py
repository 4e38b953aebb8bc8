"""Measurements take turns on a GPU, across the processes and users of a machine.

A turn is two locks. The `gate` opens as soon as the last worker is told to end, and the `lock` once it is gone.
In between, the next worker starts the driver, which then need not shut down and start again: that halves a change.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from ..model.errors import RunError
from .targets import Target

TURN_SECONDS = 600.0
POLL_SECONDS = 0.005
POLLS_PER_NOTICE = 50

# Locked by hand, because filelock refuses a file that another user made.
if sys.platform == "win32":
    import msvcrt

    READ = os.O_RDONLY

    def _set_lock(descriptor: int, locked: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # anyone may have put anything under that name

    def _set_lock(descriptor: int, locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


def lock_path(gpu: Target, kind: str) -> Path:
    """In /tmp where there is one, as TMPDIR differs from user to user and from job to job."""
    folder = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"gpumemlab-{gpu.uuid}.{kind}")


@contextmanager
def locked(gpu: Target, kind: Literal["gate", "lock"], waiting: Callable[[], object]) -> Iterator[None]:
    """`waiting` is called now and then while another run has it."""
    path = lock_path(gpu, kind)
    try:
        descriptor = _open(path)
    except OSError as error:
        raise RunError(f"cannot take the GPU's lock {path}: {error.strerror}") from None
    try:
        give_up = time.monotonic() + TURN_SECONDS
        while not _try_lock(descriptor):
            if time.monotonic() > give_up:
                raise RunError(
                    f"another gpumemlab run, or an open `with gpumemlab.gpu()` block, has held {gpu.uuid} "
                    f"for {TURN_SECONDS:.0f} s"
                )
            waiting()
        try:
            yield
        finally:
            _set_lock(descriptor, False)  # closing would not do where a fork shares the descriptor
    finally:
        os.close(descriptor)


def _open(path: Path) -> int:
    """Only for reading, which is all that a lock needs and all that another user's file may allow."""
    try:
        descriptor = os.open(path, READ | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, READ)
    path.chmod(0o666)
    return descriptor


def _try_lock(descriptor: int) -> bool:
    for _ in range(POLLS_PER_NOTICE):
        try:
            _set_lock(descriptor, True)
            return True
        except (BlockingIOError, PermissionError):
            time.sleep(POLL_SECONDS)
    return False
