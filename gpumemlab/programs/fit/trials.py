"""Tries of a job in this process. Each starts as the job itself would, and is undone afterwards.

An optimizer makes its state during its first step, and cuBLAS its workspaces at the first product. Both land among the
cached blocks of that step and keep their segments reserved for good. So whether a size lasts depends on the size of the
first step, and both must be gone before each try.
"""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from ...device.devices import visible_gpus
from ...device.pools import TorchPool, each_pool, is_private, reserved_bytes, trim_pools, working_ordinal
from ...device.sharing import require_alone
from ..errors.failures import find_failures
from ..errors.recognise import is_out_of_memory
from .forecast import start_history, will_settle
from .meter import PeakMeter
from .saved_state import SavedState

FEWEST_RUNS = 3  # in a row, to show that a size lasts
MOST_RUNS = 20
SPARE_SHARE = 0.05  # of the memory that is free between runs
MOST_CALLS = 64  # in one run, to reach an optimizer's step


@dataclass(frozen=True)
class Try:
    n: int
    fits: bool
    peak_bytes: int | None
    seconds: float
    runs: int  # in a row, with the one that failed

    def __str__(self) -> str:
        if not self.fits:
            return f"n = {self.n:,}: out of memory in run {self.runs}"
        return f"n = {self.n:,}: ran {self.runs} times"


class Trials:
    def __init__(self, job: Callable[[int], object], ordinal: int | None, allow_fill: bool, quiet: bool) -> None:
        self._job = job
        self._named_ordinal = ordinal
        self._allow_fill = allow_fill
        self._quiet = quiet
        self._saved = SavedState()
        self._calls = MOST_CALLS if self._saved.has_optimizer else 1
        self._first_groups: WeakKeyDictionary[Any, list[dict[str, Any]]] = WeakKeyDictionary()  # by optimizer
        self.tries: list[Try] = []
        self.trains = self._stepped = False  # whether the job has stepped an optimizer: ever, and in this run
        self.available_bytes = 0  # the most that the peak could be; 0 where no pool shows a peak
        self.wanted_bytes = 0  # what the last run would have reserved, if an allocation failed in it
        self.resting_bytes = 0  # what is allocated between two runs of the first size
        self.kept_bytes = 0  # what the tries left allocated, though they were undone
        self._drop_workspaces()
        self._allocated_at_start = self._allocated_bytes()
        trim_pools(self._ordinal)

    @property
    def _ordinal(self) -> int | None:
        return working_ordinal() if self._named_ordinal is None else self._named_ordinal

    def passes(self, n: int, runs: int = MOST_RUNS) -> bool:
        """Whether the job runs that many times in a row at n, or until it is clear that it would."""
        if self._ordinal is not None and not self._allow_fill:
            require_alone(visible_gpus()[self._ordinal])
        with ExitStack() as clean_up:
            clean_up.callback(self._undo)
            tried = self._try(n, runs, clean_up)
        self.tries.append(tried)
        if not self._quiet:
            print(f"try {len(self.tries)}: {tried}", file=sys.stderr)
        # A cache that never settles fails by chance in a nearly full memory, though it ran this time.
        spare = SPARE_SHARE * (self.available_bytes - self.resting_bytes)
        is_lucky = tried.runs == MOST_RUNS and tried.peak_bytes and tried.peak_bytes + spare > self.available_bytes
        return tried.fits and not is_lucky

    def _try(self, n: int, runs: int, clean_up: ExitStack) -> Try:
        began = time.perf_counter()
        peak = 0
        caches = history = None
        for run in range(1, runs + 1):
            if run == FEWEST_RUNS - 1:
                history = start_history(clean_up)
            peak_of_run = self._run(n)
            if peak_of_run is None:
                return Try(n, False, None, time.perf_counter() - began, run)
            peak = max(peak, peak_of_run)
            caches_before: object = caches
            caches = [(pool.allocated_bytes(), pool.reserved_bytes()) for pool in each_pool(self._ordinal)]
            # A job can die as late as its twelfth step while the pools still trade segments with the driver.
            # Once a run leaves them as it found them, the runs to come repeat it.
            if peak and run >= FEWEST_RUNS and caches == caches_before:
                break
            if history and run == FEWEST_RUNS and will_settle(history, self._ordinal, self.available_bytes):
                break
        self.resting_bytes = self.resting_bytes or PeakMeter(self._ordinal).start.total()
        return Try(n, True, peak or None, time.perf_counter() - began, run)

    def _run(self, n: int) -> int | None:
        """The peak of one run: 0 where the job uses no pool that can be read, and None if it ran out of memory."""
        meter = PeakMeter(self._ordinal)
        self.wanted_bytes = 0
        try:
            with meter.watching_cupy():
                self._call_until_it_steps(n)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            requested = sum(failure.request or 0 for failure in find_failures(str(error)))
            self.wanted_bytes = reserved_bytes(self._ordinal) + requested
            return None
        peak, self.available_bytes = meter.read(self._ordinal)
        # Where the driver spills to host memory no allocation fails, so the peak has to tell.
        return peak if peak <= self.available_bytes else None

    def _call_until_it_steps(self, n: int) -> None:
        """A job that accumulates gradients, or whose loss scaler skips a step, shows its need over several calls."""
        self._stepped = False
        for _ in range(self._calls):
            result = self._job(n)
            if jax := sys.modules.get("jax"):  # it raises an error only to whoever waits for the result
                jax.block_until_ready(result)
            del result
            if self._stepped:
                return
        self._calls = 1  # the job has no use for the optimizer

    def see_step(self, optimizer: Any, *step_arguments: object) -> None:
        self._stepped = self.trains = True
        if not optimizer.state:  # the job may have made it only now, so that it was not saved
            self._first_groups.setdefault(optimizer, [dict(group) for group in optimizer.param_groups])

    def _undo(self) -> None:
        for optimizer, groups in self._first_groups.items():
            optimizer.state.clear()
            optimizer.param_groups = [dict(group) for group in groups]
        self._drop_workspaces()
        self._saved.restore(lambda: trim_pools(self._ordinal))
        # A collection takes longer than most tries, so it runs only when something stayed behind.
        if self._allocated_bytes() > self._allocated_at_start + self.kept_bytes:
            gc.collect()
        self.kept_bytes = self._allocated_bytes() - self._allocated_at_start
        trim_pools(self._ordinal)

    def _drop_workspaces(self) -> None:
        for pool in each_pool(self._ordinal):
            pool.drop_fft_plans()
            # A CUDA graph keeps raw pointers to cuBLAS's workspaces. There is no public call that frees them.
            if isinstance(pool, TorchPool) and not any(map(is_private, pool.segments())):
                sys.modules["torch"]._C._cuda_clearCublasWorkspaces()

    def _allocated_bytes(self) -> int:
        return sum(pool.allocated_bytes() for pool in each_pool(self._ordinal))
