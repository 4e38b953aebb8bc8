"""`trace`: run a program under the recorder. It starts first, and the slow imports happen while it runs."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...model.errors import InputError
from ...results.files import new_name, require_output
from .injection import tracing_environment
from .raw import NOTES_FILES, RawFolder
from .running import run_program

if TYPE_CHECKING:
    from .answer import Traced

RAW_SUFFIX = ".recording"


def trace(command: Sequence[str | Path] | str, out: str | Path | None = None) -> Traced:
    """Run a CUDA program unchanged, save its allocations as a CSV, and say what they cost."""
    words = shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
    if not words:
        raise InputError("name the program to trace, as in: gpumemlab trace -- ./app")
    program = Path(words[0])
    path = _output_path(words, out)
    if program.suffix == RAW_SUFFIX and program.is_dir():  # what an earlier `trace` left
        if not any(program.glob(NOTES_FILES)):
            raise InputError(f"{program} holds no events")
        raw, return_code = RawFolder(program), 0
    else:
        environment = tracing_environment()
        raw = RawFolder(path.absolute().with_name(new_name("trace") + RAW_SUFFIX))
        raw.path.mkdir()
        try:
            return_code = run_program(words, environment | {"GPUMEMLAB_EVENTS": str(raw.path)}, _early_work(raw))
        except InputError:
            raw.remove()
            raise

    from .concluding import conclude

    return conclude(program.name, return_code, raw, path)


def _early_work(raw: RawFolder) -> Iterator[bool]:
    """What can be done while the program runs."""
    from .concluding import get_ready

    get_ready()
    while True:
        yield raw.read_some()


def _output_path(words: list[str], out: str | Path | None) -> Path:
    stem = re.sub(r"[^\w-]", "_", Path(words[0]).stem)[:40]
    path = Path(out).expanduser() if out else Path(new_name(f"trace-{stem}") + ".csv")
    if path.exists():
        if not path.is_file():
            raise InputError(f"cannot write the trace to {path}: it is no ordinary file")
        if any(os.path.exists(word) and path.samefile(word) for word in words):
            raise InputError(f"cannot write the trace to {path}: the command itself uses that file")
    require_output(path, source=Path(words[0]))
    return path
