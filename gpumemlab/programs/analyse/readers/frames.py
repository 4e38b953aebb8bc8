"""Which line of a stack to blame for an allocation: the user's own, not the framework's."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import PureWindowsPath
from typing import Any

Frame = Mapping[str, Any]  # filename, line and name, as in a PyTorch snapshot

# PyTorch runs the backward pass on a thread of its own, which has no Python stack.
BACKWARD_PASS = "backward pass"
NO_FRAME = f"{BACKWARD_PASS} (or other code with no Python frame)"

# Whose code a file is, from the most telling to the least.
USER, LIBRARY, FRAMEWORK, NATIVE = range(4)

_PYTHON = re.compile(r"\.(py|pyx|ipynb)$|^<")
_INSTALLED = re.compile(r"/(site|dist)-packages/|/transformers_modules/")
_FRAMEWORK = re.compile(
    r"""-packages/(torch|triton|cupy|cupyx|cupy_backends|nvmath|numba|numba_cuda|cuda|jax|jaxlib)/
    | -packages/(gpumemlab|IPython|ipykernel)/
    | (^|/)(torch|cupy|cupyx)/(_\w+|nn|optim|autograd|amp|cuda|distributed|utils|fft|linalg|random)[/.]
    | /torchinductor_ | /torch_compile_cache/ | ^<(eval_with_key|frozen)  # generated code
    | /(lib(64)?/python3[.\dt]*|Lib)/(?!(site|dist)-packages/)            # the standard library
    """,
    re.VERBOSE,
)
_BACKWARD_NODE = re.compile(r"torch::autograd::(?:generated::)?(\w+Backward\d*|AccumulateGrad)::apply")
_NATIVE_FRAMEWORK = re.compile(r"_|[^(]*\b(c10|at|torch|std)::")  # in a function's name, not its arguments


def user_line(frames: Sequence[Frame]) -> str:
    """`file:line` for a stack that is listed innermost first, or what can be said of one with no such line."""
    frame = blamed_frame(frames)
    if not frame:
        for each in frames:
            if step := _backward_step(each["name"]):
                return step
        frame = _innermost(frames, FRAMEWORK) or next(filter(_is_users_cpp, frames), None)
    return place(frame["filename"], frame["line"]) if frame else NO_FRAME


def blamed_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame of the user's code; failing that, of an installed library other than the framework."""
    return _innermost(frames, USER) or _innermost(frames, LIBRARY)


@cache
def place(filename: str, line: int) -> str:
    path = PureWindowsPath(filename)  # which takes either kind of slash
    if cell := re.match(r"<ipython-input-(\d+)-", filename):
        return f"cell {cell[1]}:{line}"
    if path.parent.name.startswith("ipykernel_"):
        return f"cell {path.stem}:{line}"
    if path.name.startswith("__"):
        return f"{path.parent.name}/{path.name}:{line}"
    return f"{path.name}:{line}"


@cache
def owner(filename: str) -> int:
    path = filename.replace("\\", "/")
    if not _PYTHON.search(path):
        return NATIVE
    if _FRAMEWORK.search(path):
        return FRAMEWORK
    return LIBRARY if _INSTALLED.search(path) else USER


def _innermost(frames: Sequence[Frame], whose: int) -> Frame | None:
    return next((frame for frame in frames if owner(frame["filename"]) == whose), None)


def _is_users_cpp(frame: Frame) -> bool:
    return frame["line"] and not _NATIVE_FRAMEWORK.match(frame["name"])


@cache
def _backward_step(function: str) -> str:
    """What to call a stack with this function in it, if that proves it to be of the backward pass."""
    if node := _BACKWARD_NODE.match(function):
        return f"{BACKWARD_PASS} ({node[1]})"
    if function == "backward" or function.startswith("torch::autograd::Engine::"):
        return BACKWARD_PASS
    return ""
