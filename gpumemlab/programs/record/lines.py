"""From a stack of addresses to the user's `file:line`, or function, that made the call."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..analyse.readers import frames
from .notes import Address, Stack

# Never the user's, and often too large to be worth opening.
_LIBRARY_MODULE = re.compile(
    r"""/recorders/\w+\.so$ | /(site|dist)-packages/ | /(lib)?python[\d.]*t?(\.so[\d.]*)?$ | /lib-dynload/
    | /(lib(c|m|dl|pthread|stdc\+\+|c\+\+|gcc_s|ffi|gomp|omp|rmm|nccl|nvrtc|nvJitLink|nvinfer\w*|npp\w+)
      | libcu(da|dart|pti|fft\w*|blas\w*|sparse\w*|solver\w*|rand|dnn\w*|tensor\w*)
      | ld-linux[\w-]*)(-[\d.]+)?\.so[\d.]*$
    """,
    re.VERBOSE,
)
_LIBRARY_FUNCTION = re.compile(
    r"(std|__gnu_cxx|thrust|cub|cuda::(std|mr|experimental|__\w+)|rmm)::|__libc_|_start$|__cudart|libcudart_static"
)
_LIBRARY_HEADER = re.compile(r"/include/(c\+\+|cccl|thrust|cub|cuda/std|rmm|crt)/|/cuda_runtime\.h$")
_CUDA_ENTRY = re.compile(r"(cuda|cufft|cublas|cusparse|cusolver|curand|cudnn|nccl)[A-Z]\w*$")
_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|\([^()]*\)|\[[^\[\]]*\]")


@dataclass(frozen=True)
class Call:
    """One frame, real or inlined. The function is empty in a stripped module, and the line 0 without -g."""

    module: str
    function: str = ""
    file: str = ""
    line: int = 0

    def in_library(self) -> bool:
        return bool(_LIBRARY_FUNCTION.match(self.function) or _LIBRARY_HEADER.search(self.file))


def addr2line() -> str | None:
    return shutil.which(os.environ.get("ADDR2LINE", "addr2line"))  # conda's binutils sets it


class Lines:
    """Looks up the addresses of many stacks with one run of addr2line for each module."""

    def __init__(self, stacks: Iterable[Stack]) -> None:
        offsets = defaultdict(set)
        for stack in stacks:
            for address in stack.native.values():
                offsets[address.module].add(address.offset)
        self._calls: dict[Address, list[Call]] = {}
        for module, wanted in offsets.items():
            if not _LIBRARY_MODULE.search(module):
                self._calls |= _look_up(module, sorted(wanted))
        self.without_lines: set[str] = set()  # the user's modules that were blamed, and have no debug information

    def where(self, stack: Stack) -> str:
        call = self._user_call(stack)
        if call and call.line:
            return frames.place(call.file, call.line)
        if stack.python:
            return frames.user_line(stack.python)
        if call:
            self.without_lines.add(Path(call.module).name)
            return call.function or Path(call.module).name
        return _library_that_called(stack)

    def _user_call(self, stack: Stack) -> Call | None:
        calls = [call for address in stack.native.values() for call in self._calls.get(address, ())]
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


def _library_that_called(stack: Stack) -> str:
    """For a thread that runs none of the user's code."""
    for address in stack.native.values():
        name = Path(address.module).name
        if "/recorders/" not in address.module and not name.startswith(("libcupti.", "libcuda.", "libcudart.")):
            return name
    return ""


def _look_up(module: str, offsets: list[int]) -> dict[Address, list[Call]]:
    """Each address's calls, innermost first: there are several where functions were inlined."""
    found = {Address(module, offset): [Call(module)] for offset in offsets}
    tool = addr2line()
    if not tool:
        return found
    # A return address is just past its call, and may be on the next line.
    question = "\n".join(hex(offset - 1) for offset in offsets)
    command = [tool, "--addresses", "--functions", "--inlines", "--demangle", "-e", module]
    answer = subprocess.run(command, input=question, capture_output=True, text=True, errors="replace").stdout
    _, *records = re.split(r"^0x[0-9a-f]+\n", answer, flags=re.MULTILINE)
    for offset, record in zip(offsets, records, strict=False):
        rows = record.splitlines()
        pairs = zip(rows[::2], rows[1::2], strict=False)
        found[Address(module, offset)] = [_call(module, function, place) for function, place in pairs]
    return found


def _call(module: str, signature: str, place: str) -> Call:
    file, _, line = place.partition(" (discriminator")[0].rpartition(":")
    return Call(module, function_name(signature), file, int(line) if line.isdecimal() else 0)


def function_name(signature: str) -> str:
    """`void grid::fill<float>(int) const` is `grid::fill`."""
    name = signature.replace("(anonymous namespace)::", "").removeprefix("??")
    name = re.sub(r"operator\b.*", "operator", name)
    while _INNERMOST_BRACKETS.search(name):
        name = _INNERMOST_BRACKETS.sub("", name)
    words = name.replace(" const", "").split()
    return words[-1] if words else ""
