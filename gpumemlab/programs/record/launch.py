"""Runs the user's program with the recorder in it, as a shell would: it keeps its input, output and signals."""

from __future__ import annotations

import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from ...model.errors import InputError, RunError
from ...model.trace import MAX_EVENTS
from ...results.files import home_folder, short_digest

SOURCE = Path(__file__).with_name("recorder.c")
INJECTED = Path(__file__).with_name("injected")
HOOK = "CUDA_INJECTION64_PATH"
PASSED_ON = "SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"


def tracing_environment(folder: Path, steps: int | None) -> dict[str, str]:
    """The caller's environment, with all that makes a program record its events in the folder."""
    if sys.platform != "linux":
        raise RunError(f"tracing works only on Linux, not {platform.system()}: trace there, and `cost` the file here")
    if os.environ.get(HOOK):
        raise RunError(f"another profiler is attached ({HOOK} is {os.environ[HOOK]}): trace the program without it")
    return os.environ | {
        "GPUMEMLAB_CUPTI": find_cupti(),
        "GPUMEMLAB_EVENTS": str(folder),
        "GPUMEMLAB_STEPS": str(steps or ""),
        "PYTHONPATH": f"{INJECTED}:{os.environ.get('PYTHONPATH', '')}".removesuffix(":"),
        HOOK: str(built_recorder()),
    }


def find_cupti() -> str:
    if named := os.environ.get("GPUMEMLAB_CUPTI"):
        if not os.path.isfile(named):
            raise RunError(f"GPUMEMLAB_CUPTI is {named}, which is no file: set it to the path of libcupti.so")
        return os.path.abspath(named)
    try:
        return str(load_nvidia_dynamic_lib("cupti").abs_path)
    except DynamicLibNotFoundError:
        raise RunError(
            'tracing needs NVIDIA\'s CUPTI library, which was not found: run pip install "cuda-toolkit[cupti]==13.*" '
            "(12.* for CUDA 12), or set GPUMEMLAB_CUPTI to the path of libcupti.so"
        ) from None


def built_recorder() -> Path:
    """The compiled library. It is named by its source and platform, because machines may share a home folder."""
    options = ["-O2", "-shared", "-fPIC", "-pthread", f"-DMOST_EVENTS={MAX_EVENTS}", "-ldl"]
    identity = SOURCE.read_bytes(), options, platform.machine(), platform.libc_ver()
    library = home_folder().absolute() / "recorders" / f"{short_digest(identity)}.so"
    if library.exists():
        return library
    compiler = shlex.split(os.environ.get("CC", "")) or [shutil.which("gcc") or shutil.which("clang") or "cc"]
    if not shutil.which(compiler[0]):
        raise RunError(f"tracing needs a C compiler once, and there is no {compiler[0]}: install gcc, or set CC")
    try:
        library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # its code runs in the user's programs
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch, library.name)
            subprocess.run([*compiler, SOURCE, "-o", built, *options], stdin=subprocess.DEVNULL, check=True)
            built.replace(library)
    except subprocess.CalledProcessError:
        raise RunError(f"{compiler[0]} cannot build the recorder: name another C compiler in CC") from None
    except OSError as error:
        raise RunError(f"cannot write {library} ({error.strerror}): set GPUMEMLAB_HOME to another folder") from None
    return library


@contextmanager
def running(command: list[str], folder: Path, steps: int | None) -> Iterator[subprocess.Popen[bytes]]:
    """Starts the program, and waits for it at the end. Signals go to the program, and we stay to save its trace."""
    environment = tracing_environment(folder, steps)
    folder.mkdir(mode=0o700)
    signals: list[int] = []
    with _handling_signals(lambda number, frame: signals.append(number)):
        try:
            program = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            folder.rmdir()
            hint = f" (did you mean ./{command[0]}?)" if "/" not in command[0] and os.path.isfile(command[0]) else ""
            raise InputError(f"cannot run {command[0]}: {error.strerror}{hint}") from None
        yield program
        while program.poll() is None:
            time.sleep(0.01)
            if signals and not _came_from_the_keyboard(number := signals.pop(0)):
                program.send_signal(number)


@contextmanager
def _handling_signals(handler: Callable[[int, object], None]) -> Iterator[None]:
    before = {}
    if threading.current_thread() is threading.main_thread():
        for name in PASSED_ON:
            number = signal.Signals[name]
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the program must inherit
                before[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _came_from_the_keyboard(number: int) -> bool:
    """Ctrl-C reaches our whole process group, so the program has had it already."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
