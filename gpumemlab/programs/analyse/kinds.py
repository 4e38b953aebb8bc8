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
WORKSPACES = 2  # of each size: one for the forward pass's thread, and one for the backward pass's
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


class Classifier:
    """Each method gives a yes or no for every block."""

    def __init__(self, blocks: DataFrame, stacks: list[Stack], steps: Array, end: int, annotated: bool) -> None:
        """What is freed from the event `end` on counts as never freed. The ends of `annotated` steps are exact."""
        self.blocks, self.stacks, self.steps, self.annotated = blocks, stacks, steps, annotated
        self.phase, self.end = blocks.phase, end
        self.never_freed = blocks.dropped >= end
        self.steps_lived = steps.searchsorted(blocks.dropped, "right") - steps.searchsorted(blocks.born, "right")

        recorded = blocks[blocks.recorded]
        self.first_pass_starts = recorded.born[recorded.phase.isin([FORWARD, BACKWARD])].min()
        self.pass_ends = backward_passes(recorded)["last"]
        self.pass_number = self.pass_ends.searchsorted(blocks.born)

    def kinds(self) -> Array:
        """The first rule that holds gives a block's kind."""
        rules = [
            (self._is_cublas_workspace(), OTHER),
            (self._is_state(), STATE),
            ((self.phase == BUILDING) | self._is_resident(), WEIGHTS),
            (self._is_gradient(), GRADIENTS),
            ((self.phase == EARLIER) & self._has_size_of_a_weight(), GRADIENTS),
            (self.phase == OPTIMIZER, OPTIMIZER_TEMPORARIES),
            (self.steps_lived > 1, OTHER),
            (self.blocks.dropped < self.first_pass_starts, OTHER),
            (self._is_temporary(), TEMPORARIES),
        ]
        conditions, kinds = zip(*rules, strict=True)
        return numpy.select(conditions, kinds, ACTIVATIONS)

    def _stack_has(self, pattern: str) -> Array:
        matches = numpy.array([stack.has(pattern) for stack in self.stacks])
        return matches[self.blocks.stack_number]

    def _is_cublas_workspace(self) -> Series:
        has_its_size = self.blocks.bytes.isin(WORKSPACE_BYTES)
        could_be = has_its_size & self.never_freed & ~self.phase.isin([BUILDING, OPTIMIZER])
        how_many = could_be.groupby(self.blocks.bytes).transform("sum")
        return could_be & (how_many <= WORKSPACES)

    def _is_resident(self) -> Series:
        """It has no stack, and is there from before the history to its end."""
        lives_through_all_steps = self.steps_lived >= max(len(self.steps), 1)
        return (self.phase == EARLIER) & (self.never_freed | lives_through_all_steps)

    def _has_size_of_a_weight(self) -> Series:
        always_there = (self.blocks.born < self.first_pass_starts) & (self.steps_lived >= len(self.steps))
        weights = self.blocks[(self.phase == BUILDING) | always_there]
        return self.blocks.bytes.isin(weights.bytes)

    def _is_gradient(self) -> Series:
        """It outlives the backward pass that made it. A sharded one has no weight's size, but lasts just one step."""
        if self.annotated:
            outlives_its_pass = (self.steps_lived > 0) | self.never_freed
        else:
            end_of_its_pass = numpy.append(self.pass_ends, 0)[self.pass_number]
            outlives_its_pass = self.blocks.dropped > end_of_its_pass
        return (self.phase == BACKWARD) & outlives_its_pass & (self._has_size_of_a_weight() | (self.steps_lived == 1))

    def _is_state(self) -> Series:
        is_kept = (self.steps_lived > 0) | self._stack_has(":_init_group$")
        state = (self.phase == OPTIMIZER) & is_kept
        if (state & self.blocks.recorded).any():
            return state
        return state | self._is_state_by_size()

    def _is_state_by_size(self) -> Series:
        """Without stacks, each gradient of a pass accounts for one weight of its size, and then for its state."""
        sizes, resident = self.blocks.bytes, self._is_resident()
        gradients_by_size_and_pass = self._is_gradient().groupby([sizes, self.pass_number]).sum()
        weights_by_size = gradients_by_size_and_pass.groupby(level=0).max()
        weights = sizes.map(weights_by_size)
        number_in_its_size = resident.groupby(sizes).cumsum()
        return resident & number_in_its_size.between(weights + 1, weights + STATES_PER_WEIGHT * weights)

    def _is_temporary(self) -> Series:
        next_allocation = self.blocks.born.shift(-1, fill_value=self.end)
        freed_at_once = self.blocks.dropped < next_allocation
        recomputed = self._stack_has(r"(?s):_call_impl$.*/checkpoint\.py")
        return freed_at_once | ((self.phase == BACKWARD) & ~recomputed)


def origins(blocks: DataFrame, stacks: list[Stack]) -> Series:
    """The code behind each block. One of the backward pass takes that of the large activation that is freed next."""
    names = blocks.stack_number.map(Series([stack.origin() for stack in stacks]))
    large_activations = blocks[(blocks.kind == ACTIVATIONS) & (blocks.bytes >= MiB)].sort_values("died")
    freed_next = large_activations.died.searchsorted(blocks.born)
    forward_names = numpy.append(names[large_activations.index], "")[freed_next]
    is_backward = (blocks.phase == BACKWARD) & (names == "") & (forward_names != "")
    names = names.mask(is_backward, "backward pass of " + forward_names.astype(object))
    return names.mask(names == "", blocks.line)
