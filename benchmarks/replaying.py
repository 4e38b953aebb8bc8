"""CPU time of the model alone: replay, least memory and the ranking of settings. Needs no GPU.

python benchmarks/replaying.py
"""

import time
from functools import partial
from pathlib import Path

from gpumemlab.model.pytorch import Settings, with_pytorch
from gpumemlab.model.replay import minimum_memory, replay
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.programs.analyse.ranking import rank_settings
from gpumemlab.programs.analyse.readers.snapshots import read_snapshot

ALLOCATORS = with_pytorch({})
JOBS = Path(__file__).parent.parent / "tests" / "data" / "jobs"
EVENTS = 200_000  # as in a snapshot of 300,000 entries, a third of which are `free_requested`


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def repeated(name, leak_bytes=0):
    """A real job over and over. With a leak the peak comes last, so no replay can stop early."""
    job, trace = read_snapshot(JOBS / f"{name}.pickle.gz").trace, Trace()
    while len(trace) < EVENTS:
        for allocates, block in job.events():
            if allocates:
                trace.allocate(block, job.sizes[block], stream=job.streams[block])
            else:
                trace.free(block)
        for block in job.unfreed.values():
            trace.free(block)
        trace.allocate(-len(trace), leak_bytes)
    return trace


def nearly_full(blocks):
    """Many small blocks with gaps between them, then a buffer that grows and so trims the cache every time."""
    trace = Trace()
    for block in range(2 * blocks):
        trace.allocate(block, 1000)
    for block in range(0, 2 * blocks, 2):
        trace.free(block)
    for step in range(blocks // 10):
        trace.allocate("buffer", 40 * GiB + step * 2 * MiB)
        trace.free("buffer")
    return trace


def scaling(label, make, allocator, regions=None):
    small, large = (seconds(partial(replay, make(n), ALLOCATORS, allocator, regions)) for n in (100_000, 1_000_000))
    print(f"{label}, {allocator}: {large:.2f} s, {large / small:.1f}× the time of a tenth")


if __name__ == "__main__":
    for name, leak in ("ragged-16-default", 0), ("resnet-96-default", 64 * MiB), ("decode-32-default", 4 * MiB):
        trace = repeated(name, leak)
        least = seconds(partial(minimum_memory, trace, {}, "torch", Settings()))
        ranking = seconds(partial(rank_settings, trace, {}, Settings()))
        print(f"{name}, {len(trace):,} events, leak {leak:,} B: least memory {least:.1f} s, ranking {ranking:.1f} s")
    scaling("a million random events", lambda events: random_trace(1, events, 64 * MiB, 8 * GiB), "malloc")
    for allocator in "torch", "torch-expandable":
        scaling("100,000 blocks on a nearly full card", lambda n: nearly_full(n // 10), allocator, [79 * GiB])
