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

from ..model.errors import RunError
from .devices import DeviceInfo

WAIT_SECONDS = 600.0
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
def lock_file(gpu: DeviceInfo) -> Iterator[int]:
    """Open the GPU's lock file for writing, which NFS demands of a lock. Nothing is ever written to it."""
    path = lock_path(gpu)
    try:
        try:
            descriptor = os.open(path, FLAGS | os.O_RDWR | os.O_CREAT | os.O_EXCL)
            path.chmod(0o666)
        except FileExistsError:  # Linux refuses O_CREAT on another user's file in /tmp
            descriptor = os.open(path, FLAGS | os.O_RDWR)
    except OSError as error:
        raise RunError(f"cannot open the GPU's lock {path}: {error.strerror}") from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(descriptor: int, waiting: Callable[[], object]) -> Iterator[None]:
    """Hold the lock. `waiting` is called again and again while another run has it."""
    for attempt in range(int(WAIT_SECONDS / POLL_SECONDS)):
        with suppress(BlockingIOError, PermissionError):
            _set_lock(descriptor, True)
            break
        if attempt == PATIENT_ATTEMPTS:
            print(f"gpumemlab is waiting for {HOLDER}.", file=sys.stderr)
        waiting()
        time.sleep(POLL_SECONDS)
    else:
        raise RunError(f"gave up after waiting {WAIT_SECONDS:.0f} s for {HOLDER}")
    try:
        yield
    finally:
        _set_lock(descriptor, False)  # closing would not do where a fork shares the descriptor
