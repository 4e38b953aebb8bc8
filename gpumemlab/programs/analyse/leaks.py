"""The steps of a job, and the lines that keep more memory after each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy
from pandas import DataFrame, Series

from ...model.layout import Array
from ...model.sizes import KiB, format_size
from .kinds import BACKWARD, BUILDING, FORWARD, OPTIMIZER

# What the first step leaves behind is set-up and what the last one leaves is in use, so a leak shows in three.
LEAK_STEPS = 3
LOOP_TURNS = 5  # a loop that is told from its allocations may be a warm-up, so it needs more
LAYERS = 3  # the fewest that a model is taken to have
UNUSUAL = 4  # times the median
NO_STEPS = numpy.array([], int)

# Less than both of these in a step is bookkeeping, such as a list of losses, until many steps add up.
SMALLEST_LEAK_BYTES = 64 * KiB
SMALLEST_LEAK_SHARE = 0.001
MANY_STEPS = 100


@dataclass(frozen=True)
class Leak:
    where: str
    held_bytes: int
    bytes_per_step: int
    steps: int


def training_steps(blocks: DataFrame, died: bool) -> Array:
    """The ends of steps, going by the optimizer's frames or, if it allocates nothing, by the backward passes."""
    end = blocks.born.max() + 1
    other_allocations = numpy.append(blocks.born[~blocks.phase.isin([BACKWARD, OPTIMIZER])], end)

    def ends_of(phase: str) -> Array:
        following = other_allocations.searchsorted(blocks.born[blocks.phase == phase])
        return numpy.unique(other_allocations[following])

    ends = ends_of(OPTIMIZER)
    if len(ends) <= 1:
        ends = ends_of(BACKWARD)
    return ends[ends < end] if died else ends


def loop_steps(blocks: DataFrame, caller: str) -> Array:
    """The turns of the outermost even loop through most of the trace. The column `caller` tells callers apart."""
    # Capturing CUDA graphs is a loop too, and it rightly keeps each graph's inputs and outputs.
    last_capture = max(blocks.born[blocks.pool != 0], default=-1)
    blocks = blocks[(blocks.born > last_capture) & ~blocks.phase.isin([BUILDING, BACKWARD])]
    follows_another_caller = blocks[caller] != blocks[caller].shift()
    follows_a_free = blocks.born.diff() > 1
    turns = blocks[follows_another_caller | follows_a_free].reset_index(names="number")
    turns["length"] = turns.groupby(caller).number.diff()  # in allocations, since the caller's last turn

    callers = turns.groupby(caller)
    counts = callers.size()
    lengths = callers.length
    has_like_turns = (lengths.nunique() <= counts / 2) & (lengths.max() <= UNUSUAL * lengths.median())
    spans_most = lengths.sum() >= len(blocks) / 2
    # A model's layers are a loop too. Only an operation that runs as seldom as any, and far less than some, is in none.
    in_model = callers.phase.first() == FORWARD
    runs_seldom = (counts <= counts[in_model].min() + 1) & (LAYERS * counts <= counts.max())
    loops = counts[has_like_turns & spans_most & (counts >= LOOP_TURNS) & (runs_seldom | ~in_model)]
    if loops.empty:
        return NO_STEPS

    starts = turns.born[turns[caller] == loops.idxmin()].to_numpy()
    frees_in_turn = numpy.diff(_count_before(blocks.died, starts))
    only_sets_up = numpy.count_nonzero(frees_in_turn) <= len(frees_in_turn) / 2
    return NO_STEPS if only_sets_up else starts


def find_leaks(blocks: DataFrame, caller: str, steps: Array, kept_until: int, peak_bytes: int) -> list[Leak]:
    """The largest first. Only a line that keeps several blocks until that event is a suspect."""
    kept_by_caller = blocks[blocks.dropped >= kept_until].groupby(caller).size()
    suspects = blocks[blocks[caller].map(kept_by_caller) >= LEAK_STEPS]

    smallest = min(SMALLEST_LEAK_BYTES, SMALLEST_LEAK_SHARE * peak_bytes)
    leaks = []
    for (name, _), own in suspects.groupby([caller, "stream"]):  # each new stream rightly gets a workspace
        leak = _leak(name if caller == "line" else f"blocks of {format_size(name)}", own, steps)
        if leak and max(leak.bytes_per_step, leak.held_bytes / MANY_STEPS) >= smallest:
            leaks.append(leak)
    return sorted(leaks, key=lambda leak: leak.held_bytes, reverse=True)


def _leak(where: str, blocks: DataFrame, ends: Array) -> Leak | None:
    """The leak among one line's blocks: it keeps blocks from several steps, still does so, and has more than before.

    Optimizer state, a cache that replaces its blocks and a bounded queue are therefore no leaks.
    """
    kept = blocks[blocks.dropped >= ends[-1]]
    kept_by_step = kept.bytes.groupby(ends.searchsorted(kept.born, "right")).sum()
    follows_the_optimizer = 0 not in kept_by_step
    needs_its_last_run = follows_the_optimizer and len(kept_by_step) <= LEAK_STEPS
    if not needs_its_last_run:
        kept_by_step = kept_by_step[kept_by_step.index < len(ends)]
    steps = kept_by_step.index.to_numpy()
    if len(steps) < LEAK_STEPS:
        return None

    steps_since_last = len(ends) - 1 - steps[-1]
    has_stopped = steps_since_last >= numpy.diff(steps).max()
    # A queue, or a list that is emptied now and then, also has blocks of many steps, but never more of them.
    counts = _count_before(blocks.born, ends) - _count_before(blocks.dropped, ends)
    has_grown = counts[-1] > counts[: steps[-2]].max()
    if has_stopped or not has_grown:
        return None

    inner = kept_by_step.iloc[1:-1]  # the first step also keeps workspaces, and the last ones what is in use
    usual = inner[inner <= UNUSUAL * inner.quantile(interpolation="lower")]
    leaked = int(kept_by_step.clip(upper=usual.max()).sum())
    steps_apart = (steps[-2] - steps[0]) / len(inner)
    return Leak(where, leaked, round(usual.mean() / steps_apart), len(steps))


def _count_before(events: Series, moments: Array) -> Array:
    """For each moment, how many of the events came before it."""
    return events.sort_values().searchsorted(moments)
