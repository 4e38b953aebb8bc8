"""The least heap limit for a launch. A limit freezes at the first malloc, so each trial takes a fresh process."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...model.errors import OutOfMemory, Skipped
from ...model.heap import HeapRules
from ...model.sizes import format_size, round_up
from ..base import Device
from ..session import Session
from . import heap

MAX_THREADS = 4_194_304
PROCESSES = 4  # the survey, the guess, its neighbour, and one for the heap's overhead


@dataclass(frozen=True)
class Trial:
    limit: int
    failed: int  # threads
    cost: int | None  # None beside another process: a cost that is paid once cannot be read twice


@dataclass
class HeapSurvey:
    default: Trial
    minimum_bytes: int
    step_bytes: int
    capacities: dict[int, int]  # how many blocks of each size the default heap holds
    rules: HeapRules | None = None
    trials: list[Trial] = field(default_factory=list)  # the default's among them
    least: Trial | None = None
    skipped: dict[str, str] = field(default_factory=dict)


def measure_heap(session: Session, threads: int, size: int, block_sizes: Iterable[int] = (16, 4096)) -> HeapSurvey:
    """The heap's rules, and the least limit at which `threads` threads each get `size` bytes."""
    survey = session.fresh(_survey, threads, size, sorted({*block_sizes, size}))
    try:
        survey.least = _least_limit(session, survey, threads, size)
    except Skipped as reason:
        survey.skipped["least limit"] = str(reason)
    except OutOfMemory as refusal:
        survey.skipped["least limit"] = f"it does not fit ({refusal})"
    if survey.default.cost is None:
        survey.skipped["heap cost"] = f"{session.busy or 'another process uses the GPU'}, which would falsify it"
        survey.rules = None
    elif survey.rules:
        survey.rules = _with_overhead(session, survey.rules, survey.trials)
    survey.trials.sort(key=lambda trial: trial.limit)
    return survey


def _trial(device: Device, threads: int, size: int, limit: int) -> Trial:
    device.set_limit("heap", limit)
    _, cost = heap.first_use(device)
    failed = threads - len(device.heap_allocate(threads, size))
    return Trial(device.limit("heap"), failed, cost if device.alone() else None)


def _survey(device: Device, threads: int, size: int, block_sizes: list[int]) -> HeapSurvey:
    limits = heap.limits(device)
    limit = limits["default_bytes"]
    module, cost = heap.first_use(device)
    alone = device.alone()
    served = heap.capacity(device, size, threads)
    capacities = {}
    for done, block in enumerate(block_sizes):
        device.progress(done / len(block_sizes) / 2, f"filling the heap with blocks of {format_size(block)}")
        if block == size and served < threads:  # those threads have just filled it
            capacities[block] = served
        else:
            capacities[block] = heap.capacity(device, block, limit // block + 1)
    default = Trial(limit, threads - served, cost if alone else None)
    survey = HeapSurvey(default, limits["minimum_bytes"], limits["step_bytes"], capacities, trials=[default])
    try:
        survey.rules = heap.fit_rules(device, limits | {"module_bytes": max(0, module)}, capacities)
    except Skipped as reason:
        survey.skipped["heap rules"] = str(reason)
    return survey


def _first_guess(survey: HeapSurvey, threads: int, size: int) -> int:
    if survey.rules:
        return survey.rules.least_limit(threads, size)
    served = max(1, threads - survey.default.failed)
    return round_up(survey.default.limit * threads // served, survey.step_bytes)


def _least_limit(session: Session, survey: HeapSurvey, threads: int, size: int) -> Trial:
    """Try the guess and its neighbour; only a wrong guess needs more, by doubling strides and then bisection."""
    step, trials = survey.step_bytes, survey.trials
    guess, stride = _first_guess(survey, threads, size), step
    while True:
        too_small = max((trial.limit for trial in trials if trial.failed), default=survey.minimum_bytes - step)
        best = min((trial for trial in trials if not trial.failed), key=lambda trial: trial.limit, default=None)
        if best:
            steps_between = (best.limit - too_small) // step
            if steps_between <= 1:
                return best
            midway = too_small + steps_between // 2 * step
            overshot = stride > 2 * step and not too_small < guess < best.limit
            guess = midway if overshot else min(guess, best.limit - step)
        guess = max(guess, too_small + step)
        session.progress(1 - 1 / (len(trials) + 1), f"trying a heap of {format_size(guess)}")
        trial = session.fresh(_trial, threads, size, guess)
        trials.append(trial)
        guess = trial.limit + (stride if trial.failed else -stride)
        stride *= 2


def _with_overhead(session: Session, rules: HeapRules, trials: list[Trial]) -> HeapRules:
    """A heap costs its limit and an overhead, in whole pages: keep the largest overhead that fits every trial.

    A limit one step short of whole pages, as the default is, bounds it best.
    """
    if len(trials) < PROCESSES:
        trials = [*trials, session.fresh(_trial, 1, 1, rules.default_bytes - rules.step_bytes)]
    spare = [trial.cost - trial.limit for trial in trials if trial.cost is not None]
    return rules.model_copy(update={"overhead_bytes": max(0, min(spare))})
