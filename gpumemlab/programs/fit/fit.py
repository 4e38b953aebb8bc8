"""The largest n that a job lasts with, for code whose buffers nobody can list."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING
from unittest.mock import patch

from ...device.devices import resolve
from ...model.errors import InputError, RunError
from ...model.sizes import MiB, format_size, parse_count
from ...plots.answer import DataAnswer, Table
from ..errors.recognise import is_out_of_memory
from ..live.release import forget_tracebacks
from .search import largest_lasting
from .trials import Trials, Try

if TYPE_CHECKING:
    from .batch_size import BatchSize, Snapshots

Whole = int | float | str  # such as 1e6 or "4,096"


@dataclass(repr=False)
class Fit(DataAnswer):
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
        return [Table(self.to_dict()["tries"])]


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
    start = parse_count(start)
    most = parse_count(most)
    step = parse_count(multiple_of)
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
        n = largest_lasting(trials, start, most // step * step, step)
    if not n:
        raise RunError(f"the job runs out of memory even at n = {step:,}")
    notes = []
    if trials.kept_bytes > MiB:  # smaller blocks have small segments of their own
        notes.append(
            f"The job has kept {format_size(trials.kept_bytes)} from the tries. If it keeps more at every step, no n "
            "lasts. If not, this n is confirmed for this process only: allocate that memory before calling fit."
        )
    return Fit(n, trials.tries, trials.available_bytes or None, notes)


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
