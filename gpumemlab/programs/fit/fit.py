"""The largest n that a job lasts with, for code whose buffers nobody can list."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

from ...device.devices import resolve
from ...device.pools import torch_settings
from ...model.errors import InputError, RunError
from ...model.pytorch import VARIABLE
from ...model.search import largest
from ...model.sizes import MiB, format_size, parse_count, round_up
from ...plots.answer import Answer, Table
from ..errors.recognise import is_out_of_memory
from ..live.release import forget_tracebacks
from .trials import MOST_RUNS, Trials, Try

if TYPE_CHECKING:
    from .batch_size import BatchSize, Snapshots

Whole = int | float | str  # such as 1e6 or "4,096"
GROWTH = 8  # of n, from one short try to the next
REACH = 32  # a line through two peaks is followed to this many times the larger n


@dataclass(repr=False)
class Fit(Answer):
    n: int
    tries: list[Try]
    room_bytes: int | None  # the most that the peak could be
    notes: list[str]

    def __index__(self) -> int:
        return self.n

    def verdict(self) -> list[str]:
        proof = [tried for tried in self.tries if tried.n == self.n][-1]
        verdict = f"n = {self.n:,} lasts: the job ran {proof.runs} times in a row"
        if proof.peak_bytes and self.room_bytes:
            verdict += f", with a peak of {format_size(proof.peak_bytes)} of {format_size(self.room_bytes)}"
        return [f"{verdict}."]

    def tables(self) -> list[Table]:
        return [Table([asdict(tried) for tried in self.tries])]

    def caveats(self) -> list[str]:
        return self.notes

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def fit(
    job: Callable[[int], object] | None = None,
    *,
    start: Whole = 1,
    most: Whole = 2**31 - 1,
    multiple_of: Whole = 1,
    allow_fill: bool = False,
    quiet: bool = False,
    device: object = None,
    from_: Snapshots | None = None,
    gpu_memory: int | str | None = None,
    capacity: int | str | None = None,
    settings: str | None = None,
) -> Fit | BatchSize:
    """The largest n for which `job(n)` runs again and again without running out of memory.

    The job's training is undone, and any other exception passes through. With `from_`, two batch sizes and their
    PyTorch snapshots, no job is run: n is predicted for `gpu_memory`, `capacity` or `device`, under `settings`.
    """
    start, most, step = parse_count(start), parse_count(most), parse_count(multiple_of)
    if not 1 <= start <= most or not 1 <= step <= most:
        raise InputError(f"start ({start}) and multiple_of ({step}) must lie between 1 and most ({most})")
    if from_ is not None and job is None:
        from .batch_size import batch_size

        return batch_size(from_, capacity, settings, device, gpu_memory, most, step)
    if from_ is not None or not callable(job):
        raise InputError("give fit either a job, which is a function of n, or from_, two batch sizes with snapshots")
    gpu = None if device in (None, "auto") else resolve(device)
    if (gpu_memory, capacity, settings) != (None, None, None) or (gpu and gpu.simulated):
        raise InputError(
            "a job runs on a real GPU as it is: gpu_memory, capacity, settings and a simulated device go with from_"
        )

    # People call fit just after running out of memory, and that error's frames hold most of the GPU.
    if is_out_of_memory(getattr(sys, "last_value", None) or Exception()):
        forget_tracebacks()
    trials = Trials(job, gpu.ordinal if gpu else None, allow_fill, quiet)
    with _libraries_prepared(trials):
        n = _search(trials, start, most // step * step, step)
    if not n:
        raise RunError(f"the job runs out of memory even at n = {step:,}")
    return Fit(n, trials.tries, trials.available_bytes or None, list(_notes(trials, n)))


@contextmanager
def _libraries_prepared(trials: Trials) -> Iterator[None]:
    with ExitStack() as stack:
        if cupy := sys.modules.get("cupy"):  # its generators cannot be copied, so the tries get others
            stack.enter_context(patch.dict(cupy.random._generator._random_states, clear=True))
        if "torch" in sys.modules:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            stack.enter_context(register_optimizer_step_pre_hook(trials.see_step))
        compiled = _compiled_graphs()
        yield
    # Once it has seen several sizes, torch.compile makes other kernels, which round differently.
    if _compiled_graphs() > compiled:
        sys.modules["torch"].compiler.reset()


def _compiled_graphs() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return dynamo.counters["stats"]["unique_graphs"] if dynamo else 0


def _search(trials: Trials, start: int, most: int, step: int) -> int:
    """Short tries at small sizes show how the peak grows. The search begins where that line fills the memory."""
    n = min(round_up(start, step), most)
    while n < most and trials.passes(n, runs=2):  # the second run has the optimizer's state from its start
        guess = _fills_memory(trials)
        if guess and guess <= REACH * n and len(_rising(trials)) > 1:
            n = min(max(n, guess // step * step), most)
            break
        n = min(n * (2 if guess and guess <= REACH * n else GROWTH), most)

    # An optimizer's state fragments the cache, which blurs the limit.
    precision = 0.025 if trials.trains else 0.01
    if trials.available_bytes and trials.passes(n) and 0 < _fills_memory(trials) <= n * (1 + precision):
        return n
    # With no peak to read, nothing shows that the cache has settled. So only the last tries are long ones.
    runs = MOST_RUNS if trials.available_bytes else 1
    n = largest(partial(trials.passes, runs=runs), n, most, step, precision)
    return n and largest(trials.passes, n, n, step, precision)


def _peaks(trials: Trials) -> list[tuple[int, int]]:
    return [(tried.n, tried.peak_bytes) for tried in trials.tries if tried.peak_bytes]


def _rising(trials: Trials) -> list[int]:
    """The sizes whose peaks stand clear of the first. At small n, the optimizer's own peak hides the batch's."""
    peaks = _peaks(trials)
    return [n for n, peak in peaks if peak > 1.1 * peaks[0][1]]


def _fills_memory(trials: Trials) -> int:
    """The n at which the line through the last two peaks nearly fills the memory; 0 where they do not rise."""
    peaks = _peaks(trials)
    if len(peaks) < 2:
        return 0
    (smaller, smaller_peak), (n, peak) = peaks[-2:]
    if peak <= smaller_peak:
        return 0
    aim = 0.98 if trials.trains else 0.996  # the rest is lost to fragmentation and to whole pages
    return int(aim * (n + (trials.available_bytes - peak) * (n - smaller) / (peak - smaller_peak)))


def _notes(trials: Trials, n: int) -> Iterator[str]:
    if trials.leak_bytes > 0:
        yield f"Each run keeps at least {format_size(trials.leak_bytes)} more. While that goes on, no n lasts for ever."
    elif trials.kept_bytes > MiB:  # smaller blocks have small segments of their own
        yield (
            f"This n is confirmed for this process only: the job keeps {format_size(trials.kept_bytes)} from the "
            "tries, which a new process would place elsewhere. Allocate that before calling fit."
        )
    ran_once = max((tried.n for tried in trials.tries if tried.runs > 1 and not tried.fits), default=0)
    is_fragmented = trials.trains and trials.available_bytes and ran_once > 1.04 * n
    if is_fragmented and not torch_settings().expandable_segments and sys.platform != "win32":
        yield (
            f"Up to n = {ran_once:,} ran once, and then failed of fragmentation. Such a size may last if Python starts "
            f"with {VARIABLE}=expandable_segments:True."
        )
