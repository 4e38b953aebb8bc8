"""The largest n that a job lasts with, for code whose buffers nobody can list."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Self, overload

from pydantic import model_validator

from ...device.targets import resolve
from ...model.errors import InputError, RunError
from ...model.schema import Count, Schema
from ...model.settings import VARIABLE
from ...model.sizes import ceil_div, format_size
from ...plots.answer import Answer, Row
from ..live.configured import torch_settings
from .meter import Meter
from .search import Search
from .trials import JobTrials, Try

if TYPE_CHECKING:
    from .batch_size import BatchSize

MOST = 2**31 - 1
WORTH_A_NOTE = 0.95  # a peak below this share of the room
Whole = int | float | str  # such as 1e6 or "4,096"
Snapshots = Mapping[Any, Any] | Iterable[tuple[Any, Any]]  # by batch size


class Candidates(Schema):
    """The values of n that may be tried."""

    start: Count = 1
    most: Count = MOST
    multiple_of: Count = 1

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not 1 <= self.start <= self.most or not 1 <= self.multiple_of <= self.most:
            raise InputError(
                f"start ({self.start}) and multiple_of ({self.multiple_of}) must lie between 1 and most ({self.most})"
            )
        return self


@dataclass(repr=False)
class Fit(Answer):
    n: int
    tries: list[Try]
    room_bytes: int | None = None
    notes: list[str] = field(default_factory=list)

    def __index__(self) -> int:
        return self.n

    def sentences(self) -> list[str]:
        proof = [tried for tried in self.tries if tried.n == self.n and tried.fits][-1]
        verdict = f"n = {self.n:,} lasts: it ran {proof.runs} times in a row"
        if proof.peak_bytes and self.room_bytes:
            verdict += f", with a peak of {format_size(proof.peak_bytes)} of {format_size(self.room_bytes)}"
        return [f"{verdict}.", *self.notes]

    def listings(self) -> list[list[Row]]:
        return [[asdict(tried) for tried in self.tries]]

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@overload
def fit(
    job: Callable[[int], object],
    *,
    start: Whole = ...,
    most: Whole = ...,
    multiple_of: Whole = ...,
    allow_fill: bool = ...,
    quiet: bool = ...,
    device: object = ...,
) -> Fit: ...


@overload
def fit(
    *,
    from_: Snapshots,
    capacity: int | str | None = ...,
    settings: str | None = ...,
    device: object = ...,
) -> BatchSize: ...


def fit(
    job: Callable[[int], object] | None = None,
    *,
    start: Whole = 1,
    most: Whole = MOST,
    multiple_of: Whole = 1,
    allow_fill: bool = False,
    quiet: bool = False,
    from_: Snapshots | None = None,
    capacity: int | str | None = None,
    settings: str | None = None,
    device: object = None,
) -> Answer:
    """The largest n for which `job(n)` runs again and again without running out of memory.

    Any other exception passes through. With `from_`, pairs of a batch size and its PyTorch snapshot, no job is run:
    n is predicted for `capacity` or `device`, under `settings`.
    """
    if from_ is not None and job is None:
        from .batch_size import batch_size

        return batch_size(from_, capacity=capacity, settings=settings, device=device)
    if from_ is not None or not callable(job):
        raise InputError("give fit either a job, which is a function of n, or from_, two batch sizes with snapshots")
    if capacity is not None or settings is not None:
        raise InputError("capacity and settings go with from_: a job runs on this GPU, under this process's settings")
    sizes = Candidates.parse({"start": start, "most": most, "multiple_of": multiple_of})
    return fit_job(job, Meter(allow_fill, _named_ordinal(device)), sizes, quiet)


def fit_job(job: Callable[[int], object], meter: Meter, sizes: Candidates, quiet: bool) -> Fit:
    multiple_of = sizes.multiple_of
    meter.begin()
    trials = JobTrials(job, meter, multiple_of, quiet)
    most_units = sizes.most // multiple_of
    n = multiple_of * Search(trials, most_units).largest(min(ceil_div(sizes.start, multiple_of), most_units))
    if not n:
        raise RunError(f"the job runs out of memory even at n = {multiple_of:,}")
    notes = [*trials.confirmed[n].notes(), *meter.notes(), *_fragmentation_notes(n, trials)]
    return Fit(n, trials.tries, trials.room_bytes, notes)


def _fragmentation_notes(n: int, trials: JobTrials) -> list[str]:
    ran_once = max((tried.n for tried in trials.tries if tried.runs > 1 and not tried.fits), default=0)
    peak, room = trials.confirmed[n].peak_bytes, trials.room_bytes
    if not trials.trains or not ran_once or not room or peak > WORTH_A_NOTE * room:
        return []
    if torch_settings().expandable_segments or sys.platform == "win32":
        return []
    return [
        f"Up to n = {ran_once:,} ran once, and then failed in a fragmented cache. Starting Python with "
        f"{VARIABLE}=expandable_segments:True may let such a size last: run `fit` again under it."
    ]


def _named_ordinal(device: object) -> int | None:
    if device in (None, "auto"):
        return None
    gpu = resolve(device)
    if gpu.simulated:
        raise InputError(f"a job cannot run on {gpu.spec}: to predict for it, give from_ two snapshots of the job")
    return gpu.ordinal
