"""PyTorch put back as it was before the job's first step.

An optimizer makes its state during its first step, and cuBLAS its work areas at the first product. Both land inside
the cache of that step and pin its segments for good, so whether a batch size lasts depends on the size of the first
batch. Undoing both before each try makes the try, the job after `fit` and the job in a new process all start alike.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from ...device import driver
from ...model.sizes import MiB, format_size
from ..live.pools import TorchPool, is_private, started_torch

HARMLESS_BYTES = MiB  # such blocks have small segments of their own, so they pin no large one


class FreshStart:
    def __init__(self) -> None:
        self._had_state: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # by optimizer, when it was first seen
        self.optimizer_steps = 0
        self._obstacle = ""  # why the start is not that of a new process

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Finds the optimizers that the job steps."""
        if "torch" not in sys.modules:
            yield
            return
        from torch.optim.optimizer import register_optimizer_step_pre_hook

        with register_optimizer_step_pre_hook(self._see):
            yield

    def _see(self, optimizer: Any, *step_arguments: object) -> None:
        self.optimizer_steps += 1
        self._had_state.setdefault(optimizer, any(optimizer.state.values()))

    def rewind(self) -> None:
        """Drops only what the tries made: state that an optimizer had before is the user's, and stays."""
        torch = started_torch()
        if not torch:
            return
        if _has_graphs(torch):  # a graph keeps raw pointers to what would be freed
            self._obstacle = "this process holds CUDA graphs"
            return
        for optimizer, had_state in self._had_state.items():
            optimizer.zero_grad()
            if had_state:
                self._obstacle = "the optimizer had state before `fit` began"
            else:
                optimizer.state.clear()
        torch._C._cuda_clearCublasWorkspaces()  # there is no public call for it

    def notes(self, kept_bytes: int) -> list[str]:
        """`kept_bytes` is what the tries left alive in spite of `rewind`."""
        if self._obstacle:
            return [
                f"It is confirmed for this process only, as {self._obstacle}. A new process lays out its memory "
                "differently: for an n that holds there too, call `fit` before the job's first step."
            ]
        if kept_bytes > HARMLESS_BYTES:
            return [
                f"It is confirmed for this process only: the job keeps {format_size(kept_bytes)} from the tries, which "
                "a new process would place elsewhere. For an n that holds there too, allocate that up front."
            ]
        if self.optimizer_steps:
            return ["It holds for a new process too: each try began with an empty optimizer, and it is empty again."]
        return []


def _has_graphs(torch: Any) -> bool:
    pools = [TorchPool(torch, ordinal) for ordinal in driver.active_ordinals()]
    return any(is_private(segment) for pool in pools for segment in pool.segments())
