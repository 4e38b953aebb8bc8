"""Watches what PyTorch allocates, through the memory history that its manual describes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..analyse.readers.frames import blamed_frame, user_line
from ..analyse.sources import Watched, from_snapshot

MOST_ENTRIES = 3_000_000  # the history is a ring: past this it keeps the newest


@contextmanager
def watch(watched: Watched) -> Iterator[None]:
    if problem := _why_not():
        watched.notes.append(problem)
        yield
        return
    torch.cuda.init()  # asking about the history before this crashes the process
    # Restarting or stopping a history that the user keeps would erase it. PyTorch has no public way to ask.
    ours = not torch._C._cuda_isHistoryEnabled()
    if ours:
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python", max_entries=MOST_ENTRIES)
    start_us = _latest_time(torch.cuda.memory._snapshot())
    try:
        yield
    finally:
        snapshot = torch.cuda.memory._snapshot()
        if ours:
            torch.cuda.memory._record_memory_history(None)
        _keep(_since(snapshot, start_us), watched)


def _why_not() -> str:
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU, so its tensors were not recorded."
    if torch.cuda.get_allocator_backend() != "native":
        return "PyTorch keeps no history with backend:cudaMallocAsync, so its tensors were not recorded."
    return ""


def _latest_time(snapshot: dict[str, Any]) -> int:
    lists = [*snapshot["device_traces"], snapshot.get("external_annotations", [])]
    return max((entries[-1].get("time_us", 0) for entries in lists if entries), default=-1)


def _since(snapshot: dict[str, Any], start_us: int) -> dict[str, Any]:
    def recent(entries: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [entry for entry in entries if entry.get("time_us", 0) > start_us]

    return snapshot | {
        "device_traces": [recent(history) for history in snapshot["device_traces"]],
        "external_annotations": recent(snapshot.get("external_annotations", [])),
    }


def _keep(snapshot: dict[str, Any], watched: Watched) -> None:
    for gpu, history in enumerate(snapshot["device_traces"]):
        stacks = [entry.get("frames", ()) for entry in history if entry["action"] in ("alloc", "oom")]
        if stacks:
            watched.snapshot = snapshot
            watched.sources[f"PyTorch on cuda:{gpu}"] = from_snapshot(snapshot, gpu)
            blocks = (block for segment in snapshot["segments"] for block in segment["blocks"])
            stacks += [block.get("frames", ()) for block in blocks]
            watched.frames.update((user_line(stack), blamed_frame(stack)) for stack in stacks)
