import sys
from itertools import count
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pretend import Process, Training

import gpumemlab
from gpumemlab import InputError
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.programs.fit import saved_state


def fit(job, **options):
    return gpumemlab.fit(job, quiet=True, **options)


@pytest.fixture(autouse=True)
def quick_search_for_state(monkeypatch):
    """Looking through all of pytest's objects would take most of each test's time."""
    monkeypatch.setattr(saved_state, "_find", lambda *types: list(Training.alive))


SHAPES = {
    "linear": (lambda n: 5 * n * MiB, 6),
    "quadratic": (lambda n: n * MiB + 4000 * n * n, 20),
    "stepwise": (lambda n: (n + 19) // 20 * 100 * MiB, 16),
    "cubic": (lambda n: 10 * n**3, 22),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("gibibytes", [2, 11, 80])
def test_n_is_near_the_largest_in_few_tries(monkeypatch, shape, gibibytes):
    process, (need, most_tries) = Process(monkeypatch, gibibytes * GiB), SHAPES[shape]
    kept = process.tensor(300 * MiB)
    found = fit(lambda n: process.tensor(need(n)))
    best = next(n for n in count() if kept.size + need(n + 1) > gibibytes * GiB)
    assert 0.985 * best <= found.n <= best and len(found.tries) <= most_tries


def test_a_job_under_a_pluggable_allocator_is_searched_blindly(monkeypatch):
    process = Process(monkeypatch)
    process.backend = "pluggable"
    assert 0.99 * 8192 <= fit(lambda n: process.tensor(n * MiB)).n <= 8192


@settings(max_examples=15)
@given(st.integers(1, 10**6), st.sampled_from([1, 8]), st.sampled_from([1, 4096]))
def test_it_returns_only_an_n_that_ran_in_a_row(limit, step, start):
    ran = []

    def job(n):
        if n > limit * step:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        ran.append(n)

    n = fit(job, multiple_of=step, start=start).n
    assert ran[-20:] == [n] * 20 and n % step == 0 and n >= 0.99 * limit * step


@settings(max_examples=15)
@given(st.integers(1, 5000), st.floats(0.05, 1), st.integers(2, 20))
def test_an_n_that_dies_in_a_later_run_is_passed_over(runs_once, share, fatal_run):
    lasting, calls = max(1, int(runs_once * share)), []

    def job(n):
        calls.append(n)
        if n > runs_once or (n > lasting and calls[-fatal_run:] == [n] * fatal_run):
            raise gpumemlab.OutOfMemory(n)

    assert 0.97 * lasting <= fit(job).n <= lasting


@pytest.mark.parametrize("gibibytes", [6, 8, 11, 16, 24, 40])
def test_a_training_job_lasts_here_and_in_a_new_process(monkeypatch, gibibytes):
    process = Process(monkeypatch, gibibytes * GiB)
    training = Training(process)
    found = fit(training.step)
    assert not training.state and process.contexts == {1}
    assert training.lasts(found.n)
    sizes = range(found.n, 2 * found.n)
    lasting = [n for n in sizes if Training(Process(monkeypatch, gibibytes * GiB)).lasts(n)]
    assert lasting[0] == found.n >= 0.97 * lasting[-1]


def test_the_request_that_failed_says_where_to_search(monkeypatch):
    found = fit(Training(Process(monkeypatch, 80 * GiB)).step)
    _, _, first_long, *later = found.tries
    assert not first_long.fits and found.n < 0.9 * first_long.n
    assert len(later) <= 5 and later[0].n < 0.95 * first_long.n


def test_a_job_that_accumulates_gradients_is_run_to_its_optimizers_step(monkeypatch):
    training = Training(Process(monkeypatch), accumulate=5)
    assert training.lasts(fit(training.step).n)


def test_what_the_job_keeps_from_its_first_run_is_named(monkeypatch):
    process, kept = Process(monkeypatch), []

    def job(n):
        process.tensor(n * MiB)
        if not kept:
            kept.append(process.tensor(50 * MiB))

    assert "kept 50 MiB" in repr(fit(job))


def test_the_error_that_led_to_fit_gives_up_its_tensors(monkeypatch):
    process = Process(monkeypatch)
    sys.last_value = MemoryError(process.tensor(7 * GiB))
    assert fit(lambda n: process.tensor(n * MiB)).n > 8000


def test_an_optimizers_earlier_state_is_kept(monkeypatch):
    training = Training(Process(monkeypatch))
    training.step(1)
    state = dict(training.state)
    found = fit(training.step)
    assert training.state == state
    assert training.lasts(found.n)


def test_no_workspace_is_freed_under_a_cuda_graph(monkeypatch):
    process = Process(monkeypatch)
    process.graphs = True
    training = Training(process)
    fit(training.step)
    assert process.workspace


def test_a_limit_binds_only_its_own_pool(monkeypatch):
    process = Process(monkeypatch)
    process.gpu.cupy.limit = GiB
    assert fit(lambda n: process.tensor(n * MiB)).n > 0.99 * 8192
    process.fraction = 0.5
    found = fit(lambda n: process.tensor(n * MiB))
    assert 0.99 * 4096 < found.n <= 4096 and all(tried.fits for tried in found.tries)


def test_a_leak_is_named(monkeypatch):
    process, kept = Process(monkeypatch), []
    found = fit(lambda n: kept.append(process.tensor(2 * MiB)), most=4)
    assert f"kept {2 * len(kept)} MiB" in repr(found)


def test_a_cache_that_never_settles_is_left_some_memory(monkeypatch):
    process, kept = Process(monkeypatch), []

    def job(n):
        kept.append(process.tensor(512))
        process.tensor(n * MiB)

    assert 0.93 * 8192 < fit(job).n <= 0.95 * 8192


def test_a_shared_gpu_is_not_filled(monkeypatch):
    process = Process(monkeypatch)
    process.gpu.others[7] = GiB
    with pytest.raises(gpumemlab.Skipped, match="another process"):
        fit(lambda n: process.tensor(n * MiB))
    assert fit(lambda n: process.tensor(n * MiB), allow_fill=True).n == pytest.approx(7 * 1024, rel=0.01)


def test_jax_is_waited_for(monkeypatch):
    def block_until_ready(result):
        if result > 100:
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4000000000 bytes.")

    monkeypatch.setitem(sys.modules, "jax", SimpleNamespace(block_until_ready=block_until_ready))
    assert fit(lambda n: n).n == 100


def test_each_try_is_shown_and_the_bound_holds(capsys):
    found = gpumemlab.fit(lambda n: None, most=100)
    assert found.n == 100 and capsys.readouterr().err.count("try ") == len(found.tries)
    assert repr(found).startswith("n = 100 lasts") and found.to_dict()["tries"][0]["n"] == 1


def test_any_other_exception_passes_through():
    with pytest.raises(ZeroDivisionError):
        fit(lambda n: 1 / (n - 8))


@pytest.mark.parametrize("most", [1e3, "1,000"])
def test_n_is_a_whole_number_however_most_is_typed(most):
    assert repr(fit(lambda n: None, most=most).n) == "1000"


def test_nothing_fits():
    def job(n):
        raise MemoryError

    with pytest.raises(gpumemlab.RunError, match="even at n = 1"):
        fit(job, start=16)


def test_a_spill_to_host_memory_does_not_count_as_fitting(monkeypatch):
    process = Process(monkeypatch)
    assert 0.99 * 2048 <= fit(lambda n: setattr(process.gpu.torch, "peak", n**3)).n <= 2048


def test_an_error_that_only_sounds_like_out_of_memory_passes_through():
    def job(n):
        raise RuntimeError("cannot allocate port for GPU worker")

    with pytest.raises(RuntimeError, match="port"):
        fit(job)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either a job"),
        ({"job": print, "from_": []}, "either a job"),
        ({"job": print, "capacity": "24 GiB"}, "go with from_"),
        ({"job": print, "device": "sim:h100"}, "go with from_"),
        ({"job": print, "gpu_memory": "24 GiB"}, "go with from_"),
        ({"job": print, "start": 0}, "between 1 and most"),
        ({"job": print, "start": 2.5}, "'2.5' is not a whole number"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(InputError, match=message):
        gpumemlab.fit(**options)
