"""From a recorded stack to the user's `file:line`, or function, that made the call."""

from __future__ import annotations

import os
import re
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from ..analyse.readers import frames

# These are never the user's, and are often too large to be worth opening.
_LIBRARY_MODULE = re.compile(
    r"""/recorders/\w+\.so$ | /(site|dist)-packages/ | /(lib)?python[\d.]*t?(\.so[\d.]*)?$ | /lib-dynload/
    | /(lib(c|m|dl|pthread|stdc\+\+|c\+\+|gcc_s|ffi|gomp|omp|rmm|nccl|nvrtc|nvJitLink|nvinfer\w*|npp\w+)
      | libcu(da|dart|pti|fft\w*|blas\w*|sparse\w*|solver\w*|rand|dnn\w*|tensor\w*)
      | ld-linux[\w-]*)(-[\d.]+)?\.so[\d.]*$
    """,
    re.VERBOSE,
)
_DRIVER_MODULE = re.compile(r"/recorders/|/libcu(pti|da|dart)\.")
_LIBRARY_FUNCTION = re.compile(
    r"""(std|__gnu_cxx|thrust|cub|cuda::(std|mr|experimental|__\w+)|rmm)::
    | __libc_ | _start$ | __cuda | libcudart_static | (__wrapper)?__device_stub""",
    re.VERBOSE,
)
_LIBRARY_HEADER = re.compile(r"/include/(c\+\+|cccl|thrust|cub|cuda/std|rmm|crt)/|/cuda_runtime\.h$")
_CUDA_ENTRY = re.compile(r"(cuda|cufft|cublas|cusparse|cusolver|curand|cudnn|nccl)[A-Z]\w*$")
_UNKNOWN_RECORD = "??\n??:0\n"  # what addr2line says of an address that it does not know
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]")

# As recorder.c writes a stack's frames, innermost first.
_STACK = re.compile(r"(native|python)\t(\d+)(.*)\n")
_ADDRESS = re.compile(r"\t([^\t]*)\t(\d+)")
_PYTHON_FRAME = re.compile(r"\t([^\t]*)\t(-?\d+)\t([^\t]*)")

Address = tuple[str, str]  # a program or shared library, and a return address as an offset in it


class Call(NamedTuple):
    """One frame, real or inlined. The function is empty in a stripped module, and the line is 0 without -g."""

    module: str
    function: str
    file: str
    line: int

    def in_library(self) -> bool:
        if _LIBRARY_HEADER.search(self.file):
            return True
        if self.line and self.function.startswith("std::"):  # an inlined lambda gets the name of what calls it
            return False
        return bool(_LIBRARY_FUNCTION.match(self.function))


class Stacks:
    """The stacks in a process's events, by number. It runs addr2line once for each module."""

    def __init__(self, lines: Iterable[str]) -> None:
        self.native: dict[str, str] = defaultdict(str)  # as written
        self._python: dict[str, str] = defaultdict(str)
        offsets = defaultdict(set)
        for match in filter(None, map(_STACK.match, lines)):
            kind, number, written = match.groups()
            if kind == "python":
                self._python[number] = written
            else:
                self.native[number] = written
                for module, offset in _ADDRESS.findall(written):
                    offsets[module].add(offset)
        self._calls: dict[Address, list[Call]] = {}
        for module, wanted in offsets.items():
            if not _LIBRARY_MODULE.search(module):
                self._look_up(module, wanted)
        self.where = cache(self._where)
        self.without_lines = ""  # a module of the user's that was blamed, and has no debug information

    def _look_up(self, module: str, offsets: set[str]) -> None:
        """Finds each address's calls, innermost first: there are several where functions were inlined."""
        # A return address is just past its call, and may be on the next line.
        question = "\n".join(hex(int(offset) - 1) for offset in offsets)
        tool = os.environ.get("ADDR2LINE", "addr2line")  # which conda's binutils sets, as it does CXXFILT
        answer = _ask(question, tool, "--addresses", "--functions", "--inlines", "--demangle", "-e", module)
        _, *records = re.split(r"(?m)^0x[0-9a-f]+\n", answer)
        for offset, record in zip_longest(offsets, records, fillvalue=_UNKNOWN_RECORD):
            rows = re.findall(r"(.*)\n(.*):(\d*).*\n", record)
            calls = [Call(module, function_name(name), file, int(line or 0)) for name, file, line in rows]
            self._calls[module, offset] = calls

    def _where(self, number: str) -> str:
        native = _ADDRESS.findall(self.native[number])
        python = _PYTHON_FRAME.findall(self._python[number])
        call = self._user_call(native)
        if call and call.line:
            return frames.place(call.file, call.line)
        if python:
            return frames.user_line(python_frames(python))
        if call:
            self.without_lines = Path(call.module).name
            return call.function or self.without_lines
        # This thread runs none of the user's code.
        return next((Path(module).name for module, _ in native if not _DRIVER_MODULE.search(module)), "")

    def _user_call(self, native: list[Address]) -> Call | None:
        calls = [call for address in native for call in self._calls.get(address, ())]
        # The insides of a statically linked CUDA library have any names at all, so skip to where it was entered.
        start = 0
        for depth, call in enumerate(calls):
            if not call.line and _CUDA_ENTRY.match(call.function):
                start = depth + 1
            elif call.line and not call.in_library():
                break
        own = [call for call in calls[start:] if not call.in_library()]
        for call in own:
            if call.line and call.module == own[0].module:  # any before it were linked in without -g
                return call
        return own[0] if own else None


def python_frames(stack: Iterable[tuple[str, int | str, str]]) -> list[frames.Frame]:
    return [{"filename": file, "line": int(line), "name": name} for file, line, name in stack]


@cache
def kernel_name(symbol: str) -> str:
    """Its name without namespaces and arguments. Without binutils it stays mangled."""
    signature = _ask(symbol, os.environ.get("CXXFILT", "c++filt"))
    return function_name(signature).rpartition("::")[2] or symbol


def _ask(question: str, *command: str) -> str:
    """What the command prints, or nothing if it is not installed."""
    try:
        return subprocess.run(command, input=question, capture_output=True, errors="replace").stdout
    except OSError:
        return ""


def function_name(signature: str) -> str:
    """`void grid::fill<float>(int) const` is `grid::fill`."""
    name = signature.replace("(anonymous namespace)::", "").removeprefix("??")
    name = re.sub(r"operator\b.*", "operator", name)
    while _INNERMOST_BRACKETS.search(name):
        name = _INNERMOST_BRACKETS.sub("", name)
    return name.replace(" const", "").strip().rpartition(" ")[2]
