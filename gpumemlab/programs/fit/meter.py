"""What `fit` sees of a job in this process, and how it clears up after one."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from ...device import driver
from ...device.sharing import require_alone
from ...device.targets import visible_gpus
from ..errors.recognise import is_out_of_memory
from ..live.pools import LibraryPool, TorchPool, pools_on, started_torch, working_ordinal
from ..live.release import forget_tracebacks
from .fresh_start import FreshStart


class Meter:
    """Reads CuPy's and PyTorch's pools on the job's GPU. With neither in use it sees nothing."""

    def __init__(self, allow_fill: bool = False, ordinal: int | None = None) -> None:
        self._allow_fill, self._named_ordinal = allow_fill, ordinal
        self._ordinal = self._find_gpu()
        self._live_at_start = self._live_at_rest = self.live_bytes()
        self._start = FreshStart()
        self.peak_bytes = 0  # of the last run, with what was live before it
        self.room_bytes: int | None = None  # the most that the peak could be

    def _find_gpu(self) -> int | None:
        if self._named_ordinal is None:
            return working_ordinal()
        return self._named_ordinal if self._named_ordinal in driver.active_ordinals() else None

    def _pools(self) -> AbstractContextManager[list[LibraryPool]]:
        return nullcontext([]) if self._ordinal is None else pools_on(self._ordinal)

    @property
    def optimizer_steps(self) -> int:
        return self._start.optimizer_steps

    def require_fill(self) -> None:
        if self._ordinal is not None and not self._allow_fill:
            require_alone(visible_gpus()[self._ordinal])

    def live_bytes(self) -> int:
        with self._pools() as pools:
            return sum(pool.live_bytes() for pool in pools)

    def layout(self) -> Hashable | None:
        """The state of the pools' caches; None where the job does not use them."""
        if not self.peak_bytes:
            return None
        with self._pools() as pools:
            return tuple(pool.layout() for pool in pools)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Around one run of the job. Sets `peak_bytes` and `room_bytes`."""
        torch_before = _reset_torch_peaks()
        with _cupy_rise() as cupy_rise, self._start.watching():
            yield
        self._ordinal = self._find_gpu()
        if self._ordinal is not None:
            self._read(self._ordinal, torch_before, cupy_rise)

    def _read(self, ordinal: int, torch_before: dict[int, int], cupy_rise: Rise) -> None:
        peaks: dict[LibraryPool, int] = {}
        used = []
        with pools_on(ordinal) as pools:
            for pool in pools:
                if isinstance(pool, TorchPool):
                    before, peaks[pool] = torch_before.get(ordinal, 0), _torch_peak(ordinal)
                else:
                    before = pool.live_bytes() - cupy_rise.level[ordinal]
                    peaks[pool] = before + cupy_rise.top[ordinal]
                if peaks[pool] > before:
                    used.append(pool)
            self.peak_bytes = sum(peaks.values()) if used else 0

            context = driver.own_context(ordinal)
            rooms = [context["free"] + sum(pool.held_bytes() for pool in pools)] if context else []
            for pool in used:  # a limit binds only its own pool, and only if the job draws on that
                if limit := pool.limit_bytes():
                    rooms.append(limit + self.peak_bytes - peaks[pool])
        self.room_bytes = min(rooms, default=None)

    def begin(self) -> None:
        """People call `fit` just after running out of memory, and that error's frames hold most of the card."""
        if _just_ran_out_of_memory():
            forget_tracebacks()
        self.give_back()
        self._live_at_start = self._live_at_rest

    def give_back(self) -> None:
        """Leave the process as the job would find it at its start."""
        self._ordinal = self._find_gpu()
        with self._pools() as pools:
            for pool in pools:
                pool.clear_plans()
            self._start.rewind()
        # A collection takes longer than most tries, so it runs only when something stayed behind.
        if self.live_bytes() > self._live_at_rest:
            gc.collect()
        self._live_at_rest = self.live_bytes()
        with self._pools() as pools:
            for pool in pools:
                pool.trim()

    def notes(self) -> list[str]:
        return self._start.notes(kept_bytes=self._live_at_rest - self._live_at_start)


def _just_ran_out_of_memory() -> bool:
    error = getattr(sys, "last_value", None)
    return error is not None and is_out_of_memory(error)


def _reset_torch_peaks() -> dict[int, int]:
    """Returns the level that each GPU's peak starts from."""
    levels = {}
    if torch := started_torch():
        for ordinal in driver.active_ordinals():
            torch.cuda.reset_peak_memory_stats(ordinal)
            levels[ordinal] = _torch_peak(ordinal)
    return levels


def _torch_peak(ordinal: int) -> int:
    """The requested bytes grow more smoothly than the allocated ones, but cudaMallocAsync counts only the latter."""
    stats = started_torch().cuda.memory_stats(ordinal)
    return stats.get("requested_bytes.all.peak") or stats.get("allocated_bytes.all.peak", 0)


class Rise:
    """How far a pool's live bytes stand above their start, and the furthest they stood, by GPU."""

    def __init__(self) -> None:
        self.level: Counter[int] = Counter()
        self.top: Counter[int] = Counter()

    def move(self, ordinal: int, size: int) -> None:
        self.level[ordinal] += size
        self.top[ordinal] = max(self.top[ordinal], self.level[ordinal])


@contextmanager
def _cupy_rise() -> Iterator[Rise]:
    """CuPy keeps no peak of its own."""
    rise, cupy = Rise(), sys.modules.get("cupy")
    if not cupy:
        yield rise
        return

    class Hook(cupy.cuda.MemoryHook):  # type: ignore[name-defined]
        name = "gpumemlab.fit"

        def malloc_postprocess(self, device_id: int, mem_size: int, mem_ptr: int, **details: Any) -> None:
            if mem_ptr:
                rise.move(device_id, mem_size)

        def free_postprocess(self, device_id: int, mem_size: int, **details: Any) -> None:
            rise.move(device_id, -mem_size)

    with Hook():
        yield rise
