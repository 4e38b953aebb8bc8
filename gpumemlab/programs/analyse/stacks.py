"""What the stack of a PyTorch allocation tells: the phase of training, the operation, and the calls of modules."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from .readers.frames import FRAMEWORK, NATIVE, Frame, owner, place

BACKWARD, FORWARD, OPTIMIZER, BUILDING, OUTSIDE = "backward", "forward", "optimizer", "building", "outside"

# Each is sought in a stack's text, and the first that is found gives the phase.
PHASES = {
    # The backward pass has a thread of its own: it has no Python frames, or starts in one of PyTorch's hooks.
    BACKWARD: r"\A\Z|:(backward|unpack_hook)$|/torch/(autograd|distributed)/.*\Z",
    FORWARD: r":_call_impl$|/_aot_autograd/",
    OUTSIDE: r"closure$|/parallel/distributed\.py:_ddp_init",  # an optimizer calls the one; the other makes buckets
    OPTIMIZER: r"torch/optim/(?!swa_utils)|/clip_grad\.py:",
    BUILDING: r":(__init__|_apply|__deepcopy__|from_pretrained|_?load\w*model\w*|_materialize\w*)$",
}


class Stack:
    """The Python frames of an allocation, innermost first."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self.frames = [frame for frame in frames if owner(frame["filename"]) != NATIVE]
        self.text = "\n".join(f"{frame['filename']}:{frame['name']}" for frame in self.frames).replace("\\", "/")
        self.phase = next((phase for phase, sign in PHASES.items() if self.has(sign)), OUTSIDE)

    def has(self, pattern: str) -> bool:
        return re.search(pattern, self.text, re.MULTILINE) is not None

    def calls(self) -> list[str]:
        """The lines of the user's and the libraries' code, outermost first."""
        own = [frame for frame in reversed(self.frames) if owner(frame["filename"]) != FRAMEWORK]
        return [f"{place(frame['filename'], frame['line'])}, in {frame['name']}" for frame in own]

    def origin(self) -> str:
        """The innermost of those lines, with the function or layer of PyTorch that it called."""
        function = re.search(
            r"/nn/functional\.py:(\w+)|/(?:nn/modules|optim)/(?!module|container|sparse)(\w+)\.py", self.text
        )
        operation = [f"({function[1] or function[2]})"] if function else []
        return " ".join(self.calls()[-1:] + operation)

    def modules(self) -> tuple[tuple[int, ...], ...]:
        """For each call of a module, outermost first, the lines that it had reached."""
        parts = groupby(reversed(self.frames), lambda frame: frame["name"] == "_call_impl")
        return tuple(tuple(frame["line"] for frame in frames) for is_call, frames in parts if not is_call)[1:]
