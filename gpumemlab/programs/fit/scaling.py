"""A job's trace at a batch size that was never run, from its snapshots at two others."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from math import ceil, isclose

from ...model.sizes import KiB, MiB
from ...model.trace import Trace
from ..analyse.sources import Source

NEARBY = 2  # in blocks
BACKWARD_PENALTY = 4  # a twin further on is likelier than one that was already passed
PADDING = 0.05  # of a workspace
# A reduction in PyTorch takes a buffer for partial results, then a few semaphores, and frees both.
# The buffer grows until the kernel fills the GPU, at about 1 MiB for each of an H100's multiprocessors.
REDUCTION_EVENTS = 3
SEMAPHORE_BYTES = KiB
LARGEST_REDUCTION = 132 * MiB


class Scaling:
    """The power of the batch size with which each block of a snapshot grows: 0, 1 or 2.

    It is told from the block's twin in the other snapshot, whose batch is `ratio` times as large. Libraries choose
    their workspaces by shape, so the two do not pair off one to one: of several twins, the next in order counts.
    A workspace with no twin keeps its size, as cuDNN takes a smaller one when memory is short.
    """

    def __init__(self, source: Source, other: Source, ratio: float) -> None:
        self.source = source
        self.other = other
        self._trace = trace = source.trace
        self._workspaces, self._reductions = _scratch_blocks(trace)
        self.paired_bytes = 0  # of the growing blocks whose twins are where they were expected
        self.growing_bytes = 0
        self.unmatched_bytes = 0  # these are taken as proportional

        # Of the blocks from before the history only the sizes are known. In doubt they are weights.
        other_sizes = set(other.trace.sizes)
        earlier = _earlier_sizes(source)
        self.earlier_bytes = max(sum(earlier), sum(_earlier_sizes(other)))
        self._powers = [int(size not in other_sizes and size * ratio in other_sizes) for size in earlier]
        self._pair(other, ratio)

    def at(self, factor: float) -> Trace:
        """The trace of a batch that is `factor` times as large."""
        sizes = [ceil(size * factor**power) for size, power in zip(self._trace.sizes, self._powers, strict=True)]
        for block in self._reductions:
            sizes[block] = min(sizes[block], max(self._trace.sizes[block], LARGEST_REDUCTION))
        return replace(self._trace, sizes=array("q", sizes), placed={}, failures=[])

    def peak_bytes(self, factor: float) -> int:
        """The most that is requested at once, without workspaces. At 0 it is mainly weights and optimizer state."""
        sizes = self.at(factor).sizes
        for block in self._workspaces:
            sizes[block] = 0
        return self._trace.peak_with(sizes)

    def _pair(self, other: Source, ratio: float) -> None:
        trace = self._trace
        other_sizes = other.trace.sizes
        # A notebook cell is renamed when it is edited, so a line that only one snapshot has counts as unknown.
        lines = {line: line for line in set(trace.where) & set(other.trace.where)}
        twins: dict[tuple[str | None, float], list[int]] = defaultdict(list)
        expected = len(_earlier_sizes(other))
        earlier_sizes = set(other_sizes[:expected])
        for block in range(expected, len(other_sizes)):
            twins[lines.get(other.trace.where[block]), other_sizes[block]].append(block)

        for block in range(len(self._powers), len(trace.sizes)):
            line = lines.get(trace.where[block])
            size = trace.sizes[block]
            by_power = [twins[line, round(size * ratio**power, 3)] for power in (0, 1, 2)]
            power, twin = _next_twin(by_power, expected)
            growing_bytes = size if power else 0

            if twin is not None and abs(twin - expected) <= NEARBY:
                expected = twin + 1
                self.paired_bytes += growing_bytes
                self.growing_bytes += growing_bytes
            elif block in self._reductions:
                power = 1
            elif block in self._workspaces:  # these come in all sizes, so a far twin is chance
                around = other_sizes[max(0, expected - NEARBY) : expected + NEARBY + 1]
                power = int(any(isclose(each, size * ratio, rel_tol=PADDING) for each in around))
            elif size in earlier_sizes:  # its twin was made before the other history
                power = 0
            else:
                self.growing_bytes += growing_bytes
                if twin is None:
                    self.unmatched_bytes += size
                else:
                    expected = twin + 1
            self._powers.append(power)


def _next_twin(twins_by_power: list[list[int]], expected: int) -> tuple[int, int | None]:
    """The power and number of the twin nearest to the expected block. With no twin, the power is 1."""
    candidates = []
    for power, twins in enumerate(twins_by_power):
        place = bisect_left(twins, expected)
        for twin in twins[max(0, place - 1) : place + 1]:
            distance = twin - expected if twin >= expected else BACKWARD_PENALTY * (expected - twin)
            if power < 2 or distance == 0:  # a square that is wrong would outgrow all else
                candidates.append((distance, power, twin))
    if not candidates:
        return 1, None
    _, power, twin = min(candidates)
    return power, twin


def _earlier_sizes(source: Source) -> array[int]:
    """The sizes of the blocks that were allocated before the history starts."""
    return source.trace.sizes[: source.snapshot.earlier if source.snapshot else 0]


def _scratch_blocks(trace: Trace) -> tuple[set[int], set[int]]:
    """The blocks that live for one kernel: libraries' workspaces, and the buffers of reductions."""
    workspaces = set()
    reductions = set()
    for block, (born, died) in enumerate(zip(*trace.lifetimes(), strict=True)):
        if died - born == 1:
            workspaces.add(block)
        elif died - born == REDUCTION_EVENTS and trace.sizes[trace.blocks[born + 1]] <= SEMAPHORE_BYTES:
            reductions.add(block)
    return workspaces, reductions
