"""`trace`: run a program with the recorder in it, as a shell would. It keeps its input, output and signals."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

from ...model.errors import InputError, RunError
from ...model.trace import MAX_EVENTS
from ...results.files import home_folder, new_name, short_digest, writable_folder

if TYPE_CHECKING:
    from .concluding import Traced

SOURCE = Path(__file__).with_name("recorder.c")
INJECTED = Path(__file__).with_name("injected")
RAW_SUFFIX = ".recording"
HOOK = "CUDA_INJECTION64_PATH"
PASSED_ON = "SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"


def trace(command: Sequence[str | Path] | str, out: str | Path | None = None, steps: int | None = None) -> Traced:
    """Run a CUDA program unchanged, save what it allocates, and account for all of its GPU memory.

    `steps` ends a PyTorch job after that many optimizer steps.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    if not words:
        raise InputError("name the program to trace, as in: gpumemlab trace -- ./app")
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps must be a whole number of 1 or more, not {steps!r}")
    program = Path(words[0])
    stem = re.sub(r"[^\w-]", "_", program.stem)[:40]
    path = Path(out or new_name(f"trace-{stem}") + ".pickle").expanduser()
    _require_replaceable(path, words)
    version = _version(path)

    if program.suffix == RAW_SUFFIX and program.is_dir():  # an earlier `trace` left it
        folder = program
        return_code = 0
    else:
        folder = path.absolute().with_name(new_name("trace") + RAW_SUFFIX)
        return_code = _run(words, folder, steps)
    if _version(path) != version:  # the program has written that file itself
        path = path.with_stem(new_name(path.stem))

    from .concluding import conclude

    return conclude(program.name, return_code, folder, path, steps)


def _require_replaceable(path: Path, words: list[str]) -> None:
    """The only file that `trace` ever replaces is an earlier trace that the command does not use."""
    # A word may be a shell's whole command line, or --option=FILE.
    names = [*words, *re.findall(r"""[^\s=<>|;&,'"]+""", " ".join(words)), "/dev/stdin", "/dev/stdout", "/dev/stderr"]
    if os.path.realpath(path) in map(os.path.realpath, names):
        raise InputError(f"cannot write the trace to {path}: the command itself uses that file")
    if os.path.exists(path) and not _is_a_trace(path):
        raise InputError(f"cannot write the trace to {path}: it exists, and is no trace")
    writable_folder(path.parent)


def _is_a_trace(path: Path) -> bool:
    """An empty file counts as one, as replacing it loses nothing."""
    from ..analyse.sources import open_sources

    with suppress(InputError):
        return path.is_file() and (not path.stat().st_size or bool(open_sources(path)))
    return False


def _version(path: Path) -> int | None:
    return path.stat().st_ctime_ns if os.path.exists(path) else None


def tracing_environment(folder: Path, steps: int | None) -> dict[str, str]:
    """The caller's environment, with all that makes a program record its events in the folder."""
    if sys.platform != "linux":
        raise RunError("tracing works only on Linux: trace there, and `cost` the file here")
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
    writable_folder(library.parent).chmod(0o700)  # its code runs in the user's programs
    built = library.with_name(new_name("building"))  # so that no other `trace` loads half of it
    if subprocess.run([*compiler, SOURCE, "-o", built, *options], stdin=subprocess.DEVNULL).returncode:
        raise RunError(f"{compiler[0]} cannot build the recorder: name another C compiler in CC")
    return built.replace(library)


def _run(command: list[str], folder: Path, steps: int | None) -> int:
    """Gives the program's return code. Signals go to the program, and we stay to save its trace."""
    environment = tracing_environment(folder, steps)
    folder.mkdir(mode=0o700)
    signals: list[int] = []

    def catch(number: int, frame: object) -> None:
        if not _came_from_the_keyboard(number):
            signals.append(number)

    with ExitStack() as handlers:
        with suppress(ValueError):  # only the main thread can catch signals
            for name in PASSED_ON:
                number = signal.Signals[name]
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the program must inherit
                    earlier = signal.signal(number, catch)
                    handlers.callback(signal.signal, number, earlier)
        try:
            program = subprocess.Popen(command, env=environment, close_fds=False)
        except OSError as error:
            folder.rmdir()
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from None

        # This loads pandas, which takes as long as a short program does. So it happens while the program runs.
        from . import concluding  # noqa: F401

        while program.poll() is None:
            time.sleep(0.01)
            if signals:
                program.send_signal(signals.pop(0))
    return program.returncode


def _came_from_the_keyboard(number: int) -> bool:
    """Ctrl-C reaches our whole process group, so the program has had it already."""
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return number in (signal.SIGINT, signal.SIGQUIT) and os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
