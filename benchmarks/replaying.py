"""CPU time of reading recordings, replaying them and finding their minimum memory. Needs no GPU.

python benchmarks/replaying.py
"""

import pickle
import tempfile
import time
from functools import partial
from pathlib import Path

from gpumemlab.model.pytorch import with_pytorch
from gpumemlab.model.replay import minimum_memory, replay
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.programs.analyse.readers.pickles import load_pickle
from gpumemlab.programs.analyse.readers.traces import write_trace
from gpumemlab.programs.analyse.sources import read_trace

ALLOCATORS = with_pytorch({})
JOBS = Path(__file__).parent.parent / "tests" / "data" / "jobs"
EVENTS = 200_000  # as in a snapshot of 300,000 entries, a third of which are `free_requested`


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def repeated(name, leak_bytes=0):
    """A real job over and over. With a leak the peak comes last, so no replay can stop early."""
    job, trace = read_trace(JOBS / f"{name}.pickle.gz"), Trace()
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


def long_snapshot(entries):
    """A real job's history over and over, with what is left freed in between."""
    data = load_pickle(JOBS / "ragged-16-default.pickle.gz")
    history = data["device_traces"][0]
    last = {entry["addr"]: entry for entry in history if entry["action"] in ("alloc", "free_completed")}
    again = [entry | {"action": "free_completed"} for entry in last.values() if entry["action"] == "alloc"]
    again += [entry for entry in history if entry["action"] != "segment_alloc"]
    while len(history) < entries:
        history += [entry | {"frames": list(entry["frames"])} for entry in again]
    return data


def reading(folder):
    snapshot, table = folder / "long.pickle", folder / "long.csv"
    snapshot.write_bytes(pickle.dumps(long_snapshot(300_000)))
    plain = seconds(lambda: pickle.loads(snapshot.read_bytes()))
    ours = seconds(partial(read_trace, snapshot))
    print(f"reading a snapshot of 300,000 entries: {ours:.2f} s, {ours / plain:.1f}× pickle.loads alone")
    write_trace(table, random_trace(1, 1_000_000, 64 * MiB, 8 * GiB))
    print(f"reading a CSV of a million events: {seconds(partial(read_trace, table)):.2f} s")


def scaling(label, make, allocator, regions=None):
    small, large = (seconds(partial(replay, make(n), ALLOCATORS, allocator, regions)) for n in (100_000, 1_000_000))
    print(f"{label}, {allocator}: {large:.2f} s, {large / small:.1f}× the time of a tenth")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        reading(Path(folder))
    for name, leak in ("ragged-16-default", 0), ("resnet-96-default", 64 * MiB), ("decode-32-default", 4 * MiB):
        trace = repeated(name, leak)
        once = seconds(partial(replay, trace, ALLOCATORS, "torch"))
        search = seconds(partial(minimum_memory, trace, ALLOCATORS, "torch"))
        print(
            f"{name}, {len(trace):,} events, leak {leak:,} B: replay {once:.2f} s, minimum memory {search / once:.1f}×"
        )
    scaling("a million random events", lambda events: random_trace(1, events, 64 * MiB, 8 * GiB), "malloc")
    for allocator in "torch", "torch-expandable":
        scaling("100,000 blocks on a nearly full GPU", lambda n: nearly_full(n // 10), allocator, [79 * GiB])
