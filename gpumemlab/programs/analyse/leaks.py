"""The steps of a job, and the lines that keep more memory after each."""

from __future__ import annotations

from dataclasses import dataclass

import numpy
from pandas import DataFrame

from ...model.sizes import KiB, format_size
from .kinds import BACKWARD, BUILDING, FORWARD, OPTIMIZER
from .usage import Array, Usage

# What the first step leaves behind is set-up and what the last one leaves is in use, so a leak shows in three.
LEAK_STEPS = 3
LOOP_TURNS = 5  # a loop that is told from its allocations may be a warm-up, so it needs more
LAYERS = 3  # the fewest that a model is taken to have
UNUSUAL = 4  # times the median

# Less than both of these in a step is bookkeeping, such as a list of losses, until many steps add up.
SMALLEST_LEAK_BYTES, SMALLEST_LEAK_SHARE, MANY_STEPS = 64 * KiB, 0.001, 100


@dataclass(frozen=True)
class Leak:
    where: str
    held_bytes: int
    bytes_per_step: int
    steps: int


def training_steps(blocks: DataFrame, died: bool) -> Array:
    """The ends of steps, going by the optimizer's frames or, if it allocates nothing, by the backward passes."""
    starts = numpy.append(blocks.born[~blocks.phase.isin([BACKWARD, OPTIMIZER])], blocks.born.max() + 1)

    def next_starts(phase: str) -> Array:
        return numpy.unique(starts[starts.searchsorted(blocks.born[blocks.phase == phase])])

    ends = next_starts(OPTIMIZER) if len(next_starts(OPTIMIZER)) > 1 else next_starts(BACKWARD)
    return ends[ends < starts[-1]] if died else ends


def loop_steps(blocks: DataFrame, code: str) -> Array:
    """The turns of the outermost even loop through most of the trace. The column `code` tells callers apart."""
    blocks = blocks[blocks.phase != BUILDING]
    turns = blocks[(blocks[code] != blocks[code].shift()) | (blocks.born.diff() > 1)]  # a free ends a turn too
    gaps = turns.index.to_series().groupby(turns[code]).diff().groupby(turns[code])
    counts = gaps.size()
    alike = (gaps.nunique() <= counts / 2) & (gaps.max() <= UNUSUAL * gaps.median())
    even = alike & (gaps.sum() >= len(blocks) / 2)
    # A model's layers are a loop too. Only an operation that runs as seldom as any, and far less than some, is in none.
    in_model = turns.phase.groupby(turns[code]).first() == FORWARD
    in_layer = in_model & ((counts > counts[in_model].min() + 1) | (LAYERS * counts > counts.max()))
    loops = counts[even & ~in_layer & (counts >= LOOP_TURNS)]
    starts = turns.born[turns[code].isin(loops.nsmallest(1).index)].to_numpy()
    frees = numpy.diff(blocks.died.sort_values().searchsorted(starts))
    return starts if 2 * numpy.count_nonzero(frees) > len(frees) else starts[:0]  # or else it only sets things up


def find_leaks(usage: Usage, steps: Array, guessed: bool) -> list[Leak]:
    """The largest first. Blocks are judged at the end of the last step, as a job frees all when it stops."""
    if len(steps) < LEAK_STEPS:
        return []
    code = "line" if usage.has_lines else "bytes"
    smallest = min(SMALLEST_LEAK_BYTES, SMALLEST_LEAK_SHARE * usage.peak_bytes)
    # A guessed loop may be a library's tuning, which frees its blocks before the program goes on.
    judged_at = usage.blocks.born.max() if guessed else steps[-1]
    kept = usage.blocks[code][usage.blocks.dropped >= judged_at].value_counts()
    suspects = usage.blocks[usage.blocks[code].isin(kept.index[kept >= LEAK_STEPS])]
    leaks = []
    for (name, _), blocks in suspects.groupby([code, "stream"]):  # each new stream rightly gets a workspace
        leak = _leak(name if usage.has_lines else f"blocks of {format_size(name)}", blocks, steps)
        if leak and max(leak.bytes_per_step, leak.held_bytes / MANY_STEPS) >= smallest:
            leaks.append(leak)
    return sorted(leaks, key=lambda leak: leak.held_bytes, reverse=True)


def _leak(where: str, blocks: DataFrame, ends: Array) -> Leak | None:
    kept = blocks[blocks.dropped >= ends[-1]]
    by_step = kept.bytes.groupby(ends.searchsorted(kept.born, "right")).sum()
    if len(by_step) > LEAK_STEPS or 0 in by_step:  # only a line after the optimizer needs its last run
        by_step = by_step[by_step.index < len(ends)]
    steps = by_step.index.to_numpy()
    if len(steps) < LEAK_STEPS or len(ends) - 1 - steps[-1] >= numpy.diff(steps).max():
        return None
    # A queue, or a list that is emptied now and then, also has blocks of many steps, but never more of them.
    counts = blocks.born.searchsorted(ends) - blocks.dropped.sort_values().searchsorted(ends)
    if counts[-1] <= counts[: steps[-2]].max():
        return None
    inner = by_step.iloc[1:-1]  # the first step also keeps workspaces, and the last ones what is in use
    usual = inner[inner <= UNUSUAL * inner.quantile(interpolation="lower")]
    steps_apart = (steps[-2] - steps[0]) / len(inner)
    return Leak(where, int(by_step.clip(upper=usual.max()).sum()), round(usual.mean() / steps_apart), len(steps))
