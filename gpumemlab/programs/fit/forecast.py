"""Whether PyTorch's cache will stop growing before the GPU is full, told by replaying a job's runs to come.

A cache can take several slow runs to settle. How much it has grown so far does not tell: a recorded ConvNeXt grew by
1% in its third step, and died in its twelfth.
"""

from __future__ import annotations

import sys
from contextlib import ExitStack, suppress

from ...device.pools import started_torch
from ...model.errors import InputError
from ...model.trace import Trace
from ..analyse.readers.snapshots import Snapshot, parse_snapshots
from ..record.injected.gpumemlab_pools import TorchHistory

RUNS_AHEAD = 10
MOST_EVENTS = 50_000  # in two runs; a history of twice as many entries has then lost none


def start_history(clean_up: ExitStack) -> TorchHistory | None:
    """None where CuPy's pool may compete for the memory, or where the user keeps a history already."""
    if not started_torch() or "cupy" in sys.modules:
        return None
    history = TorchHistory(2 * MOST_EVENTS)
    if not history.problem():
        history.start()
        clean_up.callback(history.stop)
    return history if history.is_ours else None


def will_settle(history: TorchHistory, ordinal: int | None, available_bytes: int) -> bool:
    """The history has two runs. False also where the replay cannot tell, so that real runs decide."""
    with suppress(InputError):
        for snapshot in parse_snapshots(history.snapshot()):
            if snapshot.gpu == ordinal:
                return _settles(snapshot, available_bytes)
    return False


def _settles(snapshot: Snapshot, available_bytes: int) -> bool:
    trace = snapshot.trace
    end = len(trace)
    blocks = (len(trace.sizes) - snapshot.earlier) // 2  # of one run
    # A run that frees as many blocks as it allocates has two events for each, so two such runs have four.
    frees_as_many = end == snapshot.earlier + 4 * blocks
    runs_are_alike = trace.sizes[-blocks:] == trace.sizes[snapshot.earlier : -blocks]
    if not (0 < end <= MOST_EVENTS and frees_as_many and runs_are_alike):
        return False
    for _ in range(RUNS_AHEAD):
        _repeat_last_run(trace, blocks)
    reserved = snapshot.replayed({}).used  # after each event, on a GPU with no limit
    is_exact = reserved[end - 1] == snapshot.recorded.used[-1]
    # The cache has settled if the last run ends with what was reserved at its first event.
    return is_exact and reserved[-2 * blocks] == reserved[-1] <= available_bytes


def _repeat_last_run(trace: Trace, blocks: int) -> None:
    """Each event recurs on the block that is `blocks` later, so a run frees what the run before it left."""
    trace.allocates += trace.allocates[-2 * blocks :]
    trace.blocks.extend([block + blocks for block in trace.blocks[-2 * blocks :]])
    for column in trace.sizes, trace.allocators, trace.streams, trace.pools:
        column.extend(column[-blocks:])  # type: ignore[arg-type]
