"""`trace`: run a program under the recorder, without harm to any file of the user's."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ...model.errors import InputError
from ...results.files import new_name, writable_folder
from .launch import running

if TYPE_CHECKING:
    from .concluding import Traced

RAW_SUFFIX = ".recording"


def trace(command: Sequence[str | Path] | str, out: str | Path | None = None, steps: int | None = None) -> Traced:
    """Run a CUDA program unchanged, save what it allocates, and account for all of its GPU memory.

    `steps` ends a PyTorch job after that many optimizer steps.
    """
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    if not words:
        raise InputError("name the program to trace, as in: gpumemlab trace -- ./app")
    if steps is not None and (not isinstance(steps, int) or steps < 1):
        raise InputError(f"steps must be a whole number of 1 or more, not {steps!r}")
    command_path = Path(words[0])
    stem = re.sub(r"[^\w-]", "_", command_path.stem)[:40]
    path = Path(out).expanduser() if out else Path(new_name(f"trace-{stem}") + ".pickle")
    _require_replaceable(path, words)
    version = _version(path)

    folder, program = command_path, None
    with ExitStack() as stack:
        if folder.suffix != RAW_SUFFIX or not folder.is_dir():  # else an earlier `trace` left it
            folder = path.absolute().with_name(new_name("trace") + RAW_SUFFIX)
            program = stack.enter_context(running(words, folder, steps))
        # This loads pandas, which takes as long as a short program does. So it happens while the program runs.
        from .concluding import conclude
    is_unchanged = _version(path) == version  # the program may have written that file itself
    return conclude(command_path.name, program.returncode if program else 0, folder, path, is_unchanged, steps)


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
