"""The steps of a job that has no optimizer to mark them, such as inference or a simulation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy

from .readers.frames import Frame, is_backward, is_in_a_model
from .usage import Array, Usage

# A guessed loop may be a warm-up, so it needs more turns than a marked one to count.
LEAST_TURNS = 5

# If some operation of a model runs this many times as often as its first, the first is not in a repeated layer.
LEAST_LAYERS = 3


def inferred_steps(usage: Usage, stacks: Sequence[Sequence[Frame]] | None) -> list[int]:
    """The events at which they begin. `stacks` are those of a snapshot's allocations."""
    if stacks is None:
        steps = _turns_of_lines(usage) or _turns_within_a_line(usage)
    elif any(map(is_in_a_model, stacks)):
        steps = _model_calls(usage, stacks)
    else:
        steps = _turns_of_lines(usage) if usage.has_lines else []
    # Capturing CUDA graphs is a loop too, and it rightly keeps each graph's inputs and outputs.
    last_capture = usage.born[numpy.flatnonzero(usage.trace.pools)].max(initial=-1)
    steps = [step for step in steps if step > last_capture]
    return steps if len(steps) >= LEAST_TURNS else []


def _model_calls(usage: Usage, stacks: Sequence[Sequence[Frame]]) -> list[int]:
    """Each call of a PyTorch model is a step. Its layers are not, though they too repeat and keep their outputs."""
    first_block = len(usage.born) - len(stacks)  # those before it predate the history
    inside = [is_in_a_model(stack) for stack in stacks]
    # A history may start within some layer, so a call's first operation is one that follows code outside the model.
    entries = (block for block, (before, now) in enumerate(pairwise(inside), 1) if now and not before)
    opening = stacks[next(entries, 0)]
    repeats, calls = [], []
    was_outside, previous = True, None
    for block, stack in enumerate(stacks):
        if not inside[block]:
            was_outside = True
        elif stack == opening and stack != previous:  # one operation may make several blocks
            repeats.append(first_block + block)
            if was_outside:
                calls.append(first_block + block)
            was_outside = False
        previous = stack
    if len(calls) < LEAST_TURNS and _most_runs(stacks) >= LEAST_LAYERS * len(repeats):
        calls = repeats  # the loop allocates nothing but through the model
    return usage.born[calls].tolist()


def _most_runs(stacks: Sequence[Sequence[Frame]]) -> int:
    """How often the busiest operation of a model ran."""
    operations = (stack for stack, _ in groupby(stacks) if is_in_a_model(stack))
    return max(Counter(tuple((frame["filename"], frame["line"]) for frame in stack) for stack in operations).values())


def _turns_of_lines(usage: Usage) -> list[int]:
    """A turn is a row of blocks from one line. A backward pass takes turns by layer, so it is passed over."""
    in_backward = numpy.array([is_backward(name) for name in usage.line_names], bool)[usage.line_of]
    return _main_loop(usage, _changes_line(usage) & ~in_backward)


def _turns_within_a_line(usage: Usage) -> list[int]:
    """Here a free ends a turn too. That also happens within one long call, so the turns must be alike."""
    follows_a_free = numpy.diff(usage.born, prepend=0) > 1
    steps = _main_loop(usage, _changes_line(usage) | follows_a_free)
    lengths = set(numpy.diff(steps)[1:].tolist())  # the first may set things up
    return steps if len(lengths) == 1 else []


def _changes_line(usage: Usage) -> Array:
    return numpy.diff(usage.kind_of, prepend=-1) != 0


def _main_loop(usage: Usage, starts_turn: Array) -> list[int]:
    """Most of the lines that recur through the whole trace take one turn in each step."""
    kinds, events = usage.kind_of[starts_turn], usage.born[starts_turn]
    distinct, first, turns = numpy.unique(kinds, return_index=True, return_counts=True)
    _, last_from_end = numpy.unique(kinds[::-1], return_index=True)
    spans = numpy.where(turns >= LEAST_TURNS, events[::-1][last_from_end] - events[first], 0)
    if not spans.any():
        return []
    recurs = spans >= spans.max() / 2
    usual_turns, _ = Counter(sorted(turns[recurs].tolist())).most_common(1)[0]
    markers = numpy.flatnonzero(recurs & (turns == usual_turns))
    earliest = markers[first[markers].argmin()]
    steps = events[kinds == distinct[earliest]]
    frees_something = ((usage.died > steps[0]) & (usage.died < steps[-1])).any()
    return steps.tolist() if frees_something else []  # or else it only sets things up
