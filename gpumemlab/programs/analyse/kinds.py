"""What each block of a PyTorch job is, from the phase that made it and how long it lived."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

import numpy
from pandas import DataFrame, Series

from ...model.layout import Array
from ...model.sizes import KiB, MiB
from ...plots.answer import Row
from .readers.frames import FRAMEWORK, NATIVE, Frame, owner, place

KINDS = "weights", "gradients", "optimizer_state", "optimizer_temporaries", "activations", "temporaries", "other"
WEIGHTS, GRADIENTS, STATE, OPTIMIZER_TEMPORARIES, ACTIVATIONS, TEMPORARIES, OTHER = KINDS

WORKSPACE_BYTES = 32 * MiB, 8320 * KiB, MiB  # cuBLAS's on Hopper and before it, and cuBLASLt's
WORKSPACES = 2  # of each size: one for the forward pass's thread, and one for the backward pass's

BACKWARD, FORWARD, OPTIMIZER, BUILDING, OUTSIDE = "backward", "forward", "optimizer", "building", "outside"
EARLIER = "earlier"  # the phase of a block from before the history that has no stack

# Each is sought in a stack's lines of `file:function`, innermost first. The first that is found gives the phase.
PHASES = {
    # The backward pass has a thread of its own: it has no Python frames, or starts in one of PyTorch's hooks.
    BACKWARD: r"\A\Z|:(backward|unpack_hook)$|/torch/(autograd|distributed)/.*\Z",
    FORWARD: r":_call_impl$|/_aot_autograd/",
    OUTSIDE: r"closure$|/parallel/distributed\.py:_ddp_init",  # an optimizer calls the one; the other makes buckets
    OPTIMIZER: r"torch/optim/(?!swa_utils)|/clip_grad\.py:",
    BUILDING: r":(__init__|_apply|__deepcopy__|from_pretrained|_?load\w*model\w*|_materialize\w*)$",
}
# What else a stack can show of its block.
SIGNS = {
    "starts_state": r":_init_group$",
    "is_unfused": r":_(multi|single)_tensor_(adam|sgd|adagrad)",
    "is_checkpointed": r"/utils/checkpoint\.py",
    "is_recomputed": r"(?s):_call_impl$.*/checkpoint\.py",
    "is_compiled": r"/_inductor/",
}
OPERATION = r"/nn/functional\.py:(\w+)|/(?:nn/modules|optim)/(?!module|container|sparse)(\w+)\.py"


def describe_stack(stack: Sequence[Frame]) -> Row:
    """The columns that an allocation's stack gives its block. Beside the `phase` and the SIGNS, they are:

    - `calls`: the lines of the user's and the libraries' code, outermost first;
    - `origin`: the innermost of those, with the function or layer of PyTorch that it called;
    - `path`: for each call of a module, outermost first, the lines that it had reached.
    """
    python_frames = [frame for frame in stack if owner(frame["filename"]) != NATIVE]
    text = "\n".join(f"{frame['filename']}:{frame['name']}" for frame in python_frames).replace("\\", "/")

    def has(pattern: str) -> bool:
        return bool(re.search(pattern, text, re.MULTILINE))

    outermost_first = python_frames[::-1]
    calls = [
        f"{place(frame['filename'], frame['line'])}, in {frame['name']}"
        for frame in outermost_first
        if owner(frame["filename"]) != FRAMEWORK
    ]
    function = re.search(OPERATION, text)
    operation = [f"({function[1] or function[2]})"] if function else []
    parts = groupby(outermost_first, lambda frame: frame["name"] == "_call_impl")
    lines_between_calls = [tuple(frame["line"] for frame in frames) for is_call, frames in parts if not is_call]
    return {
        "phase": next((phase for phase, sign in PHASES.items() if has(sign)), OUTSIDE),
        "calls": calls,
        "origin": " ".join(calls[-1:] + operation),
        "path": tuple(lines_between_calls[1:]),
        **{name: has(sign) for name, sign in SIGNS.items()},
    }


def backward_passes(blocks: DataFrame) -> DataFrame:
    """The events of the `first` and `last` allocation of each that was recorded."""
    forward_so_far = (blocks.phase == FORWARD).cumsum()
    return blocks.born[blocks.recorded & (blocks.phase == BACKWARD)].groupby(forward_so_far).agg(["first", "last"])


def classify(blocks: DataFrame, steps: Array, end: int, annotated: bool) -> Array:
    """Each block's kind. What is freed from the event `end` on counts as never freed. `annotated` steps are exact."""
    sizes, born, dropped, phase = blocks.bytes, blocks.born, blocks.dropped, blocks.phase
    never_freed = dropped >= end
    steps_lived = steps.searchsorted(dropped, "right") - steps.searchsorted(born, "right")
    first_pass_starts = born[blocks.recorded & phase.isin([FORWARD, BACKWARD])].min()
    pass_ends = backward_passes(blocks)["last"]
    pass_number = pass_ends.searchsorted(born)

    could_be_workspace = sizes.isin(WORKSPACE_BYTES) & never_freed & ~phase.isin([BUILDING, OPTIMIZER])
    is_workspace = could_be_workspace & (could_be_workspace.groupby(sizes).transform("sum") <= WORKSPACES)

    # A resident block has no stack, and is there from before the history to its end.
    is_resident = (phase == EARLIER) & (never_freed | (steps_lived >= max(len(steps), 1)))
    is_always_there = (born < first_pass_starts) & (steps_lived >= len(steps))
    has_size_of_a_weight = sizes.isin(sizes[(phase == BUILDING) | is_always_there])

    # A gradient outlives the backward pass that made it. A sharded one has no weight's size, but lasts just one step.
    if annotated:
        outlives_its_pass = (steps_lived > 0) | never_freed
    else:
        outlives_its_pass = dropped > numpy.append(pass_ends, 0)[pass_number]
    is_gradient = (phase == BACKWARD) & outlives_its_pass & (has_size_of_a_weight | (steps_lived == 1))

    is_state = (phase == OPTIMIZER) & ((steps_lived > 0) | blocks.starts_state)
    if not any(is_state & blocks.recorded):
        # Each gradient of a pass accounts for one resident weight of its size, and then for Adam's two states.
        gradients_by_size_and_pass = is_gradient.groupby([sizes, pass_number]).sum()
        weights = sizes.map(gradients_by_size_and_pass.groupby(level=0).max())
        number_in_its_size = is_resident.groupby(sizes).cumsum()
        is_state |= is_resident & number_in_its_size.between(weights + 1, 3 * weights)

    is_freed_at_once = dropped < born.shift(-1, fill_value=end)
    rules = [  # the first that holds gives the kind
        (is_workspace, OTHER),
        (is_state, STATE),
        ((phase == BUILDING) | is_resident, WEIGHTS),
        (is_gradient, GRADIENTS),
        ((phase == EARLIER) & has_size_of_a_weight, GRADIENTS),
        (phase == OPTIMIZER, OPTIMIZER_TEMPORARIES),
        (steps_lived > 1, OTHER),
        (dropped < first_pass_starts, OTHER),
        (is_freed_at_once, TEMPORARIES),
        ((phase == BACKWARD) & ~blocks.is_recomputed, TEMPORARIES),
    ]
    conditions, kinds = zip(*rules, strict=True)
    return numpy.select(conditions, kinds, ACTIVATIONS)


def origins(blocks: DataFrame) -> Series:
    """The code behind each block. One of the backward pass takes that of the large activation that is freed next."""
    large_activations = blocks[(blocks.kind == ACTIVATIONS) & (blocks.bytes >= MiB)].sort_values("died")
    freed_next = large_activations.died.searchsorted(blocks.born)
    forward_origins = numpy.append(large_activations.origin, "")[freed_next]
    is_backward = (blocks.phase == BACKWARD) & (forward_origins != "")
    stand_ins = blocks.line.mask(is_backward, "backward pass of " + forward_origins)
    return blocks.origin.mask(blocks.origin == "", stand_ins)
