"""What each block of a PyTorch job is, from the phase that made it and how long it lived."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

import numpy
from pandas import DataFrame, Series

from ...model.sizes import KiB, MiB
from .readers.frames import FRAMEWORK, NATIVE, Frame, owner, place
from .usage import Array

KINDS = "weights", "gradients", "optimizer_state", "optimizer_temporaries", "activations", "temporaries", "other"
WEIGHTS, GRADIENTS, STATE, OPTIMIZER_TEMPORARIES, ACTIVATIONS, TEMPORARIES, OTHER = KINDS

EARLIER = "earlier"  # the phase of a block from before the history that has no stack
WORKSPACE_BYTES = 32 * MiB, 8320 * KiB, MiB  # cuBLAS's on Hopper and before it, and cuBLASLt's
STATES_PER_WEIGHT = 2  # Adam's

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


OPERATION = re.compile(r"/nn/functional\.py:(\w+)|/(?:nn/modules|optim)/(?!module|container|sparse)(\w+)\.py")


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
        function = OPERATION.search(self.text)
        operation = [f"({function[1] or function[2]})"] if function else []
        return " ".join(self.calls()[-1:] + operation)

    def modules(self) -> tuple[tuple[int, ...], ...]:
        """For each call of a module, outermost first, the lines that it had reached."""
        parts = groupby(reversed(self.frames), lambda frame: frame["name"] == "_call_impl")
        return tuple(tuple(frame["line"] for frame in frames) for is_call, frames in parts if not is_call)[1:]


def backward_passes(blocks: DataFrame) -> DataFrame:
    """The events of the `first` and `last` allocation of each."""
    forward_so_far = (blocks.phase == FORWARD).cumsum()
    return blocks.born[blocks.phase == BACKWARD].groupby(forward_so_far).agg(["first", "last"])


def classify(blocks: DataFrame, stacks: list[Stack], steps: Array, end: int, annotated: bool) -> Array:
    """The kind of each block. What is freed from the event `end` on counts as never freed.

    The ends of `annotated` steps are exact, and come before the gradients are freed.
    """
    phase, born, died = blocks.phase, blocks.born, blocks.dropped
    recorded = blocks[blocks.recorded]
    passes = backward_passes(recorded)
    start = recorded.born[recorded.phase.isin([FORWARD, BACKWARD])].min()
    steps_lived = steps.searchsorted(died, "right") - steps.searchsorted(born, "right")
    never_freed = died >= end
    is_earlier = phase == EARLIER

    # A gradient has the size of a weight, and outlives the backward pass that made it.
    own_pass = passes["last"].searchsorted(born)
    end_of_pass = numpy.append(passes["last"], 0)[own_pass]
    weight_sized = blocks.bytes.isin(blocks.bytes[(phase == BUILDING) | ((born < start) & (steps_lived >= len(steps)))])
    outlives = (steps_lived > 0) | never_freed if annotated else died > end_of_pass
    gradient = (phase == BACKWARD) & outlives & (weight_sized | (steps_lived == 1))

    candidates = never_freed & ~phase.isin([BUILDING, OPTIMIZER]) & blocks.bytes.isin(WORKSPACE_BYTES)
    workspace = candidates & (candidates.groupby(blocks.bytes).transform("sum") <= 2)  # one for each thread

    initialises = numpy.array([stack.has(":_init_group$") for stack in stacks])[blocks.stack_number]
    state = (phase == OPTIMIZER) & ((steps_lived > 0) | initialises)
    resident = is_earlier & (never_freed | (steps_lived >= max(len(steps), 1)))
    if not (state & blocks.recorded).any():
        # Without stacks, each gradient of a pass accounts for one weight of its size, and for the optimizer's state.
        gradients = blocks.bytes.map(gradient.groupby([blocks.bytes, own_pass]).sum().groupby(level=0).max())
        number_of_its_size = resident.groupby(blocks.bytes).cumsum()
        state |= resident & number_of_its_size.between(gradients + 1, (1 + STATES_PER_WEIGHT) * gradients)

    recomputed = numpy.array([stack.has(r"(?s):_call_impl$.*/checkpoint\.py") for stack in stacks])[blocks.stack_number]
    next_born = born.shift(-1, fill_value=end)
    rules = [
        (workspace, OTHER),
        (state, STATE),
        ((phase == BUILDING) | resident, WEIGHTS),
        (gradient | (is_earlier & weight_sized), GRADIENTS),
        (phase == OPTIMIZER, OPTIMIZER_TEMPORARIES),
        ((steps_lived > 1) | (died < start), OTHER),
        ((died < next_born) | ((phase == BACKWARD) & ~recomputed), TEMPORARIES),
    ]
    return numpy.select(*zip(*rules, strict=True), ACTIVATIONS)


def origins(blocks: DataFrame, stacks: list[Stack]) -> Series:
    """The code behind each block. One of the backward pass takes that of the large activation that is freed next."""
    names = Series([stack.origin() for stack in stacks]).iloc[blocks.stack_number].set_axis(blocks.index)
    freed = blocks.died[(blocks.kind == ACTIVATIONS) & (blocks.bytes >= MiB)].sort_values()
    following = numpy.append(names[freed.index], "")[freed.searchsorted(blocks.born)]
    is_backward = (blocks.phase == BACKWARD) & (names == "") & (following != "")
    names = names.mask(is_backward, "backward pass of " + following.astype(object))
    return names.mask(names == "", blocks.line)
