"""From a recorded stack to the user's `file:line`, or function, that made the call."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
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
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]")

Address = tuple[str, int]  # a program or shared library, and a return address as an offset in it


class Call(NamedTuple):
    """One frame, real or inlined. The function is empty in a stripped module, and the line is 0 without -g."""

    module: str
    function: str = ""
    file: str = ""
    line: int = 0

    def in_library(self) -> bool:
        if self.line and self.function.startswith("std::"):  # an inlined lambda gets the name of what calls it
            return bool(_LIBRARY_HEADER.search(self.file))
        return bool(_LIBRARY_FUNCTION.match(self.function) or _LIBRARY_HEADER.search(self.file))


class Lines:
    """Looks up the addresses of many stacks, with one run of addr2line for each module."""

    def __init__(self, stacks: Iterable[list[Address]]) -> None:
        offsets = defaultdict(set)
        for stack in stacks:
            for module, offset in stack:
                offsets[module].add(offset)
        self._calls: dict[Address, list[Call]] = {}
        for module, wanted in offsets.items():
            if not _LIBRARY_MODULE.search(module):
                self._calls |= _look_up(module, list(wanted))
        self.without_lines: set[str] = set()  # the user's modules that were blamed, and have no debug information

    def where(self, native: list[Address], python: Sequence[tuple[str, str, str]]) -> str:
        """Both stacks are listed innermost first."""
        call = self._user_call(native)
        if call and call.line:
            return frames.place(call.file, call.line)
        if python:
            return frames.user_line(python_frames(python))
        if call:
            self.without_lines.add(Path(call.module).name)
            return call.function or Path(call.module).name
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


def _look_up(module: str, offsets: list[int]) -> dict[Address, list[Call]]:
    """Each address's calls, innermost first: there are several where functions were inlined."""
    found = {(module, offset): [Call(module)] for offset in offsets}
    # A return address is just past its call, and may be on the next line.
    question = "\n".join(hex(offset - 1) for offset in offsets)
    answer = _ask_binutils("addr2line", question, "--addresses", "--functions", "--inlines", "--demangle", "-e", module)
    _, *records = re.split(r"^0x[0-9a-f]+\n", answer, flags=re.MULTILINE)
    for offset, record in zip(offsets, records, strict=False):
        rows = re.findall(r"(.*)\n(.*):(\d*).*\n", record)
        found[module, offset] = [Call(module, function_name(name), file, int(line or 0)) for name, file, line in rows]
    return found


@cache
def kernel_name(symbol: str) -> str:
    """Its name without namespaces and arguments. Without binutils it stays mangled."""
    return function_name(_ask_binutils("c++filt", symbol)).rpartition("::")[2] or symbol


def _ask_binutils(tool: str, question: str, *options: str) -> str:
    path = shutil.which(os.environ.get(tool.upper().replace("+", "X"), tool))  # conda's sets ADDR2LINE and CXXFILT
    if not path:
        return ""
    return subprocess.run([path, *options], input=question, capture_output=True, text=True, errors="replace").stdout


def function_name(signature: str) -> str:
    """`void grid::fill<float>(int) const` is `grid::fill`."""
    name = signature.replace("(anonymous namespace)::", "").removeprefix("??")
    name = re.sub(r"operator\b.*", "operator", name)
    while _INNERMOST_BRACKETS.search(name):
        name = _INNERMOST_BRACKETS.sub("", name)
    return name.replace(" const", "").strip().rpartition(" ")[2]
