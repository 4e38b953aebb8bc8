"""What makes the CUDA driver load the recorder: the built library, CUPTI and the environment that names them."""

from __future__ import annotations

import glob
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ...model.errors import RunError
from ...model.trace import MAX_EVENTS
from ...results.files import home_folder

SOURCE = Path(__file__).with_name("recorder.c")
PYTHON_PART = Path(__file__).with_name("python_stack.py")
HOOK = "CUDA_INJECTION64_PATH"
SYSTEM_ROOTS = ["/usr/local/cuda", "/opt/cuda", "/usr"]


def tracing_environment() -> dict[str, str]:
    """The caller's environment, with all that the recorder needs but the folder to write in."""
    if sys.platform != "linux":
        raise RunError(f"tracing works only on Linux, not {platform.system()}: trace there, and `cost` the file here")
    if os.environ.get(HOOK):
        raise RunError(f"another profiler is attached ({HOOK} is {os.environ[HOOK]}): trace the program without it")
    return os.environ | {
        "GPUMEMLAB_CUPTI": find_cupti(),
        "GPUMEMLAB_PYTHON": PYTHON_PART.read_text(encoding="utf-8"),
        HOOK: str(built_recorder()),
    }


def find_cupti() -> str:
    if named := os.environ.get("GPUMEMLAB_CUPTI"):
        if not os.path.isfile(named):
            raise RunError(f"GPUMEMLAB_CUPTI is {named}, which is no file: set it to the path of libcupti.so")
        return os.path.abspath(named)
    for pattern in _cupti_folders():
        if found := glob.glob(f"{pattern}/libcupti.so.[0-9]*"):
            return os.path.abspath(min(found))  # the shortest is the name that programs link to
    raise RunError(
        'tracing needs NVIDIA\'s CUPTI library, which was not found: run pip install "cuda-toolkit[cupti]==13.*" '
        "(12.* for CUDA 12), or set GPUMEMLAB_CUPTI to the path of libcupti.so"
    )


def _cupti_folders() -> Iterator[str]:
    """Glob patterns, with this Python's own packages first: they are what its programs load."""
    for packages in filter(None, sys.path):
        yield f"{glob.escape(packages)}/nvidia/cu*/lib"  # cu13, or cuda_cupti for CUDA 12
    roots = [sys.prefix, *map(os.environ.get, ["CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"])]
    if nvcc := shutil.which("nvcc"):
        roots.append(str(Path(nvcc).resolve().parent.parent))
    for root in filter(None, [*roots, *SYSTEM_ROOTS]):
        for folder in "lib", "lib64", "extras/CUPTI/lib64", f"lib/{platform.machine()}-linux-gnu":
            yield f"{glob.escape(root)}/{folder}"
    yield from map(glob.escape, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))


def built_recorder() -> Path:
    """Named by its source and platform, because machines may share a home folder."""
    options = ["-O2", "-shared", "-fPIC", "-pthread", f"-DMOST_EVENTS={MAX_EVENTS}"]
    identity = SOURCE.read_bytes() + f"{options} {platform.machine()} {platform.libc_ver()}".encode()
    library = home_folder().absolute() / "recorders" / f"{hashlib.sha256(identity).hexdigest()[:16]}.so"
    if library.exists():
        return library
    compiler = _compiler()
    try:
        library.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # its code runs in the user's programs
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            built = Path(scratch) / library.name
            _compile([*compiler, *options], built)
            built.replace(library)
    except OSError as error:
        raise RunError(f"cannot write {library} ({error.strerror}): set GPUMEMLAB_HOME to another folder") from None
    return library


def _compiler() -> list[str]:
    for command in shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]:
        if command and shutil.which(command[0]):
            return command
    raise RunError("tracing needs a C compiler once, and there is no cc, gcc or clang: install one, or name it in CC")


def _compile(compiler: list[str], library: Path) -> None:
    command = [*compiler, str(SOURCE), "-o", str(library), "-ldl"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        problem = errors[0] if errors else f"exit code {done.returncode}"
        raise RunError(f"{compiler[0]} cannot build the recorder ({problem}): name another C compiler in CC")
