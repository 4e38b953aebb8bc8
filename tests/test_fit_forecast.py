"""When a try of `fit` may end, on the allocations of real jobs."""

import sys
from functools import cache

import pytest
from pretend import Process
from support import DATA

import gpumemlab
from gpumemlab.model.sizes import MiB
from gpumemlab.programs.fit import saved_state
from gpumemlab.programs.fit.trials import Trials


@pytest.fixture(autouse=True)
def no_search_for_state(monkeypatch):
    monkeypatch.setattr(saved_state, "_find", lambda *types: [])


@cache
def recorded(name):
    return gpumemlab.read_trace(DATA / f"{name}.pickle.gz")


class RecordedJob:
    """Each call makes the allocations of a real job's next step. After the third step, they repeat."""

    def __init__(self, allocate, trace):
        self.allocate, self.trace, self.blocks, self.steps = allocate, trace, {}, 0

    def __call__(self, n):
        trace = self.trace
        step = min(self.steps, 2)
        start, end = [0, *trace.steps][step : step + 2]
        shift = (self.steps - step) * sum(trace.allocates[start:end])
        self.steps += 1
        for allocates, block in zip(trace.allocates[start:end], trace.blocks[start:end], strict=True):
            if allocates:
                self.blocks[block + shift] = self.allocate(trace.sizes[block])
            else:
                del self.blocks[block + shift]

    def fatal_step(self):
        try:
            while self.steps < 20:
                self(1)
        except gpumemlab.OutOfMemory:
            return self.steps
        return None


def torch_process(monkeypatch, mebibytes):
    process = Process(monkeypatch, mebibytes * MiB)
    monkeypatch.delitem(sys.modules, "cupy")
    return process


def try_job(process, trace):
    """Whether the job passes, and after how many runs that was decided."""
    trials = Trials(RecordedJob(process.tensor, trace), None, allow_fill=False, quiet=True)
    return trials.passes(1), trials.tries[0].runs


def fatal_step(monkeypatch, mebibytes, trace):
    return RecordedJob(torch_process(monkeypatch, mebibytes).tensor, trace).fatal_step()


@pytest.mark.parametrize(
    ("name", "sizes", "fatal_steps"),
    [
        ("training/convnext-none", range(2440, 2720, 28), {None, 2, 4}),
        ("jobs/convnext-84-default", [3676, 3728], {11, 12}),
    ],
)
def test_a_job_passes_only_if_it_lasts(monkeypatch, name, sizes, fatal_steps):
    trace = recorded(name)
    fatal = [fatal_step(monkeypatch, size, trace) for size in sizes]
    passed = [try_job(torch_process(monkeypatch, size), trace)[0] for size in sizes]
    assert passed == [step is None for step in fatal] and fatal_steps <= set(fatal)


SETTLES_LATE = "training/convnext-none", 2632


def test_the_replay_saves_the_runs_in_which_the_cache_settles(monkeypatch):
    name, size = SETTLES_LATE
    process = torch_process(monkeypatch, size)
    assert try_job(process, recorded(name)) == (True, 3)
    assert process.gpu.torch.history is None


def test_the_users_own_history_goes_on_and_real_runs_decide(monkeypatch):
    name, size = SETTLES_LATE
    process = torch_process(monkeypatch, size)
    process.gpu.torch.record_history()
    passed, runs = try_job(process, recorded(name))
    assert passed and runs > 3 and process.gpu.torch.history


def test_beside_cupys_pool_real_runs_decide(monkeypatch):
    name, size = SETTLES_LATE
    passed, runs = try_job(Process(monkeypatch, size * MiB), recorded(name))
    assert passed and runs > 3


def test_runs_that_differ_are_not_replayed(monkeypatch):
    process, sizes = torch_process(monkeypatch, 8192), iter([100, 200, 300, 400])
    trials = Trials(lambda n: process.tensor(next(sizes, 400) * MiB), None, allow_fill=False, quiet=True)
    assert trials.passes(1) and trials.tries[0].runs == 5


def test_the_history_is_stopped_after_an_error(monkeypatch):
    process, divisors = torch_process(monkeypatch, 8192), iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        gpumemlab.fit(lambda n: n / next(divisors), quiet=True)
    assert process.gpu.torch.history is None
