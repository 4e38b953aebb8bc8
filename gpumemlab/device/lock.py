"""Measurements take turns on a GPU, across the processes and users of a machine.

The lock is made by hand, because filelock refuses a file that another user made.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import IO

from ..model.errors import RunError
from .devices import DeviceInfo
from .sharing import why_shared

WAIT_SECONDS = 600.0
ENDING_SECONDS = 5.0  # for the context of a killed run to go
POLL_SECONDS = 0.02
PATIENT_ATTEMPTS = 3000  # a wait of more than a minute is explained
HOLDER = "another run on this GPU, such as a notebook's open `with gpumemlab.gpu()` block"

if sys.platform == "win32":
    import msvcrt
    from msvcrt import LK_NBLCK as LOCK
    from msvcrt import LK_UNLCK as UNLOCK

    FLAGS = os.O_RDWR

    def _set_lock(descriptor: int, mode: int) -> None:
        msvcrt.locking(descriptor, mode, 1)

else:
    from fcntl import LOCK_EX, LOCK_NB
    from fcntl import LOCK_UN as UNLOCK
    from fcntl import flock as _set_lock

    LOCK = LOCK_EX | LOCK_NB
    FLAGS = os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK  # anyone may have put anything under that name


def lock_path(gpu: DeviceInfo) -> Path:
    """The file is in /tmp where there is one, as TMPDIR differs from user to user and from job to job."""
    folder = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"gpumemlab-{gpu.uuid}.lock")


@contextmanager
def locked(gpu: DeviceInfo, waiting: Callable[[], object]) -> Iterator[None]:
    """Hold the GPU's lock. `waiting` is called again and again while another run has it.

    The file has one byte while it is held. A killed run leaves that behind, and its context outlasts its lock.
    """
    path = lock_path(gpu)
    with _open(path) as file:
        descriptor = file.fileno()
        if os.fstat(descriptor).st_nlink > 1:
            raise RunError(f"the GPU's lock {path} is a link to another file: remove it")
        _acquire(descriptor, waiting)
        try:
            give_up = monotonic() + ENDING_SECONDS
            after_a_kill = os.fstat(descriptor).st_size > 0
            while after_a_kill and why_shared(gpu) and monotonic() < give_up:
                sleep(POLL_SECONDS)
            file.truncate(1)
            yield
        finally:
            file.truncate(0)
            _set_lock(descriptor, UNLOCK)  # closing would not do where a fork shares the descriptor


def _open(path: Path) -> IO[bytes]:
    """Open the file for writing, which NFS demands of a lock."""
    try:
        with suppress(FileExistsError):  # made apart, as Linux refuses O_CREAT on another user's file in /tmp
            path.touch(exist_ok=False)
            path.chmod(0o666)
        return open(os.open(path, FLAGS), "r+b", buffering=0)
    except OSError as error:
        raise RunError(f"cannot open the GPU's lock {path}: {error.strerror}") from None


def _acquire(descriptor: int, waiting: Callable[[], object]) -> None:
    for attempt in range(int(WAIT_SECONDS / POLL_SECONDS)):
        with suppress(BlockingIOError, PermissionError):
            return _set_lock(descriptor, LOCK)
        if attempt == PATIENT_ATTEMPTS:
            print(f"gpumemlab is waiting for {HOLDER}.", file=sys.stderr)
        waiting()
        sleep(POLL_SECONDS)
    raise RunError(f"gave up after waiting {WAIT_SECONDS:.0f} s for {HOLDER}")
