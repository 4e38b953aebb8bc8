"""Measurements take turns on a GPU, across the processes and users of a machine.

The lock is made by hand, because filelock refuses a file that another user made.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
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

    FLAGS = 0

    def _set_lock(descriptor: int, locked: bool) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if locked else msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    FLAGS = os.O_NOFOLLOW | os.O_NONBLOCK  # anyone may have put anything under that name

    def _set_lock(descriptor: int, locked: bool) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


def lock_path(gpu: DeviceInfo) -> Path:
    """The file is in /tmp where there is one, as TMPDIR differs from user to user and from job to job."""
    folder = "/tmp" if os.name == "posix" and os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return Path(folder, f"gpumemlab-{gpu.uuid}.lock")


@contextmanager
def locked(gpu: DeviceInfo, waiting: Callable[[], object]) -> Iterator[None]:
    """Hold the GPU's lock. `waiting` is called again and again while another run has it.

    The file has one byte while it is held. A killed run leaves that behind, and its context outlasts its lock.
    """
    with _open(lock_path(gpu)) as file:
        _acquire(file.fileno(), waiting)
        try:
            give_up = time.monotonic() + ENDING_SECONDS
            after_a_kill = os.fstat(file.fileno()).st_size > 0
            while after_a_kill and why_shared(gpu) and time.monotonic() < give_up:
                time.sleep(POLL_SECONDS)
            file.truncate(1)
            yield
        finally:
            file.truncate(0)
            _set_lock(file.fileno(), False)  # closing would not do where a fork shares the descriptor


def _open(path: Path) -> IO[bytes]:
    """Open the file for writing, which NFS demands of a lock."""
    try:
        try:
            descriptor = os.open(path, FLAGS | os.O_RDWR | os.O_CREAT | os.O_EXCL)
            path.chmod(0o666)
        except FileExistsError:  # Linux refuses O_CREAT on another user's file in /tmp
            descriptor = os.open(path, FLAGS | os.O_RDWR)
    except OSError as error:
        raise RunError(f"cannot open the GPU's lock {path}: {error.strerror}") from None
    if os.fstat(descriptor).st_nlink > 1:
        os.close(descriptor)
        raise RunError(f"the GPU's lock {path} is a link to another file: remove it")
    return open(descriptor, "r+b", buffering=0)


def _acquire(descriptor: int, waiting: Callable[[], object]) -> None:
    for attempt in range(int(WAIT_SECONDS / POLL_SECONDS)):
        with suppress(BlockingIOError, PermissionError):
            return _set_lock(descriptor, True)
        if attempt == PATIENT_ATTEMPTS:
            print(f"gpumemlab is waiting for {HOLDER}.", file=sys.stderr)
        waiting()
        time.sleep(POLL_SECONDS)
    raise RunError(f"gave up after waiting {WAIT_SECONDS:.0f} s for {HOLDER}")
