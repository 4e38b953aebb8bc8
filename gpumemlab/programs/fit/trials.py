"""The tries of a job: each starts from empty caches, and leaves them alone between its runs."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import pairwise

from ...model.sizes import format_size
from ...plots.text import counted
from ..errors.recognise import is_out_of_memory
from .meter import Meter

LEAST_RUNS, MOST_RUNS = 3, 10  # in a row, to confirm a size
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
        peak = f", peak {format_size(self.peak_bytes)}" if self.peak_bytes else ""
        return f"n = {self.n:,}: ran {counted(self.runs, 'time')}{peak}"


@dataclass
class Streak:
    """What runs in a row have left behind."""

    live_bytes: list[int]  # before the first run, and after each
    layouts: list[Hashable] = field(default_factory=list)
    peak_bytes: int = 0

    @property
    def runs(self) -> int:
        return len(self.layouts)

    def shows_the_peak(self) -> bool:
        """A first run that keeps memory, as an optimizer's does, peaks lower than the second."""
        return self.runs > 1 or self.live_bytes[1] <= self.live_bytes[0]

    def settled(self) -> bool:
        """Once the caches are as after an earlier run, the runs to come repeat those that succeeded."""
        last = self.layouts[-1]
        return last is not None and last in self.layouts[:-1]

    def lasts(self) -> bool:
        return self.runs >= MOST_RUNS or (self.runs >= LEAST_RUNS and self.settled())

    def notes(self) -> list[str]:
        leak = min(after - before for before, after in pairwise(self.live_bytes[1:]))
        if leak > 0:
            return [f"Each run keeps at least {format_size(leak)} more; while that goes on, no n lasts for ever."]
        return []


class JobTrials:
    def __init__(self, job: Callable[[int], object], meter: Meter, multiple_of: int, quiet: bool) -> None:
        self._job, self._meter, self._multiple_of, self._quiet = job, meter, multiple_of, quiet
        self.tries: list[Try] = []
        self.confirmed: dict[int, Streak] = {}  # by n
        self.room_bytes: int | None = None

    @property
    def trains(self) -> bool:
        return self._meter.optimizer_steps > 0

    def probe(self, units: int) -> int | None:
        streak = self._try(units * self._multiple_of, until=Streak.shows_the_peak)
        return streak.peak_bytes if streak else None

    def confirm(self, units: int) -> int | None:
        n = units * self._multiple_of
        streak = self._try(n, until=Streak.lasts)
        if not streak:
            return None
        self.confirmed[n] = streak
        return streak.peak_bytes

    def _try(self, n: int, until: Callable[[Streak], bool]) -> Streak | None:
        meter, began = self._meter, time.perf_counter()
        meter.require_fill()
        streak = Streak([meter.live_bytes()])
        try:
            while fits := self._run(n):
                streak.peak_bytes = max(streak.peak_bytes, meter.peak_bytes)
                streak.live_bytes.append(meter.live_bytes())
                streak.layouts.append(meter.layout())
                if until(streak):
                    break
        finally:
            meter.give_back()
        seconds = time.perf_counter() - began
        if fits:
            self._report(Try(n, True, streak.peak_bytes or None, seconds, streak.runs))
            return streak
        self._report(Try(n, False, None, seconds, streak.runs + 1))
        return None

    def _run(self, n: int) -> bool:
        try:
            with self._meter.measuring():
                self._call_until_it_steps(n)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return False
        self.room_bytes = self._meter.room_bytes
        # Where the driver spills to host memory nothing is refused, so the peak has to tell.
        return not self.room_bytes or self._meter.peak_bytes <= self.room_bytes

    def _call_until_it_steps(self, n: int) -> None:
        """A job that accumulates gradients, or whose loss scaler skips a step, shows its need over several calls."""
        steps_before = self._meter.optimizer_steps
        for _ in range(MOST_CALLS if self.trains else 1):
            _wait_for(self._job(n))
            if self._meter.optimizer_steps > steps_before:
                return

    def _report(self, tried: Try) -> None:
        self.tries.append(tried)
        if not self._quiet:
            print(f"try {len(self.tries)}: {tried}", file=sys.stderr)


def _wait_for(result: object) -> None:
    """JAX returns before its work is done, and raises an error only to whoever waits for the result."""
    if jax := sys.modules.get("jax"):
        jax.block_until_ready(result)
