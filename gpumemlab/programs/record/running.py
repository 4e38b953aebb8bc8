"""Running the user's program as a shell would: it keeps its input, output, signals and exit code."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ...model.errors import InputError

PASSED_ON = "SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"
REST_SECONDS = 0.01


def run_program(command: list[str], environment: dict[str, str], meanwhile: Iterator[bool]) -> int:
    """Popen's return code. While the program runs, `meanwhile` does a little work at a time, and says if it had any."""
    with _signals_collected() as signals, _start(command, environment) as program:
        waiter = threading.Thread(target=program.wait)  # Popen.wait with a timeout would notice the end late
        waiter.start()
        while waiter.is_alive():
            if signals:
                program.send_signal(signals.pop(0))
            elif not next(meanwhile):
                waiter.join(REST_SECONDS)
    return program.returncode


def _start(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        hint = f" (did you mean ./{command[0]}?)" if "/" not in command[0] and os.path.isfile(command[0]) else ""
        raise InputError(f"cannot run {command[0]}: {error.strerror}{hint}") from None


@contextmanager
def _signals_collected() -> Iterator[list[int]]:
    """Those to pass on: the program decides what a signal means, and we stay to save its trace."""
    signals: list[int] = []

    def collect(number: int, frame: object) -> None:
        program_got_it = number in (signal.SIGINT, signal.SIGQUIT) and _has_the_keyboard()
        if not program_got_it:
            signals.append(number)

    before = {}
    if threading.current_thread() is threading.main_thread():
        for name in PASSED_ON:
            number = signal.Signals[name]
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the program must inherit
                before[number] = signal.signal(number, collect)
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _has_the_keyboard() -> bool:
    """Whether Ctrl-C reaches our whole process group."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
