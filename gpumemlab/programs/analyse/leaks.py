"""Lines that keep more blocks after every step of a loop."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy

from ...model.sizes import KiB, ceil_div, format_size
from .usage import UNKNOWN_LINE, Array, Usage

# What the first step leaves behind is set-up and what the last one does is in use, so a leak shows in three.
LEAST_STEPS = 3

# Less than both of these in a step is bookkeeping, such as a list of losses.
SMALLEST_LEAK_BYTES, SMALLEST_LEAK_SHARE = 64 * KiB, 0.001
MANY_STEPS = 100  # even bookkeeping counts once it adds up to this many steps of the smallest leak

# A late step that leaves this many times what any early one did also has blocks that are still in use.
UNUSUAL_FACTOR = 4


@dataclass(frozen=True)
class Leak:
    where: str
    held_bytes: int
    bytes_per_step: int
    steps: int


def find_leaks(usage: Usage, steps: list[int], finished: bool) -> list[Leak]:
    """Largest first. `steps` are the events before which a step ended."""
    leaks = {leak.where: leak for leak in _growing(usage, numpy.unique(steps))}
    if finished:
        leaks = {leak.where: leak for leak in _left_behind(usage)} | leaks
    smallest = min(SMALLEST_LEAK_BYTES, SMALLEST_LEAK_SHARE * usage.peak_bytes)
    worth_naming = [
        leak for leak in leaks.values() if leak.bytes_per_step >= smallest or leak.held_bytes >= MANY_STEPS * smallest
    ]
    return sorted(worth_naming, key=lambda leak: leak.held_bytes, reverse=True)


def _growing(usage: Usage, ends: Array) -> Iterator[Leak]:
    if len(ends) < LEAST_STEPS:
        return
    for where, blocks in _suspects(usage, ends[-1]):
        leak = _leak_of(where, usage, blocks, ends)
        born = usage.born[blocks]
        follows_the_optimizer = born[0] >= ends[0] and born[-1] >= ends[-1]
        if follows_the_optimizer and len(ends) == LEAST_STEPS:  # only its run after the last step makes three
            leak = _leak_of(where, usage, blocks, numpy.append(ends[1:], born[-1] + 1))
        if leak:
            yield leak


def _leak_of(where: str, usage: Usage, blocks: Array, ends: Array) -> Leak | None:
    """A line's blocks are judged at the end of the last step, because a job frees everything when it stops."""
    born, dropped = usage.born[blocks], usage.dropped[blocks]
    kept = (born < ends[-1]) & (dropped >= ends[-1])
    steps, first_in_step = numpy.unique(numpy.searchsorted(ends, born[kept], "right"), return_index=True)
    if len(steps) < LEAST_STEPS:
        return None
    still_keeping = len(ends) - 1 - steps[-1] < numpy.diff(steps).max()
    # A queue, or a list that is emptied now and then, also holds blocks of many steps, but never more of them.
    live_counts = numpy.searchsorted(born, ends) - numpy.searchsorted(numpy.sort(dropped), ends)
    middle_step = steps[len(steps) // 2]
    if not still_keeping or live_counts[-1] <= live_counts[: middle_step + 1].max():
        return None

    kept_by_step = numpy.add.reduceat(usage.sizes[blocks][kept], first_in_step)
    inner = kept_by_step[1:-1]
    usual = inner[inner <= UNUSUAL_FACTOR * inner[: ceil_div(len(inner), 2)].max()]
    leaked = int(kept_by_step.clip(max=usual.max()).sum())
    steps_apart = (steps[-2] - steps[0]) / len(inner)
    return Leak(where, leaked, round(usual.mean() / steps_apart), len(steps))


def _left_behind(usage: Usage) -> Iterator[Leak]:
    """In a program that frees its blocks, a line that again and again does not. Each of its blocks is a step."""
    frees_any = len(usage.born) < len(usage.trace)
    if frees_any and usage.has_lines:
        for row in usage.never_freed():
            if row["blocks"] >= LEAST_STEPS and row["where"] != UNKNOWN_LINE:
                yield Leak(row["where"], row["held_bytes"], row["held_bytes"] // row["blocks"], row["blocks"])


def _suspects(usage: Usage, event: int) -> Iterator[tuple[str, Array]]:
    """Each line that has several blocks live just before an event or later, and all the blocks that it ever made."""
    kinds, counts = numpy.unique(usage.kind_of[usage.died >= event], return_counts=True)
    by_kind = numpy.argsort(usage.kind_of, kind="stable")
    sorted_kinds = usage.kind_of[by_kind]
    for kind in kinds[counts >= LEAST_STEPS].tolist():
        start, end = numpy.searchsorted(sorted_kinds, [kind, kind + 1])
        name = usage.line_names[kind] if usage.has_lines else f"blocks of {format_size(kind)}"
        yield name or UNKNOWN_LINE, by_kind[start:end]
